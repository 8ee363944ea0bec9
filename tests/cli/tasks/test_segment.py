import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image

import onward as library
from onward.data.readers.masks import load_masks
from onward.data.request import Request
from onward.frontend.losses.dice import DiceCrossEntropyLoss
from tests.cli.results import metrics
from tests.cli.tasks.material import scene, write_backbone, write_scenes

PALETTE = np.array([[0, 0, 0], [128, 0, 0], [0, 128, 0]], np.uint8)


def with_palette(mask, path):
    (image := Image.fromarray(mask)).putpalette(PALETTE.tobytes())
    image.save(path)


def saving(convert):
    return lambda mask, path: Image.fromarray(convert(mask)).save(path)


def masks_of(root, **options):
    rows = load_masks(Path(root), Request(**options)).train
    return rows.take(range(len(rows)), seed=0)


def test_it_is_guessed_trained_scored_and_answers_with_masks(onward, refusal):
    write_scenes(save=with_palette)
    write_backbone()
    shown = onward(
        "train backbone.onnx scenes --optimizer finetune --epochs 25 --val-split 0.25 --out run"
    ).out
    assert "segment (guessed" in shown
    assert metrics("run")[-1]["val_miou"] > 0.8
    assert json.loads(onward("eval run scenes --json").out)["miou"] == pytest.approx(
        metrics("run")[-1]["val_miou"]
    )
    assert Path("run/report.html").read_text().count("<img ") == 12
    image, mask = (np.repeat(np.repeat(array, 2, 0), 3, 1) for array in scene(99))
    Image.fromarray(image).save("new.png")
    onward("predict run new.png")
    written = Image.open("new-masks/new.png")
    assert written.getpalette()[:9] == PALETTE.ravel().tolist()
    assert np.mean(np.asarray(written) == mask) > 0.93
    assert "exists already" in refusal("predict run scenes --out scenes/masks")
    onward("export run --standalone --out alone.onnx")
    (label,) = onnxruntime.InferenceSession("alone.onnx").run(["label"], {"image": image[None]})
    assert np.mean(label[0] == np.asarray(written)) > 0.999


@pytest.mark.parametrize(
    "save",
    [
        with_palette,
        saving(lambda mask: mask.astype(np.uint16)),
        saving(lambda mask: mask * 127),
        saving(lambda mask: np.stack([mask] * 3, -1)),
        saving(lambda mask: PALETTE[[0, 2, 1]][mask]),
        lambda mask, path: Image.fromarray(PALETTE[[0, 2, 1]][mask]).quantize().save(path),
        lambda mask, path: Image.fromarray(mask).save(path.replace(".png", "_mask.PNG")),
    ],
)
def test_masks_as_people_save_them_give_the_same_classes(save):
    write_scenes("plain")
    write_scenes(save=save)
    found, expected = masks_of("scenes").target, masks_of("plain").target
    assert len(set(zip(found.flat, expected.flat, strict=True))) == len(np.unique(found)) == 3


@pytest.mark.parametrize("convert", [lambda m: m > 0, lambda m: np.uint8(255) * (m > 0)])
def test_white_is_the_class_of_a_binary_mask_and_otherwise_does_not_count(convert):
    write_scenes("plain")
    write_scenes("binary", save=saving(convert))
    write_scenes("void", save=saving(lambda mask: np.where(mask == 2, 255, mask).astype(np.uint8)))
    expected = masks_of("plain").target
    np.testing.assert_equal(masks_of("binary").target, expected > 0)
    np.testing.assert_equal(masks_of("void").target, np.where(expected == 2, -100, expected))


def test_augmentation_moves_a_mask_with_its_image():
    write_scenes()
    plain, moved = masks_of("scenes"), masks_of("scenes", augment=True)
    assert np.mean(plain.target != moved.target) > 0.1
    red, green, blue = moved.inputs["x"].transpose(1, 0, 2, 3)
    is_right = np.stack([green, red, blue]).argmax(0) == moved.target
    is_inside = np.all(
        [np.roll(moved.target, n, axis) == moved.target for n in (-1, 1) for axis in (1, 2)], 0
    )
    assert is_right[is_inside].mean() > 0.999


@pytest.mark.parametrize("layout", ["{split}/{kind}", "{kind}/{split}", "archive/{split}/{kind}"])
def test_held_out_folders_are_found(layout):
    write_scenes()
    for split, kind in ((split, kind) for split in ("train", "val") for kind in ("images", "masks")):
        shutil.copytree(f"scenes/{kind}", Path("data", layout.format(split=split, kind=kind)))
    data = load_masks(Path("data"), Request())
    assert len(data.train) == len(data.val) == 24


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (
            lambda: Image.new("L", (9, 7)).save("scenes/masks/3.png"),
            "masks/3.png has 9x7 pixels, but its image",
        ),
        (Path("scenes/masks/3.png").unlink, "images/3.png has no mask"),
        (Path("scenes/images/3.png").unlink, "masks/3.png has no image"),
        (lambda: Path("scenes/masks/3.png").write_text("x"), "masks/3.png: This is not an image"),
        (lambda: Image.fromarray(scene(0)[0]).save("scenes/masks/3.png"), "over 256 colours"),
    ],
)
def test_bad_data_gets_one_message_with_the_place(refusal, damage, said):
    write_scenes()
    write_backbone()
    damage()
    (message,) = refusal("train backbone.onnx scenes").splitlines()
    assert said in message


def test_masks_of_one_colour_are_refused(refusal):
    write_scenes(save=saving(np.zeros_like))
    write_backbone()
    assert "All masks are of one colour" in refusal("train backbone.onnx scenes")


def test_the_loss_is_cross_entropy_plus_dice_in_any_batches():
    logits = torch.randn(4, 3, 5, 6, generator=torch.Generator().manual_seed(0))
    target = torch.stack([torch.arange(30).reshape(5, 6) % classes for classes in (1, 2, 3, 3)])
    hot = torch.nn.functional.one_hot(target).movedim(-1, 1)
    dice = 2 * (logits.softmax(1) * hot).sum((2, 3)) / (logits.softmax(1) + hot).sum((2, 3))
    expected = (
        torch.nn.functional.cross_entropy(logits, target) + 1 - (dice.sum(1) / hot.amax((2, 3)).sum(1)).mean()
    )
    trainer = library.Trainer(library.nn.Identity(), DiceCrossEntropyLoss(), library.optim.SGD())
    assert trainer.evaluate((logits, target), 3).loss == pytest.approx(expected.item())
