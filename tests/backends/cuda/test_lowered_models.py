"""The CUDA-lowered step of each built-in model: its numbers on the CPU provider, and its kernels."""

from collections import defaultdict
from functools import cache

import pytest

import onward
from onward import optim
from onward.ir import Graph, TensorType, op, placeholder
from onward.ir.schema import schema_of
from onward.ir.types import BFLOAT16, FLOAT16
from tests.backends.cuda.cases import assert_same_step, first_step, model_and_batch
from tests.backends.cuda.real_provider.read_kernels import TABLE
from tests.backends.cuda.stand_in import stand_in_gpu

LARGE = [pytest.param(name, marks=pytest.mark.long) for name in ("resnet", "resnet50", "xception")]


@cache
def kernels():
    table = defaultdict(list)
    for line in TABLE.read_text().splitlines()[1:]:
        op, *constraints = line.split()
        table[op].append({v: types.split(",") for v, types in (item.split("=") for item in constraints)})
    return table


def has_kernel(node):
    schema = schema_of(node.op)
    used = [("T", node.operands[0])] if schema is None else []
    for formal, actual in [(schema.inputs, node.inputs), (schema.outputs, node.outputs)] if schema else ():
        used += [(formal[min(i, len(formal) - 1)].type_str, x) for i, x in enumerate(actual) if x is not None]
    return any(all(x.dtype.name in k[v] for v, x in used if v in k) for k in kernels()[node.op])


def without_kernel(graph):
    bodies = [body for node in graph.nodes for body in node.attrs.values() if isinstance(body, Graph)]
    return {repr(node) for node in graph.nodes if not has_kernel(node)}.union(*map(without_kernel, bodies))


@pytest.mark.parametrize("name", ["mlp", "cnn", "lstm", "transformer", *LARGE])
def test_the_lowered_step_has_the_cpus_numbers_and_is_replayed(name):
    with stand_in_gpu() as gpu:
        found = first_step(name, "cuda")
    assert gpu.sessions[-1].replays
    assert without_kernel(gpu.sessions[-1].graph) == set()
    assert_same_step(found, first_step(name, "cpu"), 1e-3)


class OpenedError(Exception):
    """The CPU provider could not run what follows."""


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("name", ["cnn", "lstm", "transformer", *LARGE])
def test_every_op_of_a_mixed_step_has_a_cuda_kernel(name, precision, monkeypatch):
    def stop(graph, *arguments, **options):
        raise OpenedError(graph)

    model, x, y = model_and_batch(name)
    with stand_in_gpu(), monkeypatch.context() as patch:
        patch.setattr("onward.backends.cuda.sessions.session_for", stop)
        optimizer = optim.AdamW(clip_norm=1) if name == "cnn" else optim.SGD()
        trainer = onward.Trainer(model, "cross_entropy", optimizer, device="cuda", precision=precision)
        with pytest.raises(OpenedError) as opened:
            trainer._stepper.train(x, y)
    assert without_kernel(opened.value.args[0]) == set()


def test_the_check_finds_a_missing_dtype():
    x, y = (placeholder(TensorType(dtype, (1, 1, 2, 2))) for dtype in (BFLOAT16, FLOAT16))
    graph = Graph({"x": x, "y": y}, {"a": op.Log(x), "b": op.Log(y)})
    assert without_kernel(graph) == {"Log(bfloat16[1, 1, 2, 2])"}
