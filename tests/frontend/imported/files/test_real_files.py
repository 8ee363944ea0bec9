"""Files that other exporters wrote."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import onward
from onward.data import load_dataset
from onward.frontend.nn.module import input_names
from tests.frontend.imported.files_and_runs import exported, run

NAMES = [
    "burn_mnist",
    "keras_cnn_squats",
    "keras_lstm_squats",
    "mnist8",
    "paddle_cls",
    "skl_logreg_iris",
    "skl_titanic",
    "tract_bidi_lstm",
    "tract_keras_mlp",
    pytest.param("winml_candy", marks=pytest.mark.long),  # fixed at 720 by 720
    "winml_cifar_cnn",
    "winml_iris_mlp",
    "winml_squeezenet_fp16",
]


def inputs_for(ports, rows):
    random = np.random.default_rng(0)

    def draw(port):
        shape = (rows, *(dim if isinstance(dim, int) else 48 for dim in port.shape[1:]))
        if port.dtype == "string":
            return random.choice(["male", "female", "C", "S", "unseen"], shape).astype(object)
        brightest = 255 if port.name == "inputImage" else 3  # the style network subtracts a mean of 120
        return (brightest * random.random(shape)).astype(port.dtype)

    return tuple(map(draw, ports))


def as_array(result):
    return np.array([list(row.values()) for row in result]) if isinstance(result, list) else result


def outline(model):
    """All of a model but the elements of its weights."""
    graph = model.graph
    return (
        [(node.name, node.domain, node.op_type, list(node.input), list(node.output)) for node in graph.node],
        [(tensor.name, tensor.data_type, list(tensor.dims)) for tensor in graph.initializer],
        [(value.name, value.type) for value in (*graph.input, *graph.output)],
        {value.name: value.type for value in graph.value_info},
        [(entry.domain, entry.version) for entry in model.opset_import],
        {entry.key: entry.value for entry in model.metadata_props},
        (model.ir_version, model.producer_name, model.producer_version, model.doc_string, graph.name),
    )


def assert_runs_alike(model, proto, x):
    # ONNX Runtime rounds a float16 file's tensors; Onward computes in float32.
    tolerance = 2e-2 if x[0].dtype == np.float16 else 1e-4
    found = model(*x)
    for ours, theirs in zip(found if isinstance(found, tuple) else [found], run(proto, *x), strict=True):
        expected = as_array(theirs)
        np.testing.assert_allclose(ours, expected, rtol=0, atol=tolerance * np.abs(expected).max())


def test_every_file_is_covered(shared):
    names = {name if isinstance(name, str) else name.values[0] for name in NAMES}
    assert {path.stem for path in shared("onnx").glob("*.onnx")} <= names


@pytest.mark.parametrize("name", NAMES)
def test_round_trip_and_training(shared, tmp_path, name):
    check_round_trip_and_training(shared(f"onnx/{name}.onnx"), tmp_path)


def check_round_trip_and_training(path, tmp_path):
    rows, rate = {"winml_candy": (1, 1e-7), "winml_squeezenet_fp16": (2, 1e-3)}.get(path.stem, (6, 1e-3))
    original, model, report = onnx.load(path), onward.load(path), onward.inspect(path)
    assert report.obstacles == []
    one = inputs_for(report.inputs, 1)
    onward.export(model, tmp_path / "same.onnx")
    for ours, theirs in zip(run(onnx.load(tmp_path / "same.onnx"), *one), run(original, *one), strict=True):
        np.testing.assert_array_equal(as_array(ours), as_array(theirs))
    assert_runs_alike(model, original, one)

    x = inputs_for(report.inputs, rows)
    scores = model(*x)
    scores = scores[1] if isinstance(scores, tuple) else scores
    classifies = scores.size == len(scores) * scores.shape[1] and scores.shape[1] > 1
    target = scores.reshape(len(scores), -1).argmin(1) if classifies else 1 - scores
    trainer = onward.Trainer(model, "cross_entropy" if classifies else "mse", onward.optim.SGD(lr=rate))
    losses = [float(trainer.step(x, target)) for _ in range(3)]
    assert losses[-1] < losses[0]

    onward.export(model, tmp_path / "tuned.onnx")
    tuned = onnx.load(tmp_path / "tuned.onnx")
    assert outline(tuned) == outline(original)
    assert_runs_alike(model, tuned, one)
    assert not np.array_equal(as_array(run(tuned, *one)[-1]), as_array(run(original, *one)[-1]))


def test_fit_on_text_and_missing_values(shared):
    model = onward.load(shared("onnx/skl_titanic.onnx"))
    x = dict(zip(input_names(model), inputs_for(onward.inspect(model).inputs, 40), strict=True))
    x["age"][::3] = np.nan
    data = (x, (x["sex"][:, 0] == "male").astype(int))
    trainer = onward.Trainer(model, "cross_entropy", onward.optim.Adam(lr=0.1))
    trainer.fit(data, epochs=20, batch_size=8)
    assert trainer.evaluate(data).accuracy == 1


def test_the_style_network_at_a_smaller_size(shared, tmp_path):
    small = onnx.load(shared("onnx/winml_candy.onnx"))
    for value in (small.graph.input[0], small.graph.output[0]):
        for dim in value.type.tensor_type.shape.dim[2:]:
            dim.dim_value = 48
    for attribute in (a for node in small.graph.node for a in node.attribute if a.name == "output_shape"):
        attribute.ints[:] = [(size - 2) * 48 // 720 + 2 for size in attribute.ints]
    onnx.save(small, tmp_path / "winml_candy.onnx")
    check_round_trip_and_training(tmp_path / "winml_candy.onnx", tmp_path)


@pytest.mark.parametrize(
    "name", ["burn_mnist", "keras_lstm_squats", "mnist8", "paddle_cls", "skl_titanic", "tract_keras_mlp"]
)
def test_a_new_head(shared, tmp_path, name):
    model = onward.load(shared(f"onnx/{name}.onnx")).new_head(7)
    x = inputs_for(onward.inspect(model).inputs, 1)
    assert model(*x).shape == (1, 7)
    assert_runs_alike(model, exported(model, tmp_path), x)


def test_a_new_head_on_a_float16_file(shared, tmp_path):
    model = onward.load(shared("onnx/winml_squeezenet_fp16.onnx")).new_head(3)
    assert model.state_dict()["conv10_w_0"].shape == (3, 512, 1, 1)
    (scores,) = run(exported(model, tmp_path), *inputs_for(onward.inspect(model).inputs, 1))
    assert (scores.dtype, scores.shape) == (np.float16, (1, 3, 1, 1))


@pytest.mark.long
def test_mnist8_fine_tunes_at_batch_64(shared):
    folder = Path("/usr/share/datasets/fashion-mnist")
    if not folder.exists():
        pytest.skip("needs Debian's package dataset-fashion-mnist")
    data = load_dataset("fashion-mnist", data_dir=folder)
    model = onward.load(shared("onnx/mnist8.onnx"))
    trainer = onward.Trainer(model, "cross_entropy", onward.optim.SGD(lr=0.005, momentum=0.9))
    trainer.fit(data, epochs=3, batch_size=64)
    assert trainer.evaluate(data).accuracy > 0.85
