"""Files with If, Scan and Loop, against ONNX Runtime running the original."""

import numpy as np
import onnx
import pytest

import onward
from onward.backends import STANDARD
from onward.errors import ShapeError, UnsupportedError
from onward.ir.ort import run_once
from tests.frontend.differences import probe, stock_session
from tests.ir.reading.runtime_oracle import assert_agrees, outputs_and_gradients, read


def parsed(text, opset=18, **given):
    """The model and its feeds, which are random unless given."""
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : {opset}]> model {text}')
    rng, feeds = np.random.default_rng(0), {}
    for value in model.graph.input:
        tensor = value.type.tensor_type
        elements = given.get(
            value.name, 0.6 * rng.standard_normal([dim.dim_value for dim in tensor.shape.dim])
        )
        feeds[value.name] = np.asarray(elements, onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type))
    return model, feeds


def check(text, opset=18, **given):
    """Returns the ops that the forward graph is left with."""
    model, feeds = parsed(text, opset, **given)
    assert_agrees(model, feeds, [name for name, x in feeds.items() if x.dtype.kind == "f"], step=2e-3)
    return [node.op for node in STANDARD.finish(read(model, feeds)).nodes]


def loop_text(inputs, operands, going, *, stacked=""):
    """A Loop that carries h and c, and reads `w` and `x` from outside."""
    return f"""(float[2,3] h0, float[2,3] c0, float[3,3] w, float[5,2,3] x {inputs})
        => (float[2,3] h, float[2,3] c {stacked and f", float[{stacked},2,3] hs"})
        <int64 three = {{3}}, bool yes = {{1}}, float bound = {{2.5}}> {{
        h, c, hs = Loop({operands}, h0, c0) <body = trip(int64 i, bool on, float[2,3] a, float[2,3] b)
            => (bool more, float[2,3] a1, float[2,3] b1, float[2,3] row) {{
            xt = Gather(x, i)
            product = MatMul(a, w)
            z = Add(product, xt)
            b1 = Add(b, z)
            a1 = Tanh(b1)
            row = Mul(a1, a)
            size = ReduceSumSquare<keepdims = 0>(a1)
            more = {going}
        }}>
    }}"""


def test_a_three_trip_loop_reaches_the_outer_weights():
    text = loop_text("", "three, yes", "Identity(on)", stacked="N")
    assert {"Scan", "Loop"}.intersection(check(text)) == {"Scan"}
    model, feeds = parsed(text)
    assert outputs_and_gradients(read(model, feeds), feeds, ["w"])[2][0].all()


@pytest.mark.parametrize("trips", [0, 1, 4])
def test_a_trip_count_that_comes_at_run_time(trips):
    assert "Loop" in check(loop_text(", int64 n", "n, yes", "Identity(on)"), n=trips)


@pytest.mark.parametrize("start", [True, False])
def test_an_early_exit(start):
    text = loop_text(", bool go", "three, go", "Less(size, bound)")
    assert "Loop" in check(text, go=start, c0=np.zeros((2, 3)))


def test_a_stack_whose_length_depends_on_data_can_only_be_an_output():
    check(loop_text(", int64 n", "n, yes", "Identity(on)", stacked="4"), n=4)  # unless the file states it
    text = loop_text("", "three, yes", "Less(size, bound)", stacked="N")
    model, feeds = parsed(
        text.replace("{3}", "{5}"), c0=np.zeros((2, 3)), x=np.full((5, 2, 3), 0.3), w=np.eye(3) / 9
    )
    stock, rng = stock_session(model), np.random.default_rng(0)
    assert 1 < len(stock(feeds)["hs"]) < 5
    moved = probe(stock, feeds, "w", ["hs"], rng)
    found = run_once(onward.grad(model, ["w"], ["hs"]), feeds | {"grad_hs": moved.cotangents["hs"]})
    assert moved.disagreement(found[0]) is None

    model.graph.node.append(onnx.helper.make_node("Relu", ["hs"], ["later"]))
    model.graph.output[-1].name = "later"
    with pytest.raises(UnsupportedError, match="trips that depends on the data"):
        read(model, feeds)


def test_a_counted_loop_of_no_trips():
    check(loop_text("", "three, yes", "Identity(on)").replace("{3}", "{0}"))


def test_a_keras_layer_as_tf2onnx_writes_it():
    """Counters, their limit and the weights are all carried, and the condition counts the trips."""
    text = """(float[6,2,4] x, float[4,3] w, float[3,3] r, float[2,3] h0) => (float[N,2,3] y, float[2,3] h)
        <int64 endless = {9223372036854775807}, int32 zero = {0}, int32 one = {1}, int64[1] first = {0}> {
        shape = Shape(x)
        length = Gather(shape, zero)
        steps = Cast<to = 6>(length)
        start = Less(zero, steps)
        t, n, h, w1, r1, y = Loop(endless, start, zero, steps, h0, w, r) <body = cell(
            int64 i, bool on, int32 time, int32 last,
            float[2,3] state, float[4,3] kernel, float[3,3] recurrent
        ) => (
            bool more, int32 next, int32 last1, float[2,3] new, float[4,3] k1, float[3,3] rec1, float[2,3] out
        ) {
            index = Unsqueeze(time, first)
            rows = Gather(x, index)
            xt = Squeeze(rows, first)
            a = MatMul(xt, kernel)
            b = MatMul(state, recurrent)
            z = Add(a, b)
            new = Tanh(z)
            out = Identity(new)
            next = Add(time, one)
            more = Less(next, last)
            last1 = Identity(last)
            k1 = Identity(kernel)
            rec1 = Identity(recurrent)
        }>
    }"""
    assert "Loop" not in check(text)
    (scan,) = (node for node in read(*parsed(text)).nodes if node.op == "Scan")
    assert "Gather" not in [node.op for node in scan.attrs["body"].nodes]


def test_a_loop_that_reads_no_data_gives_constants():
    """Before ONNX had Range, tf2onnx wrote one in this way."""
    text = """(float[6,3] x) => (float[N,3] y) <int64 n = {3}, bool yes = {1}, int64 start = {0}> {
        end, rows = Loop(n, yes, start) <body = trip(int64 i, bool on, int64 a)
            => (bool more, int64 b, int64 row) {
            b = Add(a, i)
            row = Add(b, i)
            more = Identity(on)
        }>
        y = Gather(x, rows)
    }"""
    assert check(text) == ["Gather"]


def test_a_recurrent_layer_inside_a_loop():
    text = """(float[3,2,2] x, float[1,6,2] w, float[1,6,2] r, float[1,2,2] h0, int64 n) => (float[1,2,2] h) {
        h = Loop(n, , h0) <body = trip(int64 i, bool on, float[1,2,2] a) => (bool more, float[1,2,2] b) {
            y, b = GRU<hidden_size = 2>(x, w, r, , , a)
            more = Identity(on)
        }>
    }"""
    check(text, n=2)


GROWING = """(float[2] x, int64 n) => (float[N] y, float[T] sums) <int64 four = {4}, bool yes = {1}> {
    y, sums = Loop(COUNT, yes, x) <body = trip(int64 i, bool on, float[K] a)
        => (bool more, float[L] b, float sum) {
        wave = Sin(a)
        b = Concat<axis = 0>(a, wave)
        sum = ReduceSum<keepdims = 0>(b)
        more = Identity(on)
    }>
}"""


def test_shapes_that_change_by_trip_are_unrolled_or_refused():
    assert check(GROWING.replace("COUNT", "four"), n=4).count("Sin") == 4
    too_long = GROWING.replace("COUNT", "four").replace("{4}", "{1000}").replace("(a, wave)", "(a, x)")
    for text in GROWING.replace("COUNT", "n"), too_long:
        with pytest.raises(UnsupportedError, match="shapes in this Loop change"):
            read(*parsed(text, n=4))


@pytest.mark.parametrize(("width", "scans"), [(1, 1), (2, 0)])
def test_a_slice_at_the_trips_number(width, scans):
    text = """(float[5,2] x, float[1] y0) => (float[1] y)
        <int64 n = {5}, bool yes = {1}, int64 width = {WIDTH}, int64[1] first = {0}> {
        y = Loop(n, yes, y0) <body = trip(int64 i, bool on, float[1] a) => (bool more, float[1] b) {
            j = Add(i, width)
            start = Unsqueeze(i, first)
            stop = Unsqueeze(j, first)
            rows = Slice(x, start, stop)
            size = ReduceSumSquare<keepdims = 0>(rows)
            wave = Sin(a)
            b = Add(wave, size)
            more = Identity(on)
        }>
    }"""
    assert check(text.replace("WIDTH", str(width))).count("Scan") == scans


def test_a_while_inside_a_scan_with_an_if_inside():
    text = """(float[3] s0, float[4,3] xs, float[3] w) => (float[3] s, float[4,3] ys)
        <bool yes = {1}, float bound = {6.0}, float rate = {1.7}, int64 one = {1}> {
        s, ys = Scan(s0, xs) <num_scan_inputs = 1,
            body = outer(float[3] a, float[3] x) => (float[3] b, float[3] y) {
            start = Add(a, x)
            y = Loop(, yes, start) <body = inner(int64 i, bool on, float[3] u) => (bool more, float[3] v) {
                second = Equal(i, one)
                v = If(second) <
                    then_branch = add() => (float[3] p) { both = Mul(w, x)  p = Add(u, both) },
                    else_branch = grow() => (float[3] q) { q = Mul(u, rate) }>
                size = ReduceSumSquare<keepdims = 0>(v)
                more = Less(size, bound)
            }>
            b = Sin(y)
        }>
    }"""
    check(text)


@pytest.mark.parametrize("opset", [9, 16, 23])
def test_scan_axes_and_directions(opset):
    last = 1 if opset < 11 else -1
    text = f"""(float[3] s0, float[3,4] p, float[4,3] q, float[3] w)
        => (float[3] s, float[3,4] u, float[4,3] v) {{
        s, u, v = Scan(s0, p, q) <num_scan_inputs = 2,
            scan_input_axes = [{last}, 0], scan_input_directions = [0, 1],
            scan_output_axes = [{last}, 0], scan_output_directions = [1, 0],
            body = trip(float[3] a, float[3] x, float[3] y) => (float[3] b, float[3] c, float[3] d) {{
                c = Mul(a, x)
                d = Mul(w, y)
                e = Add(c, d)
                b = Tanh(e)
        }}>
    }}"""
    check(text, opset)


@pytest.mark.parametrize("lengths", ["", "lengths"])
def test_scan_of_opset_8(lengths):
    text = f"""(float[2,3] s0, float[2,4,3] p, float[2,4,3] q, int64[2] lengths)
        => (float[2,3] s, float[2,4,3] u) {{
        s, u = Scan({lengths}, s0, p, q) <num_scan_inputs = 2, directions = [0, 1],
            body = trip(float[3] a, float[3] x, float[3] y) => (float[3] b, float[3] c) {{
                c = Mul(a, x)
                e = Add(c, y)
                b = Tanh(e)
        }}>
    }}"""
    check(text, 8, lengths=[4, 2])


def if_text(condition, otherwise):
    return f"""(float[2,3] x, float[3,3] w, bool flag) => (float[A,B] y)
        <int64 six = {{6}}, int64[1] axis = {{0}}> {{
        size = Size(x)
        usual = Equal(size, six)
        y = If({condition}) <
            then_branch = a() => (float[A,B] p) {{ p = MatMul(x, w) }},
            else_branch = b() => (float[A,B] q) {{ q = {otherwise} }}>
    }}"""


@pytest.mark.parametrize("flag", [True, False])
@pytest.mark.parametrize("otherwise", ["Sin(x)", "Identity(x)"])
def test_an_if_on_data(flag, otherwise):
    assert "If" in check(if_text("flag", otherwise), flag=flag)


def test_an_if_on_shapes_folds_without_reading_the_other_branch():
    assert [node.op for node in read(*parsed(if_text("usual", "Squeeze(x, axis)"))).nodes] == ["MatMul"]


def test_branches_of_different_shapes_are_refused():
    with pytest.raises(ShapeError, match="both must give the same shapes"):
        read(*parsed(if_text("flag", "Identity(w)")))


@pytest.mark.parametrize(
    "text",
    [
        if_text("size", "Sin(x)"),
        loop_text("", "bound, yes", "Identity(on)"),
        loop_text("", "three, w", "Identity(on)"),
        loop_text("", "three, yes", "Identity(size)"),
    ],
    ids=["if", "count", "condition", "body"],
)
def test_conditions_and_counts_of_the_wrong_type_are_named(text):
    with pytest.raises(ShapeError, match=r"must be one (bool|int64), not"):
        read(*parsed(text))


def test_random_numbers_in_a_body_are_refused():
    model, feeds = parsed(if_text("flag", "RandomUniformLike(x)"))
    with pytest.raises(UnsupportedError, match="random numbers"):
        outputs_and_gradients(read(model, feeds), feeds, ["x"])
