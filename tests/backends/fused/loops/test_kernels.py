import math
from types import SimpleNamespace

import numpy as np
import pytest

from onward import ir
from onward.backends.cuda.loops import formulas, nests
from onward.ir import op
from onward.ir.ops.normalization import layer_norm, layer_norm_gradient
from onward.ir.ops.random_mask import keep_mask
from onward.ir.types import BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64, INT32, INT64
from onward.passes.fusion.loops import kernels as loop_kernels
from onward.runtime.in_place import order_writes_last
from tests.backends.cpu import harness as cpu
from tests.backends.cpu.harness import graph_for, standard_ops
from tests.backends.cpu.test_loops import EXACT, SPECIAL, normal
from tests.backends.fused.interpreter import run
from tests.backends.fused.loops.harness import FUSED, assert_agrees, assert_compiles, fused, kernels


def special_floats():
    unary = """Abs Atan Ceil Cos Erf Exp Floor IsNaN LeakyRelu Log Neg Reciprocal Relu Round Sigmoid Sign Sin
        Softplus Sqrt Tanh"""
    binary = "Add Div Equal Greater LessOrEqual Max Min Mul Pow"

    def function(x, y):
        results = {name: op[name](x) for name in unary.split()}
        results |= {name: op[name](x.unsqueeze(1), y) for name in binary.split()}
        results |= {str(dtype): x.astype(dtype) for dtype in (BOOL, BFLOAT16, FLOAT16)}
        literals = {f"times {number}": y * number for number in (math.nan, -math.inf, 1e-40)}
        return results | literals | {"signs of zero": 1 / -x + 1 / (y.max(keepdims=True) * -0.0 + x * 0)}

    arrays = {"x": np.append(SPECIAL, np.float32([2.5, -0.5, 1.00390625])), "y": SPECIAL[3:]}
    return graph_for(function, arrays), arrays


def integers():
    rng = np.random.default_rng(0)
    arrays = {
        "i": rng.integers(-(2**31), 2**31, (7, 19), np.int32),
        "j": rng.integers(-(2**63), 2**63, (19,), np.int64),
        "d": rng.choice(np.int32([-7, -2, 1, 3, 1000]), (7, 1)),
        "u": rng.integers(0, 256, (19, 7), np.uint8),
        "t": rng.random((7, 19)) < 0.5,
        "x": normal(7, 19) * 30,
    }

    def function(i, j, d, u, t, x):
        wide = i.astype(INT64) * j + 0x61C8864680B583EB
        draws = op.BitwiseXor((wide / 2**32).astype(INT32), i) * i
        keep = op.Xor(draws > -1234567, ~t)
        small = op.Mod(i, 50, fmod=1)
        quotients = [i / d, op.Mod(small, d), op.Mod(small, d, fmod=1), op.Mod(j, -1000), j / -3]
        casts = [
            x.astype(INT32),
            x.astype(INT64),
            x.astype(np.int8),
            u.mT.astype(FLOAT16),
            i.astype(np.uint8),
        ]
        casts += [t.astype(BFLOAT16), i.astype(BFLOAT16), x.astype(FLOAT16).astype(INT32), j.astype(FLOAT32)]
        exact = j.astype(FLOAT64)
        casts += [op.Min(exact / 3 - exact * 0.1, math.inf), x.astype(FLOAT64).astype(INT64)]
        others = [op.Where(keep, op.Min(wide, j), -(2**63)), abs(small), op.Sign(small), -i, op.Relu(i)]
        return [wide, draws, keep, keep.equal(t), *quotients, *casts, *others]

    return graph_for(function, arrays), arrays


def normalized():
    arrays = {
        "x": normal(101, 75) + 3,
        "w": normal(75, seed=1),
        "b": normal(75),
        "g": normal(101, 75, seed=2),
    }

    def function(x, w, b, g):
        y, mean, inverse = layer_norm(x, w, b, 1e-5)
        return layer_norm_gradient(op.Tan(y * 0.1) * g, x, mean, inverse, w)

    return graph_for(function, arrays), arrays


def long_rows():
    arrays = {"x": normal(3, 4200) * 30}
    arrays["x"][:, ::3] = -np.inf
    return graph_for(lambda x: {"next.x": op.Softmax(x * 0.5)}, arrays), arrays


def updates():
    shapes = [(70, 33), (5,), (70, 33), (), (70, 33), (5,)]
    arrays = {f"{kind}{i}": normal(*s, seed=i + ord(kind)) for i, s in enumerate(shapes) for kind in "wmg"}

    def function(*values):
        outputs = {}
        for i in range(len(shapes)):
            w, m, g = values[3 * i : 3 * i + 3]
            outputs[f"next.m{i}"] = m = 0.9 * m + g
            outputs[f"next.w{i}"] = w - 0.1 * m / op.Sqrt(m * m + 1)
        return outputs

    return graph_for(function, arrays), arrays


def test_nan_and_infinity_behave_as_in_the_portable_ops():
    graph, arrays = special_floats()
    finished, portable = FUSED.finish(graph), cpu.run(graph, arrays)
    x = arrays["x"].astype(float)
    with np.errstate(all="ignore"):  # ORT approximates these, in ways that depend on the processor
        exact = EXACT | {"Cos": np.cos, "Sin": np.sin}
        portable |= {name: np.float32(function(x)) for name, function in exact.items()}
    assert not standard_ops(finished)
    for name, actual in run(finished, arrays).items():
        wanted = portable[name].astype(float)
        np.testing.assert_allclose(actual.astype(float), wanted, rtol=1e-6, atol=1e-38, err_msg=name)


def test_integers_wrap_divide_and_convert_as_in_the_portable_ops():
    assert not standard_ops(assert_agrees(*integers(), tolerance=0))


def test_a_nan_reaches_the_result_of_every_reduction():
    x = normal(70, 21)
    x[np.arange(18), np.arange(3, 21)] = np.nan
    kinds = {"Max": np.max, "Min": np.min, "Sum": np.sum}
    graph = fused(lambda x: {f"{k}{a}": x.reduce(k, a) for k in kinds for a in (0, 1)}, {"x": x})
    for name, actual in run(graph, {"x": x}).items():
        np.testing.assert_allclose(actual, kinds[name[:-1]](x, int(name[-1])), atol=1e-5, err_msg=name)


def test_a_row_too_long_for_registers_is_normalized_in_place_by_one_launch():
    (kernel,) = kernels(assert_agrees(*long_rows()))
    assert kernel.in_place and kernel.source.count("for c_trip") == 3


def test_layer_norm_is_one_launch_and_its_gradient_two():
    finished = assert_agrees(*normalized())
    assert (standard_ops(finished), len(kernels(finished))) == (["Tan"], 3)


def test_statistics_across_rows_fill_the_gpu_and_end_in_one_launch():
    def statistics(x):
        mean = x.mean(0)
        return op.Sqrt((x * x).mean(0) - mean * mean)

    assert_agrees(graph_for(statistics, arrays := {"x": normal(203, 130)}), arrays)
    x = ir.placeholder(ir.TensorType(FLOAT32, (64 * 56 * 56, 64)))
    partial_sums, _ = kernels(FUSED.finish(ir.Graph({"x": x}, {"y": statistics(x)})))
    assert partial_sums.calls[0].grid[0] >= 2 * 132


def test_updates_share_one_launch_in_place_and_equal_ones_share_their_code():
    (node,) = order_writes_last(finished := assert_agrees(*updates())).nodes
    (kernel,) = kernels(finished)
    assert len(node.outputs) == len(kernel.in_place) == 12 and kernel.source.count("def nest") == 3


def test_a_launch_keeps_to_the_limit_on_parameters():
    inputs = {f"x{i}": ir.placeholder(ir.TensorType(FLOAT32, (3,))) for i in range(1200)}
    terms = list(inputs.values())
    outputs = {f"y{i}": op.Sum(*terms[i : i + 40]) for i in range(0, 1200, 40)}
    outputs["all"] = op.Sum(*terms)
    counts = [len(kernel.calls[0].buffers) for kernel in kernels(FUSED.finish(ir.Graph(inputs, outputs)))]
    assert 400 < max(counts) <= 4096 // 8 - 2


@pytest.mark.parametrize("moved", [lambda w: w.mT, lambda w: w.slice(1, 0, 1), lambda w: w.sum(0)])
def test_state_that_is_read_out_of_order_is_not_overwritten_early(moved):
    arrays = {"w": normal(70, 70)}
    assert_agrees(graph_for(lambda w: {"next.w": w + moved(w), "y": w.mT * 2}, arrays), arrays)


def test_a_nest_does_not_overwrite_what_another_of_its_launch_reads():
    arrays = {"x": normal(3), "w": normal(3, seed=1)}
    graph = graph_for(lambda x, w: {"next.w": x * 2, "y": w.slice(0, 0, 2) + 1}, arrays)
    (kernel,) = kernels(assert_agrees(graph, arrays))
    assert not kernel.in_place


def test_a_dropout_mask_equals_the_portable_one_in_every_bit():
    def mask(seed, update, first_row):
        key = SimpleNamespace(seed=seed, update=update, first_row=first_row, site=3, rows=4)
        return keep_mask(key, (4, 3, 520), 0.3)

    arrays = {"seed": np.array(-5), "update": np.array(2**40), "first_row": np.array(12)}
    assert not standard_ops(assert_agrees(graph_for(mask, arrays), arrays))


@pytest.mark.parametrize("label", [4, -5, 2**32])
def test_an_index_out_of_range_gives_nan(label):
    def function(x, labels):
        return [op.GatherElements(x, labels, axis=1), op.ScatterElements(x, labels, x.slice(1, 0, 1), axis=1)]

    arrays = {"x": normal(3, 4), "labels": np.array([[3], [label], [-4]])}
    for result in run(fused(function, arrays), arrays).values():
        assert np.isnan(result[1]).all() and not np.isnan(result[::2]).any()


def test_equal_layers_have_one_source_without_any_name():
    def layer(name):
        with ir.scope(name):
            (kernel,) = kernels(fused(lambda x: {f"{name}.y": op.Softmax(x)}, {name: normal(4, 4)}))
        return kernel.source

    assert layer("first") == layer("second")


def test_a_wrong_formula_is_noticed(monkeypatch):
    monkeypatch.setitem(formulas._BY_DTYPE[FLOAT32], "Sqrt", "tl.sqrt_rn({0}) * 1.001")
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        assert_agrees(*updates())


def test_a_missing_mask_is_noticed(monkeypatch):
    monkeypatch.setattr(nests.NestWriter, "_masked", lambda *_: "")
    with pytest.raises(Exception, match="outside its buffer"):
        assert_agrees(*long_rows())


def test_a_race_between_programs_is_noticed(monkeypatch):
    monkeypatch.setattr(loop_kernels, "_may_overwrite", lambda *_: True)
    arrays = {"w": normal(70, 70)}
    with pytest.raises(AssertionError, match=r"next\.w"):
        assert_agrees(graph_for(lambda w: {"next.w": w + w.mT}, arrays), arrays)


@pytest.mark.parametrize(
    ("capability", "cases"),
    [(80, [integers, long_rows]), (90, [normalized, updates]), (120, [special_floats])],
    ids=["80", "90", "120"],
)
def test_a_sample_of_kernels_compiles(capability, cases):
    assert_compiles([FUSED.finish(case()[0]) for case in cases], capability)


def test_a_tensor_of_billions_of_elements_gets_64_bit_offsets():
    x = ir.placeholder(ir.TensorType(BFLOAT16, (1 << 19, 5000)))
    graph = FUSED.finish(ir.Graph({"x": x}, {"rows": op.Softmax(x), "columns": x.sum(0)}))
    assert "program.to(tl.int64)" in kernels(graph)[0].source
    assert_compiles([graph], 90)
