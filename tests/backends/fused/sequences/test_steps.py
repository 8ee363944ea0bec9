"""Whole training steps with attention or an LSTM, under the interpreter and on the portable target."""

import numpy as np
import pytest
import torch

import onward
from benchmarks.gpu.estimate import final_graphs
from onward import optim
from tests.backends.cuda.cases import model_and_batch
from tests.backends.fused.interpreter import Interpreted
from tests.backends.fused.loops.harness import FUSED
from tests.backends.fused.loops.test_steps import TOLERANCES, assert_close, first_step, trained
from tests.backends.fused.sequences.harness import names

F = torch.nn.functional


@pytest.mark.parametrize(("name", "kernel"), [("lstm", "LSTM backward"), ("transformer", "attention dq")])
def test_the_built_in_models_use_the_kernels(name, kernel):
    model, x, y = model_and_batch(name)
    (graph,) = final_graphs(FUSED, model, optim.SGD(1), x, y)
    assert {kernel, "SegmentSum"} <= set(names(graph))


def test_a_step_of_the_built_in_lstm_agrees():
    assert_close(first_step("lstm", "fp16", Interpreted()), first_step("lstm"), TOLERANCES["fp16"])


class Encoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = torch.nn.Embedding(9, 16)
        self.layer = torch.nn.TransformerEncoderLayer(16, 2, 24, 0.2, batch_first=True)

    def forward(self, ids):
        return self.layer(self.embedding(ids), src_key_padding_mask=ids == 0)[:, 0]


class Decoder(torch.nn.Module):
    """Four query heads share two key heads, which are repeated as in transformers' models."""

    def __init__(self):
        super().__init__()
        self.embedding, self.projection = torch.nn.Embedding(9, 16), torch.nn.Linear(16, 32)

    def forward(self, ids):
        parts = self.projection(self.embedding(ids)).split([16, 8, 8], -1)
        q, k, v = (part.unflatten(-1, (-1, 4)).transpose(1, 2) for part in parts)
        k, v = (x[:, :, None].expand(-1, -1, 2, -1, -1).reshape(q.shape) for x in (k, v))
        attended = F.scaled_dot_product_attention(q, k, v, dropout_p=0.2, is_causal=True)
        return attended.transpose(1, 2).flatten(2).mean(1)


def exported(network, dynamo, precision, *, quick=False, **settings):
    return pytest.param(network, dynamo, precision, settings, marks=() if quick else pytest.mark.long)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("network", "dynamo", "precision", "settings"),
    [
        exported(Encoder, False, "fp32", quick=True),
        exported(Decoder, False, "bf16", quick=True),
        exported(Encoder, True, "fp16"),
        exported(Decoder, True, "fp32"),
        exported(Encoder, False, "fp32", recompute=True),
    ],
)
def test_an_exported_network_trains_with_the_same_dropout(network, dynamo, precision, settings, tmp_path):
    torch.manual_seed(0)
    ids, path = (
        torch.randint(1, 9, (2, 10)) * (torch.arange(10) < torch.tensor([[10], [6]])),
        tmp_path / "m.onnx",
    )
    options = {"do_constant_folding": False, "training": torch.onnx.TrainingMode.TRAINING}
    options = {"optimize": False} if dynamo else options  # optimizing removes attention's dropout
    torch.onnx.export(network(), (ids,), path, dynamo=dynamo, verbose=False, **options)
    batch = ids.numpy(), np.array([0, 2])

    def step(*arguments, **settings):
        onward.manual_seed(0)
        return trained(onward.load(path), [batch], optim.SGD(1), *arguments, **settings)

    assert_close(step(precision, Interpreted(), **settings), step(), TOLERANCES[precision])
    (graph,) = final_graphs(FUSED, onward.load(path), optim.SGD(1), *batch)
    sources = [node.attrs["kernel"].source for node in graph.nodes if "kernel" in node.attrs]
    group = 2 if network is Decoder else 1
    assert (
        sum("DROPS = tl.constexpr(True)" in s and f"GROUP = tl.constexpr({group})" in s for s in sources) == 3
    )
