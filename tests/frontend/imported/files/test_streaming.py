"""Weights are held once after loading, and written one at a time."""

import os
import tracemalloc
from contextlib import contextmanager
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import onnx
import pytest
import safetensors.numpy
from onnx import TensorProto, helper, numpy_helper

import onward
from onward.errors import ModelError
from onward.frontend.imported.files.reading import read_model
from onward.frontend.imported.files.saving import write_model
from onward.frontend.imported.model import analysis_of
from tests.frontend.imported.files_and_runs import (
    close,
    exported,
    initializers,
    model_from,
    normal,
    run,
    train,
)

LAYERS, WIDTH = 16, 256
TOTAL = LAYERS * WIDTH * WIDTH * 4
X = normal(2, WIDTH)


def stack():
    nodes = " ".join(f"h{i + 1} = MatMul(h{i}, w{i})" for i in range(LAYERS))
    return model_from(
        f"stack (float[N, {WIDTH}] h0) => (float[N, {WIDTH}] h{LAYERS}) {{ {nodes} }}",
        {f"w{i}": normal(WIDTH, WIDTH, seed=i) / 16 for i in reversed(range(LAYERS))},
    )


def saved(model, folder, *, external):
    onnx.save(model, folder / "model.onnx", save_as_external_data=external, location="model.onnx.data")
    return folder / "model.onnx"


@contextmanager
def traced_memory():
    """What Python and NumPy allocate inside the block: `peak` at most, of which `held` stays."""
    memory = SimpleNamespace()
    tracemalloc.start()
    try:
        yield memory
        memory.held, memory.peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("external", [False, True])
def test_each_stored_tensor_is_one_aligned_read_only_array(tmp_path, external):
    model = model_from(
        "g (float[N, 32] x) => (float[N, 32] y) { h = MatMul(x, w) c = Constant<value = float[1] {2}>() "
        "scaled = Mul(h, c) y = Add(scaled, b) }",
        {"odd": np.zeros(1025, np.uint8), "w": normal(32, 32), "b": normal(32)},
    )
    weights = analysis_of(onward.load(saved(model, tmp_path, external=external))).weights
    assert len(weights) == 3
    for weight in weights:
        array = weight.payload.numpy()
        assert np.shares_memory(array, weight.payload.numpy())
        assert array.flags.c_contiguous
        assert not array.flags.writeable
        assert array.ctypes.data % 64 == 0
    np.testing.assert_array_equal(weights[0].stored, normal(32, 32))


@pytest.mark.parametrize("external", [False, True])
def test_loading_holds_the_weights_once_or_maps_them(tmp_path, external):
    path = saved(stack(), tmp_path, external=external)
    onward.load(path)  # imports what loading needs
    with traced_memory() as memory:
        model = onward.load(path).add_lora(2)
    assert memory.peak < TOTAL * (0.5 if external else 1.5)
    assert memory.held < TOTAL * (0.1 if external else 1.1)
    close(model(X), run(stack(), X)[0], 1e-4)


def test_a_traced_model_is_exported_without_a_copy_of_its_weights(tmp_path):
    model = onward.nn.Sequential(*(onward.nn.Linear(WIDTH * 2, WIDTH * 2) for _ in range(LAYERS // 2)))
    x = normal(2, WIDTH * 2)
    expected = model(x)
    with traced_memory() as memory:
        onward.export(model, tmp_path / "traced.onnx")
    assert memory.peak < TOTAL / 2
    close(run(onnx.load(tmp_path / "traced.onnx"), x)[0], expected)


@pytest.mark.parametrize("external", [False, True])
def test_export_merges_one_weight_at_a_time(tmp_path, external):
    model = onward.load(saved(stack(), tmp_path, external=external)).add_lora(2)
    for name, parameter in model.named_parameters():
        if name.endswith("lora_B"):
            parameter.assign(normal(*parameter.shape) / 10)
    with traced_memory() as memory:
        onward.export(model, tmp_path / "tuned.onnx")
    assert memory.peak < TOTAL / 3
    assert (tmp_path / "tuned.onnx.data").exists() == external
    tuned = onnx.load(tmp_path / "tuned.onnx")
    assert list(initializers(tuned)) == list(initializers(stack()))
    close(run(tuned, X)[0], model(X), 1e-4)
    assert not np.allclose(run(stack(), X)[0], model(X), atol=1e-2)


def test_a_single_file_is_what_protobuf_would_write(tmp_path):
    """Large tensors lie in the graph, a Constant node, a branch and a function, between small ones."""
    branch = "b () => (float[300] z) { z = Add(x, inner) }"
    model = model_from(
        f"""g (float[300] x, bool c) => (float[300] y) {{
            location = Constant<value = float[1] {{2}}>()
            big = Constant<value = float[1] {{0}}>()
            chosen = If(c) <then_branch = {branch}, else_branch = e () => (float[300] z) {{ z = Neg(x) }}>
            called = my.F(chosen)
            y = Sum(called, location, big, first, small, last)
        }}
        <domain: "my", opset_import: ["" : 18]>
        F (x) => (y) {{ k = Constant<value = float[1] {{0}}>() y = Add(x, k) }}""",
        {"first": normal(300), "small": normal(1), "last": normal(300, seed=1)},
        domains='"my" : 1',
    )
    for seed, node in enumerate([model.graph.node[1], model.functions[0].node[0]]):
        node.attribute[0].t.CopyFrom(numpy_helper.from_array(normal(300, seed=seed + 2), "k"))
    model.graph.node[2].attribute[0].g.initializer.append(numpy_helper.from_array(normal(300), "inner"))
    model.graph.initializer.extend(
        [
            numpy_helper.from_array(np.arange(4099).astype(ml_dtypes.int4), "packed"),
            numpy_helper.from_array(normal(600).astype(ml_dtypes.bfloat16), "brain"),
            helper.make_tensor("listed", TensorProto.INT64, [2], [3, 4]),
            helper.make_tensor("text", TensorProto.STRING, [1], [b"a"]),
        ]
    )
    write_model(read_model(model), tmp_path / "copy.onnx")
    copy = onnx.load(tmp_path / "copy.onnx")
    assert (tmp_path / "copy.onnx").read_bytes() == copy.SerializeToString()
    assert copy.graph.initializer == model.graph.initializer
    assert copy.graph.node[1].attribute == model.graph.node[1].attribute
    for condition in (True, False):
        inputs = normal(300), np.array(condition)
        np.testing.assert_array_equal(run(copy, *inputs)[0], run(model, *inputs)[0])


def test_a_large_tensor_that_is_a_list_of_numbers_is_read(tmp_path):
    model = model_from("g (float[N, 32] x) => (float[N, 32] y) { y = MatMul(x, w) }")
    model.graph.initializer.append(helper.make_tensor("w", TensorProto.FLOAT, [32, 32], normal(32, 32)))
    np.testing.assert_array_equal(initializers(exported(onward.load(model), tmp_path))["w"], normal(32, 32))


def test_external_data_that_was_rewritten_in_place_is_refused(tmp_path):
    model = onward.load(saved(stack(), tmp_path, external=True))
    with (tmp_path / "model.onnx.data").open("r+b") as file:
        file.write(bytes(64))
    os.utime(tmp_path / "model.onnx.data", (1, 1))  # a write may fall within the same tick of the clock
    for use in (
        lambda: model(X),
        lambda: train(model, X, np.array([0, 1])),
        model.state_dict,
        lambda: onward.save_weights(model, tmp_path / "tuned.safetensors"),
        lambda: onward.export(model, tmp_path / "tuned.onnx"),
    ):
        with pytest.raises(ModelError, match=r"model\.onnx\.data has changed"):
            use()
    assert {file.name for file in tmp_path.iterdir()} == {"model.onnx", "model.onnx.data"}


def test_external_data_may_be_replaced_or_deleted(tmp_path):
    model, data = onward.load(saved(stack(), tmp_path, external=True)), tmp_path / "model.onnx.data"
    (tmp_path / "other").write_bytes(b"other")
    for change in (lambda: (tmp_path / "other").replace(data), data.unlink):
        change()
        close(run(exported(model, tmp_path), X)[0], run(stack(), X)[0])


def test_weights_are_saved_and_loaded_one_at_a_time(tmp_path):
    tuned, model = onward.load(stack()).add_lora(2), onward.load(stack())
    dict(tuned.named_parameters())["w3.lora_B"].assign(normal(WIDTH, 2))
    with traced_memory() as saving:
        onward.save_weights(tuned, tmp_path / "w.safetensors")
    with traced_memory() as loading:
        onward.load_weights(model, tmp_path / "w.safetensors")
    assert max(saving.peak, loading.peak) < TOTAL / 3
    np.testing.assert_equal(safetensors.numpy.load_file(tmp_path / "w.safetensors"), tuned.state_dict())
    np.testing.assert_equal(model.state_dict(), tuned.state_dict())


def test_weights_of_every_type_and_shape_round_trip(tmp_path):
    dtypes = [bool, np.int8, np.float16, ml_dtypes.bfloat16, np.uint32, np.float32, np.int64]
    full, blank = onward.nn.Module(), onward.nn.Module()
    for module, fill in ((full, 1), (blank, 0)):
        shapes = [(3,), (), (0, 2)]
        module.buffers = [
            onward.nn.Buffer(np.full(shape, fill, dtype)) for dtype in dtypes for shape in shapes
        ]
    onward.save_weights(full, tmp_path / "ours.safetensors")
    safetensors.numpy.save_file(full.state_dict(), tmp_path / "theirs.safetensors")
    onward.load_weights(blank, tmp_path / "theirs.safetensors")
    for found in (safetensors.numpy.load_file(tmp_path / "ours.safetensors"), blank.state_dict()):
        for name, array in full.state_dict().items():
            np.testing.assert_array_equal(found[name], array, strict=True)


def test_a_state_dict_of_the_users_own_is_saved(tmp_path):
    class Renaming(onward.nn.Linear):
        def state_dict(self):
            return {"kernel": super().state_dict()["weight"].T}

    layer = Renaming(2, 3)
    onward.save_weights(layer, tmp_path / "w.safetensors")
    np.testing.assert_equal(safetensors.numpy.load_file(tmp_path / "w.safetensors"), layer.state_dict())
