import warnings
from dataclasses import replace

import numpy as np
import pytest

import onward
from onward import nn, passes
from onward.errors import OnwardWarning
from onward.ir.native import Machine
from onward.ir.types import BFLOAT16
from onward.passes.native import onednn
from onward.passes.native.arguments import source_of
from onward.runtime.native import find_machine
from onward.training import bfloat16, target
from tests.passes.native.harness import assert_agrees, finished, graph_for, needs_native
from tests.passes.native.heavy import kernel_names, normal
from tests.passes.native.test_convolution import TOLERANCE, prefer_library, random_case, with_gradients
from tests.passes.native.test_products import gemm_case, sizes

pytestmark = [needs_native, pytest.mark.usefixtures("without_loops")]
CAPABLE = Machine(8, 16, 2, bfloat16=True)
STAND_IN = """
#include <dnnl.h>
#include "kernel.h"
#define dnnl_bf16 dnnl_f32
#define run run_in_float32
ORIGINAL
#undef run

const char *run(const Call *call) {
    const Problem *p = call->in[0];
    if (!p->is_bfloat16) return run_in_float32(call);
    uint32_t *wide[2];
    for (int i = 0; i < 2; i++) {
        size_t count = 1;
        for (int axis = 0; axis < p->tensors[i].rank; axis++) count *= TABLE(p, tensors[i].sizes)[axis];
        wide[i] = malloc(count * 4);
        while (count--) wide[i][count] = ((const uint16_t *)call->in[1 + i])[count] << 16;
    }
    Call widened = *call;
    widened.in = (const void *[]){p, wide[0], wide[1]};
    const char *message = run_in_float32(&widened);
    free(wide[0]), free(wide[1]);
    float *result = call->out[0];
    SPOIL;
    return message;
}
"""


@pytest.fixture(autouse=True)
def _asks_for_it(monkeypatch):
    monkeypatch.delenv("ONWARD_BFLOAT16")
    monkeypatch.setattr(bfloat16, "_sound", set())


@pytest.fixture
def stand_in(monkeypatch):
    """Makes oneDNN get bfloat16 operands as float32, which any processor takes, and runs `spoil` after it."""

    def install(spoil=""):
        source = STAND_IN.replace("SPOIL", spoil)
        monkeypatch.setattr(onednn, "source_of", lambda *given: source.replace("ORIGINAL", source_of(*given)))
        monkeypatch.setattr(target, "find_machine", lambda threads: CAPABLE)

    return install


@pytest.fixture
def real_machine():
    machine = find_machine(2)
    if not machine.bfloat16:
        pytest.skip("needs a processor with AVX512-BF16")
    return machine


def mixed(graph):
    return passes.mix_precision(graph, BFLOAT16, passes.Target())


def count_narrow_calls(graph):
    return sum(map(onednn.takes_bfloat16, graph.nodes))


def trained(precision):
    """The losses, and how many calls of the step take bfloat16."""
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((16, 3, 6, 6), np.float32), rng.integers(0, 16, 16)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Tanh(), nn.Flatten(), nn.Linear(128, 16))
    state = {name: 0.1 * rng.standard_normal(w.shape, np.float32) for name, w in model.state_dict().items()}
    model.load_state_dict(state)
    options = {"precision": precision, "target": "native", "threads": 2}
    trainer = onward.Trainer(model, "cross_entropy", onward.optim.SGD(0.1), **options)
    losses = [trainer.step(x, y) for _ in range(3)]
    (step,) = trainer._steps._entries.values()
    return losses, count_narrow_calls(step.run.segments[-1].graph)


def test_rounded_operands_reach_the_library_in_bfloat16(stand_in):
    stand_in()
    rng = np.random.default_rng(0)
    matrices = normal(rng, a=(2, 33, 21), b=(2, 21, 18))
    products = graph_for(lambda a, b: [a @ b, a.mT @ a, b @ b.mT], matrices), matrices
    convolution = with_gradients(rng, (2, 19, 9, 8), (35, 19, 3, 3), strides=(2, 2), pads=(1, 1, 1, 1))
    for graph, arrays in (products, convolution):
        assert count_narrow_calls(assert_agrees(mixed(graph), arrays, CAPABLE, TOLERANCE)) == 3
        assert "oneDNN" not in kernel_names(finished(graph, CAPABLE))
        assert "oneDNN" not in kernel_names(finished(mixed(graph), replace(CAPABLE, bfloat16=False)))


@pytest.mark.parametrize(
    ("x", "w", "attrs"),
    [
        ((3, 16, 2, 1), (2, 16, 2, 3), {"strides": (1, 4), "pads": (1, 1, 1, 1)}),
        ((4, 1, 2, 10, 7), (33, 1, 4, 3, 3), {"dilations": (1, 3, 2), "pads": (3, 0, 0, 3, 0, 1)}),
        ((2, 4, 32, 32), (8, 4, 1, 1), {"strides": (2, 2)}),
    ],
)
def test_the_library_gets_no_weight_gradient_that_it_is_known_to_spoil(x, w, attrs):
    graph, _ = with_gradients(np.random.default_rng(0), x, w, **attrs)
    calls = filter(onednn.takes_bfloat16, finished(mixed(graph), CAPABLE).nodes)
    assert {node.operands[0].array[0] for node in calls} == {onednn.Kind.FORWARD, onednn.Kind.INPUT_GRADIENT}


def test_gemm_keeps_its_scales_and_its_addend(stand_in):
    stand_in()
    rng = np.random.default_rng(0)
    for _ in range(10):
        graph, arrays = gemm_case(rng, 17, 20, 33)
        assert count_narrow_calls(assert_agrees(mixed(graph), arrays, CAPABLE, TOLERANCE))


def test_a_trainer_uses_what_passes_the_check(stand_in, monkeypatch):
    stand_in()
    with warnings.catch_warnings(action="error", category=OnwardWarning):
        real, calls = trained("bf16")
    monkeypatch.setenv("ONWARD_BFLOAT16", "emulate")
    with pytest.warns(OnwardWarning, match="brings no speed"):
        emulated, none = trained("bf16")
    assert (calls, none) == (5, 0)
    np.testing.assert_allclose(real, emulated, rtol=2e-3)


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        ("if (p->kind == WEIGHT_GRADIENT) result[5] += 1", "differ from float32's in '0'"),
        ('if (p->kind == PRODUCT) message = "no such instruction"', "no such instruction"),
    ],
)
def test_one_faulty_call_makes_the_trainer_only_round(stand_in, monkeypatch, spoil, reason):
    stand_in(spoil)
    with pytest.warns(OnwardWarning, match=reason):
        fallen_back = trained("bf16")
    monkeypatch.setenv("ONWARD_BFLOAT16", "emulate")
    with pytest.warns(OnwardWarning, match="brings no speed"):
        assert fallen_back == trained("bf16")


@pytest.mark.long
def test_the_processor_passes_the_check_and_trains(real_machine):
    losses, calls = trained("bf16")
    assert calls == 5
    np.testing.assert_allclose(losses, trained("fp32")[0], rtol=2e-2)


@pytest.mark.long
@pytest.mark.parametrize("seed", range(100))
def test_the_processor_agrees_with_rounding(real_machine, seed):
    rng = np.random.default_rng(seed)
    for graph, arrays in (random_case(rng), gemm_case(rng, *sizes(rng, 3))):
        assert_agrees(mixed(graph), arrays, real_machine, TOLERANCE)


@pytest.mark.long
@pytest.mark.parametrize("seed", range(900))
def test_the_library_agrees_on_images_hardly_larger_than_a_window(real_machine, monkeypatch, seed):
    """That is where its code for the edges meets. A third of the cases are in float32."""
    prefer_library(monkeypatch)
    rng = np.random.default_rng(seed)
    rank = int(rng.choice([1, 2, 2, 2, 3]))
    kernel = rng.choice([1, 2, 3, 3, 4, 5, 7][: 7 if rank < 3 else 5], rank)
    strides, dilations = rng.choice([1, 1, 1, 2, 2, 3, 4], rank), rng.choice([1, 1, 1, 1, 2, 3], rank)
    reach = (kernel - 1) * dilations
    pads = np.array(
        [rng.choice([0, most // 2, most // 2, rng.integers(most + 1)]) for most in [*reach, *reach]]
    )
    spare = rng.integers(0, rng.choice([2, [40, 12, 5][rank - 1]]), rank)
    image = np.maximum(reach + 1 - pads[:rank] - pads[rank:], 1) + spare
    group, (channels, filters) = (
        int(rng.choice([1, 1, 1, 2, 4])),
        rng.choice([1, 2, 3, 4, 8, 16, 17, 32, 40], 2),
    )
    x, w = [rng.integers(1, 4), group * channels, *image], [group * filters, channels, *kernel]
    attrs = {"strides": strides.tolist(), "dilations": dilations.tolist(), "pads": pads.tolist()}
    graph, arrays = with_gradients(rng, tuple(map(int, x)), tuple(map(int, w)), group=group, **attrs)
    machine = replace(real_machine, threads=int(rng.integers(1, 4)))
    assert_agrees(mixed(graph) if seed % 3 else graph, arrays, machine, TOLERANCE)
