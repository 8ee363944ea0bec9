"""Frozen weights are inputs that every program shares, and freezing compiles each form only once."""

import copy
import tracemalloc

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import onward
from onward import nn, optim
from onward.frontend.nn.module import named_state
from onward.training.recipe.probe import Prober
from tests.frontend.imported.files_and_runs import close, model_from, normal, run
from tests.graphs import peak_bytes

WIDTH = 288
X, Y = np.random.default_rng(0).random((4, WIDTH), np.float32), np.arange(4)


def stack(dtype=np.float32, layers=6):
    """A file of square matmuls. Those of int8 are dequantised first."""
    rng, nodes, stored, last = np.random.default_rng(1), [], [], "x"
    for i in range(layers):
        weight = rng.standard_normal((WIDTH, WIDTH)) / 16
        if dtype == np.int8 and i:
            stored += [(f"q{i}", (weight * 256).astype(dtype)), (f"s{i}", np.float32(1 / 256))]
            nodes.append(helper.make_node("DequantizeLinear", [f"q{i}", f"s{i}"], [f"w{i}"]))
        else:
            stored.append((f"w{i}", weight.astype(np.float32 if dtype == np.int8 else dtype)))
        nodes += [helper.make_node("MatMul", [last, f"w{i}"], [f"h{i}"])]
        nodes += [helper.make_node("Tanh", [f"h{i}"], [last := f"a{i}"])]
    code = helper.np_dtype_to_tensor_dtype(stored[0][1].dtype)
    ports = [[helper.make_tensor_value_info(name, code, ["N", WIDTH])] for name in ("x", last)]
    graph = helper.make_graph(nodes, "stack", *ports, [numpy_helper.from_array(a, n) for n, a in stored])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)


def trainer_of(model, loss="cross_entropy", **settings):
    return onward.Trainer(model, loss, optim.SGD(0.1), **settings)


def programs(trainer):
    return [compiled.program for compiled in trainer._stepper.jit.cache.values()]


class Counting:
    """A loss that counts its traces."""

    def __init__(self):
        self._traces = []

    def __call__(self, output, target):
        self._traces.append(None)
        return nn.CrossEntropyLoss()(output, target)

    def __len__(self):
        return len(self._traces)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16, np.int8])
def test_all_shapes_share_one_copy_in_the_stored_dtype(dtype):
    trainer = trainer_of(onward.load(stack(dtype)).train_only("w0"))
    for rows in (4, 3):
        trainer.step(X[:rows], Y[:rows])
    first, second = (
        [v for v in program.variables.values() if v.is_view and v.host.size == WIDTH**2]
        for program in programs(trainer)
    )
    assert first == second
    assert [variable.type.dtype for variable in first] == [np.dtype(dtype)] * 5
    for program in programs(trainer):
        graph = program.stages[0].graph
        assert max(x.nbytes for node in graph.nodes for x in node.operands if x.static) < WIDTH**2
        # No more than two weights are in float32 at a time.
        assert peak_bytes(graph) < 2.5 * 4 * WIDTH**2


@pytest.mark.parametrize("graph", [True, False])
def test_narrow_frozen_weights_train_as_their_float32_twins(graph):
    narrow, wide = stack(np.float16), stack()
    for tensor, rounded in zip(wide.graph.initializer, narrow.graph.initializer, strict=True):
        tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(rounded).astype("f4"), tensor.name))
    losses = []
    for file in (narrow, wide):
        onward.manual_seed(0)
        trainer = trainer_of(onward.load(file).add_lora(2), graph=graph)
        losses.append([trainer.step(X, Y) for _ in range(3)])
    np.testing.assert_allclose(*losses, rtol=1e-6)
    assert losses[0][2] < losses[0][0]


def test_frozen_weights_stay_mapped_from_their_file(tmp_path):
    onnx.save(stack(layers=16), tmp_path / "stack.onnx", save_as_external_data=True, location="stack.data")
    stored = (tmp_path / "stack.data").read_bytes()
    trainer = trainer_of(onward.load(tmp_path / "stack.onnx").add_lora(2))
    tracemalloc.start()
    trainer.step(X, Y)
    largest = max(trace.size for trace in tracemalloc.take_snapshot().traces)
    tracemalloc.stop()
    assert largest < 4 * WIDTH**2
    assert all(state.from_source for _, state in named_state(trainer.model) if state.frozen)
    trainer.model.load_state_dict({"w1": np.zeros((WIDTH, WIDTH))}, strict=False)
    assert (tmp_path / "stack.data").read_bytes() == stored


@pytest.mark.parametrize("make", [lambda: onward.load(stack(layers=2)), lambda: nn.Linear(WIDTH, 5)])
def test_a_call_before_training_does_not_keep_the_old_weights(make):
    model = make()
    before, twin = model(X), copy.deepcopy(model)
    trainer_of(model).step(X, Y)
    assert not np.allclose(model(X), before)
    np.testing.assert_array_equal(twin(X), before)
    twin.load_state_dict(model.state_dict())
    np.testing.assert_array_equal(twin(X), model(X))


def test_a_weight_that_is_unfrozen_later_reaches_every_program():
    model = onward.load(stack(layers=2)).freeze("w1")
    trainer = trainer_of(model)
    before = trainer.evaluate((X, Y)).loss
    model.train_only("w1")
    assert trainer.step(X, Y) == pytest.approx(before)
    model.train_only("w0")
    assert trainer.evaluate((X, Y)).loss == pytest.approx(trainer.step(X, Y))
    assert trainer.evaluate((X, Y)).loss < before


def layers():
    return nn.Sequential(nn.Linear(WIDTH, 8), nn.BatchNorm1d(8), nn.Dropout(0.5), nn.Linear(8, 5))


@pytest.mark.parametrize(
    ("make", "parts"), [(layers, ("0.*", "[123]*")), (lambda: onward.load(stack(layers=2)), ("w0", "w1"))]
)
def test_freezing_in_turn_compiles_each_form_once(make, parts):
    def run(graph):
        onward.manual_seed(0)
        model, loss = make(), Counting()
        trainer, losses = trainer_of(model, loss, graph=graph), []
        for turn in range(8):
            model.train_only(parts[turn % 2])
            losses.append(trainer.step(X, Y))
        return losses, len(loss)

    (compiled, traces), (eager, _) = run(graph=True), run(graph=False)
    np.testing.assert_allclose(compiled, eager, rtol=1e-4)
    assert traces == 2


def test_changing_a_frozen_weight_compiles_nothing():
    model, loss = layers().freeze("[012]*"), Counting()
    trainer = onward.Trainer(model, loss, optim.SGD(0.0))
    for scale in (1, 2, 3):
        weights = {"0.bias": np.full(8, scale), "1.running_var": np.full(8, scale)}
        model.load_state_dict(weights, strict=False)
        expected = trainer_of(copy.deepcopy(model)).step(X, Y)
        assert trainer.step(X, Y) == pytest.approx(expected)
    assert len(loss) == 1


class Peeking(nn.Module):
    def __init__(self, peek):
        self.peek, self.setting = peek, nn.Buffer(np.ones(2, np.float32))
        self.weight, self.large = nn.Parameter(np.ones(1)), nn.Parameter(np.ones((WIDTH, WIDTH)))

    def forward(self, x):
        return x * self.weight * self.peek(self.setting) * self.large.mean()


@pytest.mark.parametrize("peek", [lambda s: s.tolist()[0], lambda s: float(s[0]), lambda s: float(s.mean())])
def test_python_may_look_at_frozen_state_and_follows_its_changes(peek):
    model, ones = Peeking(peek).train_only("weight"), np.ones((1, 1), np.float32)
    trainer = onward.Trainer(model, lambda output, _: output, optim.SGD(0.0))
    assert trainer.step(ones) == 1
    model.setting.assign([3, 3])
    assert (trainer.step(ones), model(ones).item()) == (3, 3)
    assert model.large.variable in programs(trainer)[0].variables.values()


def test_python_follows_an_assignment_to_state_that_is_not_frozen():
    model, ones = Peeking(lambda setting: setting.tolist()[0]), np.ones((1, 1), np.float32)
    assert model(ones).item() == 1
    model.setting.assign([3, 3])
    assert model(ones).item() == 3


def with_large_table(rows="N"):
    """A table that is too large to be compiled in at first, and that decides a shape."""
    return model_from(
        f"""g (float[{rows}, 6] x) => (float[{rows}, 3] y) {{
            width = ReduceMax(table)
            kept = Slice(x, zero, width, one)
            h = MatMul(kept, w1)
            root = Sqrt(h)
            y = MatMul(root, w2)
        }}""",
        {"table": np.arange(9000) % 5, "zero": [0], "one": [1], "w1": abs(normal(4, 5)), "w2": normal(5, 3)},
    )


ROWS, LABELS = abs(normal(12, 6)), np.arange(12) % 3


@pytest.mark.parametrize("rows", ["N", 1])
def test_a_large_constant_decides_a_shape_in_both_modes(rows):
    file = with_large_table(rows)
    close(onward.load(file)(ROWS), run(with_large_table(), ROWS)[0])
    close(*(trainer_of(onward.load(file), graph=graph).step(ROWS, LABELS) for graph in (True, False)))


def test_a_large_constant_decides_a_shape_for_inspect_and_the_probe():
    found = onward.inspect(with_large_table())
    assert (found.obstacles, found.warnings) == ([], [])
    stepper = trainer_of(onward.load(with_large_table()))._stepper
    assert Prober(stepper, ROWS).probe([(ROWS, LABELS)]).features.shape == (12, 5)


def test_a_large_constant_decides_a_shape_in_the_search_for_a_nan():
    with pytest.raises(onward.OnwardError, match=r"not finite at step 1\. .* is Sqrt"):
        trainer_of(onward.load(with_large_table())).fit((-ROWS, LABELS), 1, verbose=False)


def test_a_frozen_weight_that_is_returned_op_by_op_is_a_copy():
    class Returning(nn.Module):
        def __init__(self):
            self.weight = nn.Parameter(np.ones(2))

        def forward(self, x):
            return self.weight if x.sum() > 0 else x

    model = Returning().freeze()
    result = model(np.ones(2))
    model.weight.assign([5, 5])
    assert (result.tolist(), result.flags.writeable) == ([1, 1], True)
