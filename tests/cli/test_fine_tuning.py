import json
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from safetensors.numpy import load_file

import onward as library
from onward.errors import DataError
from onward.training.preparation.conversion import Conversion, InputSpec
from tests.cli.results import changed, metrics, table, weights

QUICK = "digits --limit 64 --epochs 1 --lr 0.05 --out run"


@pytest.fixture
def file(digits_run):
    return digits_run / "model.onnx"


def test_mnist8_trains_on_resized_digits_and_keeps_its_interface(onward, shared):
    source = shared("onnx/mnist8.onnx")
    shown = onward("train", source, "digits --limit 256 --epochs 2 --std 1/2 --out run").out
    assert "converted to 1x28x28" in shown
    assert "Parameter5" in shown
    history = metrics("run")
    assert history[1]["train_loss"] < history[0]["train_loss"]
    before, after = onnx.load(source).graph, onnx.load("run/model.onnx").graph
    assert (after.input, after.output) == (before.input, before.output)
    # --std is stored with the model.
    score = json.loads(onward("eval run digits --limit 256 --json").out)
    assert score["loss"] == pytest.approx(history[1]["val_loss"])


def test_images_too_small_for_an_open_input_point_to_image_size(refusal, shared):
    assert "--image-size" in refusal("train", shared("onnx/paddle_cls.onnx"), "digits --classes 10")


@pytest.mark.parametrize(
    ("flags", "trained"),
    [
        ("--freeze hidden*", {"out.weight", "out.bias"}),
        ("--train-only hidden.bias --train-only out.bias", {"hidden.bias", "out.bias"}),
        ("--freeze * --unfreeze out.bias", {"out.bias"}),
        ("--lora 2", {"hidden.weight", "out.weight"}),
    ],
)
def test_only_the_chosen_weights_change(onward, file, flags, trained):
    onward("train", file, QUICK, flags)
    assert (
        changed(weights(file), weights("run")) & {*trained, "hidden.weight", "out.weight", "out.bias"}
        == trained
    )


def test_too_few_classes_point_to_a_new_head_which_trains_though_all_is_frozen(onward, refusal, file):
    np.savez("more.npz", x=np.random.default_rng(0).random((24, 8, 8)), y=np.arange(24) % 12)
    assert "--classes 12" in refusal("train", file, "more.npz")
    onward("train", file, "more.npz --classes 12 --freeze * --epochs 2 --out run")
    assert library.load("run/model.onnx")(np.zeros((1, 1, 8, 8))).shape == (1, 12)
    assert "hidden.weight" not in changed(weights(file), weights("run"))
    assert metrics("run")[1]["train_loss"] < metrics("run")[0]["train_loss"]


def test_cut_ends_the_model_at_a_tensor(onward, file):
    (relu,) = (node.output[0] for node in onnx.load(file).graph.node if node.op_type == "Relu")
    onward("export", file, "--out features.onnx --cut", [relu])
    assert library.load("features.onnx")(np.zeros((2, 1, 8, 8))).shape == (2, 100)
    assert "output_99" in table(onward("predict features.onnx digits --limit 1").out)[0]


def test_tie_makes_a_copy_follow(onward):
    text = """<ir_version: 9, opset_import: ["": 18]> net (float[N, 2] x) => (float[N, 2] y)
    <float[2, 2] a = {1, 2, 3, 4}, float[2, 2] b = {1, 2, 3, 4}> { h = MatMul(x, a) y = MatMul(h, b) }"""
    onnx.save(onnx.parser.parse_model(text), "net.onnx")
    np.savez("rows.npz", x=np.eye(2), y=[0, 1])
    assert "copy of 'a'" in onward("train net.onnx rows.npz --epochs 1 --out apart").err
    onward("train net.onnx rows.npz --epochs 1 --tie b=a --out tied")
    assert not np.array_equal(*weights("apart").values())
    assert np.array_equal(*weights("tied").values())


def test_weights_go_out_and_come_back(onward, refusal, digits_run):
    onward("export", digits_run, "--out w.safetensors")
    assert not changed(load_file("w.safetensors"), weights(digits_run))
    assert onward("eval mlp digits --weights w.safetensors").out == onward("eval", digits_run, "digits").out
    onward("export mlp --data digits --weights w.safetensors")
    assert not changed(weights("mlp.onnx"), weights(digits_run))
    assert "do not match" in refusal("eval cnn digits --weights w.safetensors")
    assert "never read" in refusal("eval mlp digits --weights mlp.onnx")
    assert "the model itself" in refusal("export mlp.onnx")


def test_inspect_lists_the_weights_and_every_obstacle(onward, file):
    shown = onward("inspect", file, "--freeze out.*").out
    assert "float32[batch, 1, 8, 8]" in shown
    assert "It can be trained: 6,500 parameters" in shown
    text = """<ir_version: 9, opset_import: ["": 18, "odd": 1]> net (float[2] x) => (float[2] y)
    { h = odd.First(x) y = odd.Second(h) }"""
    onnx.save(onnx.parser.parse_model(text), "odd.onnx")
    found = json.loads(onward("inspect odd.onnx --json").out)
    assert not found["trainable"]
    assert all(op in " ".join(found["obstacles"]) for op in ("First", "Second"))


def test_grad_writes_the_gradient(onward, refusal, file):
    assert "dynamic shape" in refusal("grad", file)
    onward("grad", file, "--wrt x --shape x=2,1,8,8 --out g.onnx")
    assert onnx.load("g.onnx") == library.grad(file, "x", shapes={"x": (2, 1, 8, 8)})
    assert "grad_out.bias" in onward("grad", file, "--shape x=2x1x8x8").out
    assert Path("model.grad.onnx").exists()


def test_a_scikit_learn_file_answers_with_its_own_classes(onward, shared):
    np.savez("iris.npz", x=[[4.6, 3.6], [7.7, 2.6]], y=[0, 2])
    onward("train", shared("onnx/skl_logreg_iris.onnx"), "iris.npz --epochs 1 --out run")
    classes = library.load("run/model.onnx").classes
    assert [row["label"] for row in table(onward("predict run iris.npz").out)] == [
        str(classes[i]) for i in (0, 2)
    ]


GREY, COLOUR = (np.random.default_rng(0).random((2, c, 6, 6), np.float32) for c in (1, 3))


def resized(images, size):
    return torch.nn.functional.interpolate(
        torch.tensor(images), size, mode="bilinear", antialias=True
    ).numpy()


@pytest.mark.parametrize(
    ("images", "declared", "options", "expected"),
    [
        (COLOUR, InputSpec("float32", (6, 6, 3)), {}, COLOUR.transpose(0, 2, 3, 1)),
        (GREY, InputSpec("float32", (36,)), {}, GREY.reshape(2, 36)),
        (GREY, InputSpec("float32", (6, 6)), {}, GREY[:, 0]),
        (GREY, InputSpec("float32", (None, None, 3)), {}, GREY.repeat(3, 1).transpose(0, 2, 3, 1)),
        (COLOUR, InputSpec("float32", (3, 9, 4)), {}, resized(COLOUR, (9, 4))),
        (GREY, InputSpec("float32", (3, None, None)), {"image_size": 8}, resized(GREY, 8).repeat(3, 1)),
        (GREY, InputSpec("uint8", (1, 6, 6)), {}, (GREY * 255).round()),
        (
            GREY,
            InputSpec("float32", (3, 6, 6)),
            {"mean": (0, 1, 2), "std": (2,)},
            (GREY - [[[0]], [[1]], [[2]]]) / 2,
        ),
    ],
)
def test_images_are_fitted_to_the_declared_input(images, declared, options, expected):
    converted = Conversion({"in": declared}, True, **options)({"x": images})
    np.testing.assert_allclose(converted["in"], expected, atol=1e-6)


@pytest.mark.parametrize(
    ("array", "images", "row"),
    [(GREY, True, (40,)), (COLOUR, True, (5, 6, 6)), (np.zeros((2, 3, 4)), False, (4, 3))],
)
def test_data_that_cannot_be_fitted_is_refused(array, images, row):
    with pytest.raises(DataError, match="a row of the data has the shape"):
        Conversion({"in": InputSpec("float32", row)}, images)({"x": array})
