import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from PIL import Image

from onward.training.preparation.image_config import Convention, read_config
from tests import launching, pretrained
from tests.cli.results import changed, metrics, weights

RELEASE = Path(__file__).parents[1] / "release/c6ece6c"
QUICK = "--classes 5 --epochs 1 --out run"
IMAGENET = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    root = tmp_path_factory.mktemp("photos")
    for split in ("train", "val"):
        for number, (image, label) in enumerate(zip(*pretrained.pairs(split, 320), strict=True)):
            (root / split / f"pair{label}").mkdir(parents=True, exist_ok=True)
            pixels = (image.transpose(1, 2, 0) * 255).round().astype(np.uint8)
            Image.fromarray(pixels).save(root / split / f"pair{label}/{number}.png")
    return root


def stored(folder="run"):
    entries = {entry.key: entry.value for entry in onnx.load(f"{folder}/model.onnx").metadata_props}
    return json.loads(entries["onward.training"])


@pytest.mark.parametrize(
    ("low", "high", "said"),
    [(0, 1, "pixels in 0..1:"), (-1, 1, "pixels in -1..1:"), (0, 255, "pixels in 0..255:")],
)
def test_no_flag_but_classes_gives_a_good_file_and_says_what_to_feed_it(onward, photos, low, high, said):
    result = onward("train", pretrained.write("net.onnx", low, high), photos, "--classes 5 --out run")
    assert said in result.out
    assert "recipe   for pretrained weights" in result.out
    assert "failed" not in result.err
    accuracy = metrics("run")[-1]["val_accuracy"]
    assert accuracy > 0.9
    assert json.loads(onward("eval run", photos, "--json").out)["accuracy"] == accuracy
    x, y = pretrained.pairs("val", 320)
    session = onnxruntime.InferenceSession("run/model.onnx", providers=["CPUExecutionProvider"])
    (logits,) = session.run(None, {"x": low + (high - low) * x})
    assert (logits.argmax(1) == y).mean() == pytest.approx(accuracy, abs=0.01)


@pytest.mark.parametrize(
    "flags", ["--optimizer sgd", "--lr 0.005", "--momentum 0.9", "--nesterov", "--group out:lr=0.005"]
)
def test_an_optimizer_a_rate_or_a_momentum_turns_all_of_it_off(onward, photos, flags):
    Path("config.json").write_text(json.dumps(dict(zip(("mean", "std"), IMAGENET, strict=True))))
    shown = onward("train", pretrained.write("net.onnx", 0, 255), photos, QUICK, flags).out
    assert "SGD at lr 0.005, batch 64" in shown
    assert "recipe" not in shown
    assert stored()["mean"] is stored()["std"] is None
    assert "norm.running_mean" in changed(weights("net.onnx"), weights("run"))


def test_other_flags_change_their_part_of_the_recipe(onward, photos):
    flags = "--std 2 --clip-norm 3 --warmup 2 --bs 40 --weight-decay 0.1"
    result = onward("train", pretrained.write("net.onnx", 0, 255), photos, QUICK, flags)
    for part in (
        "FineTune",
        "batch 40",
        "clipping at 3",
        "Warmup(updates=2, then=Cosine",
        "as the flags say",
    ):
        assert part in result.out
    assert "no effect" not in result.err
    assert (stored()["mean"], stored()["std"]) == (None, [2])


@pytest.mark.parametrize("flags", ["", "--lr 0.005"])
def test_the_weights_are_tested_for_randomness_once(onward, photos, monkeypatch, flags):
    calls = []
    for module in ("onward.cli.jobs.sources", "onward.training.fit"):
        monkeypatch.setattr(f"{module}.is_pretrained", lambda model: calls.append(model) or True)
    onward("train", pretrained.write("net.onnx"), photos, QUICK, "--limit 16 --std 1", flags)
    assert len(calls) == 1


def test_random_weights_train_from_scratch(onward, photos):
    shown = onward("train", pretrained.write("net.onnx", trained=False), photos, QUICK).out
    assert "SGD at lr 0.005, batch 64" in shown
    assert "recipe" not in shown


def test_a_resumed_run_keeps_its_recipe_and_its_convention(onward, photos):
    train = "train", pretrained.write("net.onnx", 0, 255), photos, "--classes 5 --resume"
    onward(*train, "--epochs 1")
    Path("config.json").write_text('{"mean": [0.5], "std": [0.5]}')
    result = onward(*train, "--epochs 2")
    assert "pixels in 0..255: as when the run began" in result.out
    assert "Resuming in epoch 2" in result.out
    assert "Fitted" not in result.out
    assert "other settings" not in result.err


def test_a_run_that_began_with_its_own_rate_does_not_get_the_recipe(onward, photos):
    train = "train", pretrained.write("net.onnx"), photos, "--classes 5 --resume"
    onward(*train, "--epochs 1 --lr 0.005")
    assert "SGD at lr 0.005" in onward(*train, "--epochs 2").out


def test_training_a_run_further_keeps_its_convention_and_its_head(onward, photos):
    onward("train", pretrained.write("net.onnx", -1, 1), photos, QUICK)
    shown = onward("train run", photos, "--epochs 1 --out further").out
    assert "pixels in -1..1: as it was trained" in shown
    assert "Fitted" not in shown


def test_two_ranks_give_the_weights_of_one(onward, photos, tmp_path):
    train = (
        "train",
        pretrained.write(tmp_path / "net.onnx", 0, 255),
        photos,
        "--classes",
        "5",
        "--epochs",
        "1",
    )
    onward(*train, "--out one")
    code, shown = launching.launch(2, "-m", "onward", *train, "--bs", "16", "--out", tmp_path / "two")
    assert code == 0, shown
    for name, array in weights("one").items():
        np.testing.assert_allclose(weights("two")[name], array, rtol=1e-3, atol=1e-4)


def test_a_configuration_gives_the_convention_and_an_open_size(onward, photos):
    Path("onnx").mkdir()
    model = onnx.load(pretrained.write("onnx/model.onnx"))
    for axis in (2, 3):
        model.graph.input[0].type.tensor_type.shape.dim[axis].dim_param = f"side{axis}"
    del model.graph.value_info[:]
    onnx.save(model, "onnx/model.onnx")
    config = {"image_mean": 0.5, "image_std": 0.25, "size": {"shortest_edge": 12}}
    Path("preprocessor_config.json").write_text(json.dumps(config), "utf-8-sig")
    assert "from preprocessor_config.json" in onward("train onnx/model.onnx", photos, QUICK).out
    assert [stored()[key] for key in ("mean", "std", "image_size")] == [[0.5], [0.25], 12]


NORMALISED = dict(zip(("image_mean", "image_std"), IMAGENET, strict=True))


@pytest.mark.parametrize(
    ("name", "config", "expected", "size"),
    [
        ("preprocessor_config", NORMALISED | {"size": 224}, IMAGENET, 224),
        ("preprocessor_config", NORMALISED | {"size": 224.0}, IMAGENET, 224),
        (
            "preprocessor_config",
            NORMALISED | {"size": 256, "crop_size": {"height": 9, "width": 9}},
            IMAGENET,
            9,
        ),
        ("preprocessor_config", NORMALISED | {"do_normalize": False}, ([0], [1]), None),
        ("preprocessor_config", {"do_rescale": False, "do_normalize": False}, ([0], [1 / 255]), None),
        (
            "preprocessor_config",
            {"rescale_factor": 1 / 127.5, "image_mean": 1, "image_std": 1},
            ([0.5], [0.5]),
            None,
        ),
        (
            "config",
            {"pretrained_cfg": {"mean": [0.5], "std": [0.2], "input_size": [3, 96, 96]}},
            ([0.5], [0.2]),
            96,
        ),
        ("config", {"mean": [0.5], "std": [0.2], "input_size": [3, 96, 64]}, ([0.5], [0.2]), None),
    ],
)
def test_the_forms_of_a_configuration(name, config, expected, size):
    Path(f"{name}.json").write_text(json.dumps(config))
    found = read_config(Path("model.onnx"))
    np.testing.assert_allclose([found.convention.mean, found.convention.std], expected, atol=1e-8)
    assert found.size == size


def test_a_configuration_about_something_else_is_passed_over_and_a_broken_one_named(refusal, photos):
    Path("config.json").write_text('{"hidden_size": 384}')
    assert read_config(Path("net.onnx")) is None
    for broken in ('{"image_mean": [0.5', '{"image_mean": 1, "image_std": 0}', '{"image_mean": "a"}', "[]"):
        Path("preprocessor_config.json").write_text(broken)
        assert "preprocessor_config.json" in refusal("train", pretrained.write("net.onnx"), photos, QUICK)


def test_a_convention_is_spelled_out():
    assert str(Convention((0.5, 0.25), (2.0,))).endswith("in 0..1, with mean 0.5,0.25 and std 2")


def test_the_tokenizer_beside_a_file_is_found(onward):
    for name in ("encoder.onnx", "tokenizer.json", "reviews.csv"):
        shutil.copy(RELEASE / name, name)
    shown = onward("train encoder.onnx reviews.csv --classes 2 --optimizer finetune --out run").out
    assert "tokenizer.json" in shown
    assert "good" in onward("predict run", ["a fine film with a great cast"]).out


@pytest.mark.long
def test_mnist8_learns_fashion_mnist(onward, shared):
    folder = Path("/usr/share/datasets/fashion-mnist")
    if not folder.exists():
        pytest.skip("needs Debian's dataset-fashion-mnist")
    onward("train", shared("onnx/mnist8.onnx"), "fashion-mnist --out run --data-dir", folder)
    assert metrics("run")[-1]["val_accuracy"] > 0.85


def test_a_built_in_model_gets_smaller_batches_on_few_rows_unless_it_has_a_rate(onward):
    np.savez("rows.npz", **dict(zip("xy", pretrained.digits(), strict=True)))
    for flags, size in (("", 64), ("--limit 300", 16), ("--limit 50", 8), ("--limit 50 --lr 0.1", 64)):
        assert f"batch {size} " in onward("train mlp rows.npz --epochs 1", flags).out
    assert "batch 64 " in onward("train mlp rows.npz --epochs 2 --limit 50 --resume").out


def test_floats_that_are_scaled_already_stay_as_they_are(onward):
    x, y = pretrained.pairs(rows=64)
    np.savez("rows.npz", x=x * 255, y=y)
    Path("config.json").write_text('{"mean": [0.5], "std": [0.5]}')
    assert (
        "scaled them already" in onward("train", pretrained.write("net.onnx", 0, 255), "rows.npz", QUICK).out
    )
    assert stored()["mean"] is stored()["std"] is None


def test_a_configuration_for_other_channels_is_named_and_passed_over(onward, digits_run):
    model = onnx.load(digits_run / "model.onnx")
    del model.metadata_props[:]
    onnx.save(model, "grey.onnx")
    Path("preprocessor_config.json").write_text(json.dumps(NORMALISED))
    result = onward("train grey.onnx digits --limit 64 --epochs 1 --optimizer finetune")
    assert "preprocessor_config.json is for 3 channels" in result.err
    assert "probe" in result.out


def test_the_recipe_can_be_named_for_any_model_and_resumed(onward):
    for epochs in (1, 2):
        shown = onward(f"train mlp digits --limit 64 --optimizer finetune --epochs {epochs} --resume").out
    assert "Resuming in epoch 2" in shown
