import gzip
from pathlib import Path

import numpy as np
import pytest

from onward.data import DataInfo, Vocabulary, load_dataset
from onward.data.builtin import archives
from onward.errors import DataError
from tests.data.formats import IMAGES, LABELS, everything, idx, mnist_files, tar, write

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
PIXELS = np.random.default_rng(0).integers(0, 256, (3, 32, 32), np.uint8)
CIFAR100 = {
    "cifar-100-binary/train.bin": (bytes([7, 42]) + PIXELS.tobytes()) * 8,
    "cifar-100-binary/test.bin": bytes([1, 99]) + PIXELS.tobytes(),
}
IMDB = {
    "aclImdb/train/pos/0_9.txt": b"A good film",
    "aclImdb/train/neg/0_1.txt": b"A bad film",
    "aclImdb/train/neg/._0_1.txt": b"\0\5 left by macOS",
    "aclImdb/train/unsup/0_0.txt": b"unlabelled",
    "aclImdb/test/pos/0_9.txt": b"good good",
    "aclImdb/test/neg/0_1.txt": b"dreadful",
}


def test_digits_hold_out_a_stratified_fifth():
    data = load_dataset("Digits")
    assert (len(data.train), len(data.val), data.info.shape, data.info.classes) == (1437, 360, (1, 8, 8), 10)
    held_out = np.bincount(data.val.target)
    assert np.abs(held_out - (held_out + np.bincount(data.train.target)) / 5).max() < 1
    train, val = everything(data.train).inputs["x"], everything(data.val).inputs["x"]
    assert (train.dtype, train.min(), train.max()) == (np.float32, 0, 1)
    assert not {row.tobytes() for row in train} & {row.tobytes() for row in val}
    np.testing.assert_array_equal(data.train.take(np.arange(1437), seed=1).inputs["x"], train)


@pytest.mark.parametrize(
    "saved_as",
    [
        lambda name, content: (name, content),
        lambda name, content: (name, gzip.decompress(content)),
        lambda name, content: (name[:-3], gzip.decompress(content)),
        lambda name, content: (name[:-3].replace("-idx", ".idx"), gzip.decompress(content)),
        lambda name, content: (f"mnist/{name}", content),
        lambda name, content: (f"MNIST/raw/{name}", content),
    ],
)
def test_mnist_packed_or_unpacked_is_never_augmented(tmp_path, saved_as):
    write(tmp_path, dict(saved_as(*file) for file in mnist_files().items()))
    data = load_dataset("MNIST", data_dir=tmp_path)
    images = data.train.take(np.arange(4), seed=1).inputs["x"]
    np.testing.assert_array_equal(images, IMAGES[:4, None] / np.float32(255), strict=True)
    np.testing.assert_array_equal(data.val.target, LABELS[4:].astype(np.int64), strict=True)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not an IDX file"),
        (b"<html>Not found</html>", "not an IDX file"),
        (idx(LABELS[:4])[:-1], "header declares"),
        (gzip.compress(idx(LABELS[:4]), mtime=0)[:-6], "cut short"),
        (idx(LABELS[:3]), "3 labels"),
        (idx(LABELS[:4] + 20), "label 24"),
    ],
)
def test_damaged_mnist(tmp_path, content, message):
    write(tmp_path, mnist_files() | {"train-labels-idx1-ubyte.gz": content})
    with pytest.raises(DataError, match=f"train-labels.*{message}"):
        load_dataset("mnist", data_dir=tmp_path)


@pytest.mark.parametrize(
    ("saved", "data_dir"),
    [
        ({"cifar-100-binary.tar.gz": gzip.compress(tar(CIFAR100))}, ""),
        ({"cifar-100-binary.tar": tar({f"./{name}": content for name, content in CIFAR100.items()})}, ""),
        ({"mine.tar": tar(CIFAR100)}, "mine.tar"),
        (CIFAR100, ""),
        (CIFAR100, "cifar-100-binary"),
    ],
)
def test_cifar_packed_or_unpacked(tmp_path, saved, data_dir):
    before = set(write(tmp_path, saved).rglob("*"))
    data = load_dataset("CIFAR-100", data_dir=tmp_path / data_dir)
    assert (data.train.target.tolist(), data.val.target.tolist(), data.info.classes) == ([42] * 8, [99], 100)
    np.testing.assert_array_equal(everything(data.val).inputs["x"][0], PIXELS / np.float32(255), strict=True)
    assert set(tmp_path.rglob("*")) == before


@pytest.mark.parametrize("augment", [True, False])
def test_only_cifars_training_rows_are_augmented(tmp_path, augment):
    data = load_dataset("cifar100", data_dir=write(tmp_path, CIFAR100), augment=augment)
    plain = PIXELS / np.float32(255)
    assert (data.train.take(np.arange(8), seed=0).inputs["x"] != plain).any() == augment
    assert (data.val.take([0], seed=0).inputs["x"] == plain).all()


@pytest.mark.parametrize(
    ("archive", "message"),
    [
        (gzip.compress(tar(CIFAR100))[:-4], "cut short"),
        (tar(CIFAR100)[:5000], "cut short"),
        (tar(CIFAR100)[: 512 + 25088], "cut short"),
        (tar(CIFAR100 | {"../outside": b""}), "leaves its folder"),
        (tar(CIFAR100 | {"/outside": b""}), "leaves its folder"),
        (tar(CIFAR100 | {"cifar-100-binary/test.bin": b"short"}), "whole 3074-byte"),
        (tar(CIFAR100 | {"cifar-100-binary/test.bin": b"\xff" * 3074}), "label 255"),
        (tar({"cifar-100-python/train": b""}), "lack train.bin"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_archives(tmp_path, archive, message):
    with pytest.raises(DataError, match=message):
        load_dataset("cifar100", data_dir=write(tmp_path, {"cifar-100-binary.tar.gz": archive}))


def test_the_unpacked_size_is_limited(tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "MAX_UNPACKED_BYTES", 1000)
    with pytest.raises(DataError, match="unpacks to over"):
        load_dataset("cifar100", data_dir=write(tmp_path, {"cifar-100-binary.tar": tar(CIFAR100)}))


@pytest.mark.parametrize("saved", [IMDB, {"aclImdb_v1.tar.gz": gzip.compress(tar(IMDB))}])
def test_imdbs_stored_vocabulary_encodes_raw_text_as_in_training(tmp_path, saved):
    data = load_dataset("imdb", data_dir=write(tmp_path, saved))
    vocabulary = DataInfo.from_json(data.info.to_json()).vocabulary
    assert vocabulary.words == ("a", "film", "bad", "good")
    ids = everything(data.val).inputs["x"][data.val.target.argsort()]
    np.testing.assert_array_equal(ids, vocabulary.encode(["Dreadful.", "Good, good"]), strict=True)


def test_imdb_takes_a_models_vocabulary(tmp_path):
    data = load_dataset("imdb", data_dir=write(tmp_path, IMDB), vocabulary=Vocabulary(("dreadful",), 2))
    assert sorted(everything(data.val).inputs["x"].tolist()) == [[1, 1], [2, 0]]
    assert data.info.shape == (2,)


@pytest.mark.parametrize("name", ["mnist", "fashion-mnist", "cifar10", "cifar100", "imdb"])
def test_a_data_dir_without_the_files_downloads_nothing(tmp_path, cache, name):
    with pytest.raises(DataError, match="omit --data-dir"):
        load_dataset(name, data_dir=tmp_path)
    with pytest.raises(DataError, match="no folder"):
        load_dataset(name, data_dir=tmp_path / "typo")
    assert not cache.exists()


@pytest.mark.parametrize(
    ("source", "message"), [("minst", "Did you mean mnist"), ("absent.npz", "No such file")]
)
def test_unknown_sources(source, message):
    with pytest.raises(DataError, match=message):
        load_dataset(source)


@pytest.mark.parametrize(
    ("name", "rows", "shape", "first_class"),
    [
        ("mnist", (60_000, 10_000), (1, 28, 28), "0"),
        ("cifar10", (10_000, 2_000), (3, 32, 32), "airplane"),
        ("cifar100", (2_500, 500), (3, 32, 32), "apple"),
        pytest.param("imdb", (25_000, 25_000), (200,), "negative", marks=pytest.mark.long),
    ],
)
def test_real_files(shared, name, rows, shape, first_class):
    data = load_dataset(name, data_dir=shared(f"data/{name}"))
    assert (len(data.train), len(data.val)) == rows
    assert (data.info.shape, data.info.class_names[0]) == (shape, first_class)
    assert len(np.unique(data.train.head(2000).target)) == data.info.classes


@pytest.mark.skipif(not FASHION_MNIST.exists(), reason="needs Debian's dataset-fashion-mnist")
def test_real_fashion_mnist():
    data = load_dataset("fashion_mnist", data_dir=FASHION_MNIST)
    assert np.bincount(data.train.target).tolist() == [6000] * 10
    assert data.info.class_names[data.train.target[0]] == "Ankle boot"
