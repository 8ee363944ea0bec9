"""A graph of any opset means the same after reading. ORT is the judge, else ONNX's reference evaluator."""

import numpy as np
import onnx_ir
import pytest
from onnx.parser import parse_model
from onnx.reference import ReferenceEvaluator

from onward import ir
from onward.backends import STANDARD
from onward.errors import ModelError, UnsupportedError
from onward.ir.ort import open_session, plain_options, run_once
from onward.ir.reading import Reader

X = np.random.default_rng(0).standard_normal((2, 3, 4)).astype(np.float32)
INTS = "<int64 zero = {0}, int64 one = {1}, int64 two = {2}, int64 last = {-1}, int64[2] sizes = {1, 3}>"
IDS = "ids = Constant<value = int64[3, 2] {0, 1, 1, -1, 0, 1}>()"
ROWS = f"{IDS} u = GatherND(x, ids)"


def parse(opset, nodes):
    header = f'<ir_version: 10, opset_import: ["" : {opset}]>'
    return parse_model(f"{header} g (float[2, 3, 4] x) => (y) {INTS} {{ {nodes} }}")


def read(opset, nodes, x=X):
    source = onnx_ir.from_proto(parse(opset, nodes))
    given = ir.placeholder(ir.type_of(x))
    (y,) = Reader(source.opset_imports, {source.graph.inputs[0]: given}).read(source.graph)
    return ir.to_proto(STANDARD.finish(ir.Graph({"x": given}, {"y": y})))


def result(opset, nodes, x=X):
    return run_once(read(opset, nodes, x), {"x": x})[0]


@pytest.mark.parametrize(
    ("opset", "nodes"),
    [
        (7, "y = Clip<min = -0.5>(x)"),
        (7, "y = Clip(x)"),
        (7, "y = Pad<pads = [0, 1, 0, 0, 0, 2], value = 1.5>(x)"),
        (7, 'y = Pad<pads = [0, 1, 0, 0, 0, 2], mode = "reflect">(x)'),
        (9, "y = Slice<starts = [1, -3], ends = [9, -1], axes = [0, 2]>(x)"),
        (9, "y, i = TopK<k = 2, axis = 1>(x)"),
        (11, "a, y = Split<axis = 2, split = [1, 3]>(x)"),
        (13, "a, y = Split<axis = 2>(x)"),
        (18, "a, y = Split<axis = 1, num_outputs = 2>(x)"),
        (11, "a = Unsqueeze<axes = [0, -1]>(x) y = Squeeze<axes = [0]>(a)"),
        (11, "y = ReduceSum<axes = [0, 2], keepdims = 0>(x)"),
        (17, "y = ReduceL2<axes = [1]>(x)"),
        (7, "y = ReduceMax(x)"),
        (11, "y = Softmax(x)"),
        (11, "y = LogSoftmax<axis = 0>(x)"),
        (11, "y = Hardmax(x)"),
        (15, "i = CastLike(x, one) y = CastLike(i, x)"),
        *((18, f'{ROWS} y = ScatterND<reduction = "{kind}">(x, ids, u)') for kind in ("add", "mul", "max")),
        (13, "c = Constant<value = bool[3] {1, 0, 1}>() y = Compress<axis = 1>(x, c)"),
        (13, "n = NonZero(sizes) y = Gather(x, n)"),
        (17, "s = SplitToSequence<axis = 2>(x, sizes) y = SequenceAt(s, last)"),
        (17, "s = SplitToSequence<axis = 1>(x, two) y = SequenceAt(s, one)"),
        (
            17,
            "s = SplitToSequence<keepdims = 0>(x) y = ConcatFromSequence<axis = -1, new_axis = 1>(s)",
        ),
        (
            17,
            """e = SequenceEmpty() n = Neg(x) a = SequenceInsert(e, x) b = SequenceInsert(a, n, zero)
            c = SequenceInsert(b, x) d = SequenceErase(c, one) i = Identity(d)
            y = ConcatFromSequence<axis = 1>(i)""",
        ),
        (
            17,
            """s = SplitToSequence(x)
            m = SequenceMap<body = f (float[] a, float[] b) => (float[] c) { c = Mul(a, b) }>(s, x)
            y = ConcatFromSequence<axis = 0>(m)""",
        ),
        (
            17,
            """e = SequenceEmpty()
            s = Loop<body = f (int64 i, bool c, seq(float[]) a) => (bool d, seq(float[]) b) {
                d = Identity(c) row = Gather(x, i) b = SequenceInsert(a, row)
            }>(two, "", e)
            y = ConcatFromSequence<axis = 1>(s)""",
        ),
        (18, "o = Optional(x) y = OptionalGetElement(o)"),
    ],
)
def test_agrees_with_onnx_runtime(opset, nodes):
    (expected,) = run_once(parse(opset, nodes), {"x": X})
    np.testing.assert_allclose(result(opset, nodes), expected, rtol=1e-5, atol=1e-6, strict=True)


@pytest.mark.parametrize(
    ("opset", "nodes"),
    [
        (24, "y = Swish<alpha = 2.0>(x)"),
        (26, "y = CumProd<exclusive = 1, reverse = 1>(x, last)"),
        (28, "b = Cos(x) y = Mod(x, b)"),
        (28, "a = Neg(x) y = SwiGLU(a, x)"),
        (29, "w = Gather(x, one) y = Gemm<transB = 1, alpha = 2.0>(x, w)"),
        (29, f'{ROWS} y = ScatterND<reduction = "mean">(x, ids, u)'),
        (29, "n = Add(two, two) w = HammingWindow(n) y = Mul(x, w)"),
        (29, "y = MeanVarianceNormalization<axes = [1], epsilon = 0.5>(x)"),
    ],
)
def test_agrees_with_the_reference(opset, nodes):
    (expected,) = ReferenceEvaluator(parse(opset, nodes)).run(None, {"x": X})
    np.testing.assert_allclose(result(opset, nodes), expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(("name", "reference"), [("Log1p", np.log1p), ("Expm1", np.expm1)])
def test_small_arguments_keep_their_precision(name, reference):
    x = np.float32([-1, -1e-9, 0, 1e-20, 1e-6, 1e-3, 0.5, 30, np.inf])
    with np.errstate(divide="ignore"):
        np.testing.assert_allclose(result(29, f"y = {name}(x)", x), reference(x), rtol=1e-6)


@pytest.mark.parametrize("length", [4, 7, 12])
def test_half_spectrum_of_another_length(length):
    x = X.reshape(2, 6, 2)
    found = result(17, f"n = Constant<value_int = {length}>() y = DFT<inverse = 1, onesided = 1>(x, n)", x)
    np.testing.assert_allclose(found[..., 0], np.fft.irfft(x[..., 0] + 1j * x[..., 1], length), atol=1e-5)


def test_scatter_nd_adds_repeated_rows_exactly_on_two_threads():
    nodes = """shape = Constant<value_ints = [100000, 1]>() ids = Expand(one, shape)
        all = Constant<value_ints = [100000, 3, 4]>() f = CastLike(one, x) ones = Expand(f, all)
        y = ScatterND<reduction = "add">(x, ids, ones)"""
    (found,) = open_session(read(18, nodes), plain_options(threads=2)).run(None, {"x": np.zeros_like(X)})
    assert (found[0] == 0).all() and (found[1] == 100_000).all()


@pytest.mark.parametrize(
    ("opset", "nodes", "error", "message"),
    [
        (17, "s = SplitToSequence(x) y = SequenceAt(s, two)", ModelError, "no position 2 in a sequence of 2"),
        (17, "s = SplitToSequence(x, zero) y = SequenceAt(s, one)", ModelError, "parts of size 0"),
        (17, "y = SequenceAt(x, one)", UnsupportedError, "length of the sequence"),
        (17, 'y = Softmax("")', ModelError, "Softmax lacks its input 0"),
        (17, "y = NonZero(x)", UnsupportedError, "shape of NonZero is not known"),
        (
            24,
            'y = Cast<to = 1, round_mode = "down">(x)',
            UnsupportedError,
            "only with the default round_mode",
        ),
        (
            17,
            """m = ReduceMax(x) c = Cast<to = 9>(m) s = SplitToSequence(x)
            t = If<then_branch = f () => (a) { a = Identity(s) },
                else_branch = h () => (b) { b = Identity(s) }>(c)
            y = SequenceAt(t, one)""",
            UnsupportedError,
            "sequence",
        ),
    ],
)
def test_refusals(opset, nodes, error, message):
    with pytest.raises(error, match=message):
        read(opset, nodes)
