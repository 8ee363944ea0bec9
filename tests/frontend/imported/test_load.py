import copy

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import onward
from onward import nn, passes
from onward.backends import STANDARD
from onward.errors import DataError, ShapeError
from onward.frontend.tensor import Tensor
from onward.frontend.trace import Trace
from onward.ir import Graph, type_of
from tests.frontend.imported.files_and_runs import (
    close,
    dense,
    exported,
    initializers,
    model_from,
    moved,
    normal,
    run,
    train,
)

X, LABELS = normal(4, 6), np.array([0, 1, 2, 0])


def two_ways():
    return model_from(
        """two (float[N, 6] a, int32[N] b) => (int64[N] label, float[N, 3] scores) {
            h = MatMul(a, w)
            e = Gather(table, b)
            scores = Add(h, e)
            label = ArgMax<axis = 1, keepdims = 0>(scores)
        }""",
        {"w": normal(6, 3), "table": normal(5, 3)},
    )


def test_inputs_by_position_or_name_and_outputs_by_either():
    model = onward.load(two_ways())
    label, scores = run(two_ways(), X, LABELS.astype(np.int32))
    for found in (model(X, LABELS), model(X, b=LABELS), model({"b": LABELS, "a": X.astype(np.float64)})):
        close(found[1], scores)
        close(dict(found)["label"], label)
    assert moved(model, {"b": LABELS, "a": X}, LABELS) == {"w", "table"}


@pytest.mark.parametrize(
    ("inputs", "error", "message"),
    [
        ({"a": X}, DataError, "'b' is missing"),
        ({"a": X, "b": LABELS, "c": X}, DataError, "no input 'c'"),
        ({"a": X[:, :5], "b": LABELS}, ShapeError, r"float32\[N, 6\], not the shape \[4, 5\]"),
        ({"a": X, "b": LABELS + 0.5}, DataError, "takes int32"),
        ({"a": X, "b": LABELS + 2**40}, DataError, "cannot hold"),
        ({"a": X.astype(str), "b": LABELS}, DataError, "takes float32"),
    ],
)
def test_inputs_that_do_not_fit(inputs, error, message):
    with pytest.raises(error, match=message):
        onward.load(two_ways())(inputs)


def test_inside_a_larger_module(tmp_path):
    class Net(nn.Module):
        def __init__(self):
            self.backbone, self.out = onward.load(dense(), outputs="features"), nn.Linear(8, 3)

        def forward(self, x):
            return self.out(self.backbone(x=x))

    net = Net()
    assert moved(net.freeze("backbone.body.bias"), X, LABELS) == {
        "backbone.body.weight",
        "out.weight",
        "out.bias",
    }
    assert moved(net.freeze("backbone"), X, LABELS) == {"out.weight", "out.bias"}
    close(run(exported(net, tmp_path), X)[0], net(X))


def test_a_step_is_the_gradient_by_hand():
    model = onward.load(dense())
    old = model.state_dict()
    features = np.tanh(X @ old["body.weight"].T + old["body.bias"])
    error = 2 * (features @ old["fc.weight"].T + old["fc.bias"] - 1) / 12
    train(model, X, np.ones((4, 3), np.float32), "mse")
    inner = (error @ old["fc.weight"]) * (1 - features**2)
    close(model.state_dict()["body.weight"], old["body.weight"] - 0.1 * inner.T @ X)


def test_eager_mode_and_a_copy_train_alike():
    model = onward.load(dense())
    twin = copy.deepcopy(model)
    train(model, X, LABELS)
    close(twin.state_dict()["fc.bias"], normal(3))
    onward.Trainer(twin, "cross_entropy", onward.optim.SGD(lr=0.1), graph=False).step(X, LABELS)
    close(twin(X), model(X))


def as_constants(model):
    nodes = [helper.make_node("Constant", [], [t.name], value=t) for t in model.graph.initializer[:-1]]
    bias = numpy_helper.to_array(model.graph.initializer[-1]).tolist()
    nodes += [helper.make_node("Constant", [], ["fc.bias"], value_floats=bias), *model.graph.node]
    return helper.make_model(
        helper.make_graph(nodes, "g", model.graph.input, model.graph.output),
        opset_imports=model.opset_import,
        ir_version=10,
    )


def as_inputs(model):
    model.graph.input.extend(
        helper.make_tensor_value_info(t.name, 1, t.dims) for t in model.graph.initializer
    )
    return model


def at_opset(opset):
    def convert(model):
        model.opset_import[0].version = opset
        return model

    return convert


@pytest.mark.parametrize(
    "stored", [as_constants, as_inputs, at_opset(7), at_opset(onnx.defs.onnx_opset_version())]
)
def test_weights_train_alike_however_they_are_stored(tmp_path, stored):
    model, reference = onward.load(stored(dense())), onward.load(dense())
    assert train(model, X, LABELS, steps=2) == train(reference, X, LABELS, steps=2)
    back = exported(model, tmp_path)
    assert [node.op_type for node in back.graph.node] == [node.op_type for node in stored(dense()).graph.node]
    close(onward.load(back)(X), reference(X))


def test_local_functions_stay_and_their_constants_are_shared(tmp_path):
    original = model_from(
        """g (float[N, 2] x) => (float[N, 2] y) {
            h = my.Block<slope = 0.1>(x, b)
            y = my.Block<slope = 0.3>(h, b)
        }
        <domain: "my", opset_import: ["" : 18]>
        Block <slope> (x, b) => (y) {
            w = Constant<value = float[2, 2] {0.5, -1.25, 0.3, 2.1}>()
            h = Gemm(x, w, b)
            y = LeakyRelu<alpha: float = @slope>(h)
        }""",
        {"b": normal(2)},
        domains='"my" : 1',
    )
    model, x = onward.load(original), normal(4, 2)
    close(model(x), run(original, x)[0])
    assert moved(model, x, x, "mse", lr=0.01) == {"w", "b"}
    back = exported(model, tmp_path)
    assert (len(back.functions), len(back.graph.node)) == (1, 2)
    close(run(back, x)[0], model(x))
    close(onward.load(original, outputs="h")(x).shape, (4, 2))


def test_weights_in_subgraphs(tmp_path):
    original = model_from(
        """g (float[N, 2] x, bool left) => (float[N, 2] y) {
            y = If(left) <
                then_branch = a () => (float[N, 2] p) <float[2, 2] w = {0.5, -1.2, 0.3, 2.1}>
                    { p = MatMul(x, w) },
                else_branch = b () => (float[N, 2] q) <float[2, 2] w = {1.5, 0.2, 0.7, -1.1}>
                    { q = Gemm(x, w, outer) }
            >
        }""",
        {"outer": normal(2)},
    )
    model, x = onward.load(original), normal(4, 2)
    assert moved(model, (x, np.array(True)), x, "mse") == {"w"}
    assert moved(model, (x, np.array(False)), x, "mse") == {"w_1", "outer"}
    for left in map(np.array, (True, False)):
        close(run(exported(model, tmp_path), x, left)[0], model(x, left))


def narrow(dtype, name):
    return model_from(
        f"""g (float[N, 6] x) => (float[N, 3] y) {{
            low = Cast<to = {helper.np_dtype_to_tensor_dtype(np.dtype(dtype))}>(x)
            h = MatMul(low, w)
            half = Constant<value = {name} {{{0.5 if name == "double" else 14336}}}>()
            scaled = Mul(h, half)
            y = Cast<to = 1>(scaled)
        }}""",
        {"w": (normal(6, 3).astype(np.float64) / 3).astype(dtype)},
    )


def test_float16_keeps_float32_master_weights(tmp_path):
    original = narrow(np.float16, "float16")
    model, old = onward.load(original), initializers(original)["w"]
    close(model(X), run(original, X)[0], 2e-3)
    train(model, X, LABELS, lr=1e-5)
    master = model.state_dict()["w"]
    assert master.dtype == np.float32
    assert (master != old).all()  # by less than float16 resolves
    back = initializers(exported(model, tmp_path))["w"]
    assert back.dtype == np.float16
    np.testing.assert_array_equal(back, master.astype(np.float16))
    model.load_state_dict({"w": np.full((6, 3), 1e6)})
    with pytest.warns(onward.OnwardWarning, match="clipped"):
        assert (initializers(exported(model, tmp_path))["w"] == 65504).all()


def test_float64_weights_lose_nothing_until_trained(tmp_path):
    original = narrow(np.float64, "double")
    model = onward.load(original)
    np.testing.assert_array_equal(initializers(exported(model, tmp_path))["w"], initializers(original)["w"])
    assert moved(model, X, LABELS) == {"w"}
    close(run(exported(model, tmp_path), X)[0], model(X))


@pytest.mark.parametrize(
    ("tail", "opset"),
    [
        ("y = Softmax(z)", 18),
        ("y = LogSoftmax(z)", 18),
        ("p = Softmax(z) y = Log(p)", 18),
        ("p = Softmax(z) q = Identity(p) y = Cast<to = 1>(q)", 18),
        ("t = Transpose(z) p = Softmax<axis = 0>(t) y = Transpose(p)", 18),
        ("u = Unsqueeze<axes = [2, 3]>(z) p = Softmax(u) y = Flatten(p)", 9),
    ],
)
def test_cross_entropy_takes_the_logits_and_mse_the_activation(tmp_path, tail, opset):
    w = 40 * normal(6, 3)  # saturates the activation
    original = model_from(
        f"g (float[N, 6] x) => (float[N, 3] y) {{ z = MatMul(x, w) {tail} }}", {"w": w}, opset=opset
    )
    z = (X @ w).astype(np.float64)
    labels, model = z.argmin(1), onward.load(original)
    expected = np.logaddexp.reduce(z, axis=1) - z.min(1)
    close(train(model, X, labels, lr=0), [expected.mean()], 1e-4)
    if "Log(" not in tail:
        close(train(model, X, 0 * z, "mse", lr=0), [(run(original, X)[0] ** 2).mean()], 1e-4)
    assert [n.op_type for n in exported(model, tmp_path).graph.node] == [
        n.op_type for n in original.graph.node
    ]


@pytest.mark.parametrize(
    "tail", ["y = Sigmoid(z)", "p = Sigmoid(z) q = Sub(one, p) y = Concat<axis = 1>(q, p)"]
)
def test_a_binary_classifier_is_trained_from_its_logit(tail):
    w = 40 * normal(6, 1)
    original = model_from(
        f"g (float[N, 6] x) => (float[N, C] y) {{ z = MatMul(x, w) {tail} }}", {"w": w, "one": np.float32(1)}
    )
    z, model = (X @ w)[:, 0], onward.load(original)
    close(model(X), run(original, X)[0])
    loss = "cross_entropy" if "Concat" in tail else "binary_cross_entropy"
    close(train(model, X, (z < 0).astype(int), loss, lr=0), [np.logaddexp(0, np.abs(z)).mean()], 1e-4)


def test_a_channels_last_interface_stays(tmp_path):
    original = model_from(
        """g (float[N, 8, 8, 3] x) => (float[N, 8, 8, 2] y) {
            a = Transpose<perm = [0, 3, 1, 2]>(x)
            b = Conv<pads = [1, 1, 1, 1]>(a, w1)
            c = Transpose<perm = [0, 2, 3, 1]>(b)
            d = Relu(c)
            e = Transpose<perm = [0, 3, 1, 2]>(d)
            f = Conv(e, w2)
            y = Transpose<perm = [0, 2, 3, 1]>(f)
        }""",
        {"w1": normal(4, 3, 3, 3), "w2": normal(2, 4, 1, 1)},
    )
    model, x = onward.load(original), normal(2, 8, 8, 3)
    assert moved(model, x, normal(2, 8, 8, 2), "mse", lr=0.001) == {"w1", "w2"}
    back = exported(model, tmp_path)
    assert (back.graph.input, back.graph.output) == (original.graph.input, original.graph.output)
    close(run(back, x)[0], model(x), 1e-4)
    with Trace().active() as trace:
        y = model.freeze()(Tensor(trace.feed("x", type_of(x)))).value
    compiled = STANDARD.finish(passes.prepare(Graph(trace.feeds, {"y": y})))
    assert sum(node.op == "Transpose" for node in compiled.nodes) <= 2


def test_changes_after_the_first_step_take_effect():
    model = onward.load(dense())
    start = model.state_dict()
    trainer = onward.Trainer(model, "cross_entropy", onward.optim.SGD(lr=0.1))
    first = float(trainer.step(X, LABELS))
    model.load_state_dict(start)
    assert float(trainer.step(X, LABELS)) == first
    held = model.freeze("body").state_dict()
    trainer.step(X, LABELS)
    np.testing.assert_array_equal(model.state_dict()["body.weight"], held["body.weight"])
    model.load_state_dict(start)
    close(float(trainer.step(X, LABELS)), first)
    close(train(model, X, LABELS, lr=0), [float(trainer.step(X, LABELS))])
    model.new_head(5)
    assert np.isfinite(float(trainer.step(X, LABELS + 2)))


def test_metadata_goes_back(tmp_path):
    original = dense()
    original.doc_string, original.graph.node[0].doc_string = "about", "a layer"
    helper.set_model_props(original, {"licence": "MIT"})
    model = onward.load(original)
    train(model, X, LABELS)
    back = exported(model, tmp_path)
    assert back.graph.node == original.graph.node
    assert (back.doc_string, back.metadata_props) == (original.doc_string, original.metadata_props)
