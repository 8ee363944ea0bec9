import numpy as np
import pytest
from PIL import Image

from onward.data import DataInfo, load_dataset
from onward.data.readers import folders
from onward.errors import DataError, OnwardWarning
from tests.data.formats import everything, picture, write

RANDOM = np.random.default_rng(0)
# Pure colours, which a palette keeps exactly.
COLOUR = (RANDOM.integers(0, 2, (6, 10, 3)) * 255).astype(np.uint8)
GREY = RANDOM.integers(0, 256, (6, 10), np.uint8)
LIKE = DataInfo("image", (3, 6, 10))
TURNED = Image.Exif()
TURNED[0x0112] = 6


def pixels_of(samples):
    return (everything(samples).inputs["x"] * 255).round().transpose(0, 2, 3, 1)


def shade(value, size=(6, 10)):
    return picture(np.full(size, value, np.uint8))


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.PNG", picture(COLOUR), COLOUR),
        ("misnamed.jpg", picture(COLOUR, "BMP"), COLOUR),
        ("palette.gif", picture(COLOUR, "GIF", "P"), COLOUR),
        ("opaque.png", picture(COLOUR, mode="RGBA"), COLOUR),
        ("clear.png", picture(np.dstack([COLOUR, 0 * GREY])), 255 + 0 * COLOUR),
        ("cmyk.tif", picture(COLOUR, "TIFF", "CMYK"), COLOUR),
        ("lossless.webp", picture(COLOUR, "WEBP", lossless=True), COLOUR),
        ("turned.png", picture(np.rot90(COLOUR), exif=TURNED), COLOUR),
        ("turned.tiff", picture(np.rot90(COLOUR), "TIFF", exif=TURNED), COLOUR),
        ("grey.png", picture(GREY), GREY[..., None]),
        ("grey-palette.png", picture(GREY, mode="P"), GREY[..., None]),
        ("16-bit.png", picture(GREY.astype(np.uint16) * 257), GREY[..., None]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_image_as_people_save_it_gives_the_clean_pixels(tmp_path, name, content, expected):
    path = write(tmp_path, {name: content}) / name
    np.testing.assert_array_equal(pixels_of(load_dataset(path, labelled=False).train)[0], expected)
    as_trained = pixels_of(load_dataset(path, labelled=False, like=LIKE).train)[0]
    np.testing.assert_array_equal(as_trained, np.broadcast_to(expected, COLOUR.shape))


def test_a_turned_photo_is_read_upright(tmp_path):
    upright = np.repeat([0, 255], 16 * 48).reshape(32, 48).astype(np.uint8)
    write(tmp_path, {"photo.JPG": picture(np.rot90(upright), "JPEG", exif=TURNED, quality=100)})
    pixels = pixels_of(load_dataset(tmp_path, labelled=False).train)
    np.testing.assert_allclose(pixels[0, ..., 0], upright, atol=2)


@pytest.mark.parametrize("decoded_bytes", [0, 1 << 20])
def test_folders_name_the_classes_and_the_splits(tmp_path, monkeypatch, decoded_bytes):
    monkeypatch.setattr(folders, "DECODED_BYTES", decoded_bytes)
    files = {
        "Train/dog/a.png": shade(1),
        "Train/dog/more/b.png": shade(1, (30, 20)),
        "Train/cat/a.png": shade(0),
        "Train/cat/.DS_Store": "x",
        "Train/cat/Thumbs.db": "x",
        "Train/cat/notes.txt": "x",
        "test/Dog/a.png": shade(1, (3, 3)),
    }
    with pytest.warns(OnwardWarning, match=r"left out: 'cat.*notes\.txt'\.$"):
        data = load_dataset(write(tmp_path / "pets", files))
    assert (data.name, data.info.class_names, data.info.shape) == ("pets", ("cat", "dog"), (1, 6, 10))
    assert (sorted(data.train.target), data.val.target.tolist()) == ([0, 1, 1], [1])
    for rows in (data.train, data.val):
        np.testing.assert_array_equal(pixels_of(rows).mean(axis=(1, 2, 3)), rows.target)


def test_a_class_may_be_called_train_and_a_link_may_lead_back(tmp_path):
    root = write(tmp_path / "set", {"train/a.png": shade(0), "bus/a.png": shade(0)})
    (root / "bus" / "again").symlink_to(root)
    data = load_dataset(root)
    assert (data.info.class_names, len(data.train)) == (("bus", "train"), 2)


def test_large_photos_are_scaled_down_unless_a_size_is_given(tmp_path):
    root = write(tmp_path / "set", {f"{number}/a.png": shade(0, (300, 600)) for number in (10, 9)})
    assert (load_dataset(root).info.shape, load_dataset(root).info.class_names) == (
        (1, 112, 224),
        ("9", "10"),
    )
    assert load_dataset(root, image_size=32).info.shape == (1, 32, 32)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.png": shade(0)}, "no folders of classes"),
        ({"train/a.png": shade(0), "test/a.png": shade(0)}, "a folder for each class"),
        ({"cat/a.heic": "x"}, "holds no images, only 'cat"),
        ({"cat/a.png": shade(0), "dog/b.png": picture(GREY)[:-30]}, r"b\.png: It is damaged"),
        ({"cat/a.png": shade(0), "dog/b.png": "words"}, r"b\.png: This is not an image"),
        ({"train/cat/a.png": shade(0), "val/owl/a.png": shade(0)}, "has the label 'owl'"),
    ],
)
def test_faults_name_the_file(tmp_path, files, message):
    with pytest.raises(DataError, match=message):
        load_dataset(write(tmp_path / "set", files))
