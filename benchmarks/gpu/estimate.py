"""Counts the kernels and the memory traffic of two training steps from their final graphs, without a GPU.

A launch or a library call counts as one kernel, and moves each of its buffers once, in full. Caches are left
out, and so is whatever cuDNN and cuBLAS do inside a call.
"""

import json
import warnings
from collections import defaultdict
from dataclasses import replace
from unittest import mock

import numpy as np

import onward
from benchmarks.workloads import SGD, WORKLOADS
from onward import nn, optim
from onward.backends import BackendChoice
from onward.backends.cuda import Cuda
from onward.backends.cuda.calls import Launch
from onward.backends.cuda.fused import FusedCuda
from onward.backends.cuda.workarounds import avoid_kernel_faults
from onward.ir.ops.kernel import kernel_of
from onward.ir.schema import VIEWS
from onward.nn import functional as F
from onward.runtime import Device, Segment
from onward.runtime.in_place import order_writes_last
from onward.training.trainer import stepper_of

GOALS = {"resnet50": {"kernels": 900, "gigabytes": 32}, "bert": {"kernels": 900, "gigabytes": 18}}
GPU = Device("cuda", 0)
_LISTED_NAMES = 25


class BertLayer(nn.Module):
    def __init__(self, width, heads, dropout):
        self.heads, self.dropout = heads, nn.Dropout(dropout)
        self.query, self.key, self.value, self.mix = (nn.Linear(width, width) for _ in range(4))
        self.feed = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        self.norm1, self.norm2 = nn.LayerNorm(width, 1e-12), nn.LayerNorm(width, 1e-12)

    def forward(self, x, mask):
        parts = (project(x) for project in (self.query, self.key, self.value))
        q, k, v = (part.reshape(*x.shape[:2], self.heads, -1).transpose(1, 2) for part in parts)
        attended = F.scaled_dot_product_attention(q, k, v, mask, self.dropout.p)
        x = self.norm1(x + self.dropout(self.mix(attended.transpose(1, 2).flatten(2))))
        return self.norm2(x + self.dropout(self.feed(x)))


class Bert(nn.Module):
    """BERT-base (Devlin et al., 2018), with a head for two classes."""

    def __init__(self, width=768, layers=12, heads=12, dropout=0.1):
        self.words = nn.Embedding(30_522, width, padding_idx=0)
        self.positions, self.segments = nn.Embedding(512, width), nn.Embedding(2, width)
        self.embedded = nn.Sequential(nn.LayerNorm(width, 1e-12), nn.Dropout(dropout))
        self.layers = nn.ModuleList(BertLayer(width, heads, dropout) for _ in range(layers))
        self.head = nn.Sequential(
            nn.Linear(width, width), nn.Tanh(), nn.Dropout(dropout), nn.Linear(width, 2)
        )

    def forward(self, ids, segments, mask):
        x = self.embedded(self.words(ids) + self.segments(segments) + self.positions.weight[: ids.shape[1]])
        for layer in self.layers:
            x = layer(x, (mask != 0).unsqueeze(1).unsqueeze(1))
        return self.head(x[:, 0])


def resnet50():
    workload = replace(WORKLOADS["resnet50"], batch=64)
    return workload.onward_model(), optim.SGD(**SGD), *next(workload.batches())


def bert():
    ones = np.ones((32, 128), np.int64)
    return Bert(), optim.AdamW(2e-5), (ones, ones, ones), ones[:, 0]


STEPS = {"resnet50": resnet50, "bert": bert}


class _Traced(Exception):
    """Carries a step's stages out of the trainer, before anything is compiled."""


def final_graphs(backend, model, optimizer, x, y, precision="bf16"):
    """The graphs that a trainer's first step would hand to ONNX Runtime."""

    def stop(choice, graph, feeds, state, memory, *_, **__):
        raise _Traced(*backend.stages(graph, feeds, memory))

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* brings no speed on the CPU")
        settings = {"precision": precision, "device": "cpu", "target": "portable"}
        trainer = onward.Trainer(model, "cross_entropy", optimizer, **settings)
    stepper_of(trainer).jit.choice.backend = backend
    try:
        with mock.patch.object(BackendChoice, "compile", stop):
            trainer.step(x, y)
    except _Traced as traced:
        segments = [stage for stage in traced.args if isinstance(stage, Segment)]
        return [avoid_kernel_faults(order_writes_last(segment.graph)) for segment in segments]
    raise AssertionError("the trainer compiled nothing")


def kernels_of(graph):
    """The name of each kernel that a run starts, and the bytes that it reads and writes."""
    returned, on_host = set(graph.outputs.values()), set()
    for node in graph.nodes:
        if kernel := kernel_of(node):
            buffers = (*node.operands, *node.outputs)
            for call in kernel.calls:
                name = kernel.name if isinstance(call, Launch) else f"cuDNN {call.kind}"
                yield name, sum(buffers[position].nbytes for position in set(call.buffers))
        elif node.op == "Shape" or (node.op == "Concat" and on_host.intersection(node.operands)):
            on_host.update(node.outputs)  # these only order the writes in place
        elif node.op not in VIEWS:
            yield from _standard_kernels(node)
        elif node.outputs[0] in returned:  # a result has memory of its own
            yield "copy", 2 * node.outputs[0].nbytes


def _standard_kernels(node):
    read, written = (sum(x.nbytes for x in values) for values in (node.operands, node.outputs))
    name = node.op.rpartition(".")[2]
    if name in ("Gather", "GatherElements", "GatherND", "Slice"):
        read += min(written - node.operands[0].nbytes, 0)
    elif name == "Gemm" and len(node.operands) == 3:  # the addend is spread over the result first
        yield "Gemm's addend", node.operands[2].nbytes + written
        read += written - node.operands[2].nbytes
    elif name in ("ScatterElements", "ScatterND"):  # the data is copied, and then changed in place
        yield "copy", 2 * written
        read, written = read - written + node.operands[2].nbytes, node.operands[2].nbytes
    elif name in ("Max", "Min", "Sum"):  # one pass for each further operand
        yield from [(name, 2 * written)] * (len(node.operands) - 2)
    if written:
        yield name, read + written


def by_name(graphs):
    """The bytes that each kernel moves, listed under its name."""
    found = defaultdict(list)
    for graph in graphs:
        for name, size in kernels_of(graph):
            found[name].append(size)
    return found


def totals(groups):
    sizes = [size for group in groups for size in group]
    return {"kernels": len(sizes), "gigabytes": round(sum(sizes) / 1e9, 2)}


def estimate(name, backend=None):
    return by_name(final_graphs(backend or FusedCuda(device=GPU), *STEPS[name]()))


def report(*, as_json):
    if as_json:
        print(json.dumps({name: totals(estimate(name).values()) for name in STEPS}))
        return
    for name in STEPS:
        found = estimate(name)
        print(f"{f'{name}, bf16':56}{'kernels':>8}{'GB':>9}")
        _print_row("standard ops", totals(estimate(name, Cuda(device=GPU)).values()))
        _print_row("goal", GOALS[name])
        _print_row("fused", totals(found.values()))
        # The order weighs a launch like 5 MB of traffic.
        names = sorted(found, key=lambda kernel: -sum(size + 5e6 for size in found[kernel]))
        for kernel in names[:_LISTED_NAMES]:
            _print_row(f"  {kernel}", totals([found[kernel]]))
        _print_row("  others", totals(found[kernel] for kernel in names[_LISTED_NAMES:]))
        print()


def _print_row(label, total):
    print(f"{label:56}{total['kernels']:8,}{total['gigabytes']:9.2f}", flush=True)
