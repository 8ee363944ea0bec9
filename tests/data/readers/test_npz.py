import pickle

import numpy as np
import pytest

from onward.data import load_dataset
from onward.errors import DataError
from tests.data.formats import everything

RANDOM = np.random.default_rng(0)
PIXELS = RANDOM.integers(0, 256, (6, 3, 8, 8), np.uint8)
SCALED = PIXELS / np.float32(255)
X = RANDOM.normal(size=(6, 4)).astype(np.float32)
Y = np.array([0, 1, 2, 0, 1, 2], np.int64)
WORDS = np.array(["cow", "ant", "bee"] * 2)


@pytest.fixture
def load(tmp_path):
    def save_and_load(labelled=True, **arrays):
        np.savez(tmp_path / "set.npz", **arrays)
        return load_dataset(tmp_path / "set.npz", labelled=labelled)

    return save_and_load


@pytest.mark.parametrize(
    ("saved", "expected"),
    [
        (PIXELS, SCALED),
        (PIXELS.astype(np.int64), SCALED),
        (PIXELS.transpose(0, 2, 3, 1), SCALED),
        (np.asfortranarray(PIXELS), SCALED),
        (SCALED.transpose(0, 2, 3, 1).astype(np.float64), SCALED),
        (PIXELS[:, 0], SCALED[:, :1]),
        (PIXELS[:, 0, :, :, None], SCALED[:, :1]),
        (SCALED[:, 0], SCALED[:, :1]),
        (SCALED - 3, SCALED - 3),
    ],
)
def test_images_become_float32_nchw(load, saved, expected):
    data = load(x=saved, y=Y)
    images = everything(data.train).inputs["x"]
    np.testing.assert_array_equal(images, expected, strict=True)
    assert images.flags.c_contiguous
    assert (data.info.kind, data.info.shape, data.val) == ("image", expected.shape[1:], None)
    assert data.info.mean == pytest.approx(expected.mean(axis=(0, 2, 3)), rel=1e-5)


@pytest.mark.parametrize(
    ("saved", "dtype"),
    [
        (RANDOM.random((6, 20, 3)), np.float32),
        (RANDOM.normal(size=(6, 16, 16)), np.float32),
        (RANDOM.random((6, 5, 6, 7)), np.float32),
        (X.astype(">f8"), np.float32),
        (RANDOM.integers(0, 99, (6, 9, 9), np.int32), np.int64),
        (PIXELS[:, 0, 0], np.int64),
        (X > 0, bool),
    ],
)
def test_other_arrays_keep_their_shape_and_values(load, saved, dtype):
    data = load(x=saved, y=Y)
    np.testing.assert_array_equal(everything(data.train).inputs["x"], saved.astype(dtype), strict=True)
    assert (data.info.kind, data.info.shape, data.info.mean) == ("array", saved.shape[1:], None)


@pytest.mark.parametrize("saved", [Y.astype(np.uint8), Y[:, None], Y * 1.0, Y[:, None] * 1.0, np.eye(3)[Y]])
def test_labels_in_any_usual_form(load, saved):
    data = load(x=X, y=saved)
    np.testing.assert_array_equal(data.train.target, Y, strict=True)
    assert data.info.classes == 3


@pytest.mark.parametrize("saved", [Y + 0.5, Y * 100.0, np.arange(6.0), X, X[:, :1]])
def test_other_floats_are_regression_targets(load, saved):
    data = load(x=X, y=saved)
    np.testing.assert_array_equal(data.train.target, np.float32(saved).reshape(6, -1), strict=True)
    assert data.info.classes is None


def test_ignored_labels_are_kept(load):
    data = load(x=X[:2], y=np.array([[4, -100], [0, 1]]))
    assert (data.train.target.tolist(), data.info.classes) == ([[4, -100], [0, 1]], 5)


def test_splits_in_any_letter_case_share_their_classes(load):
    data = load(X_train=X[:2], Y_train=Y[:2], X_test=X[2:], y_test=Y[2:], notes=np.array(["unused"]))
    assert (data.name, len(data.train), data.info.classes) == ("set", 2, 3)
    np.testing.assert_array_equal(everything(data.val).inputs["x"], X[2:])


def test_inputs_keep_the_models_names(load):
    assert list(everything(load(Ids=Y, is_valid=X, y=Y).train).inputs) == ["Ids", "is_valid"]


def test_unlabelled_files(load, tmp_path):
    np.save(tmp_path / "rows.npy", X)
    rows = load_dataset(tmp_path / "rows.npy", labelled=False)
    for data in (rows, load(False, x=X, y=Y), load(False, arr_0=X), load(False, x_test=X)):
        np.testing.assert_equal(vars(everything(data.train)), {"inputs": {"x": X}, "target": None})
    with pytest.raises(DataError, match="x and y"):
        load_dataset(tmp_path / "rows.npy")


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({}, "no arrays"),
        ({"images": X, "labels": Y}, "'images', 'labels'"),
        ({"x": X, "X": X, "y": Y}, "same thing"),
        ({"x_train": X, "y_train": Y, "x_test": X}, "y_test"),
        ({"x": X, "y": Y[:5]}, "'x' has 6 rows, 'y' has 5 rows"),
        ({"x": X, "y": Y - 1}, "label -1 in row 0"),
        ({"x": X, "y": Y * 10**9}, "label 1000000000 in row 1"),
        ({"x": X[:0], "y": Y[:0]}, "empty"),
        ({"x": X * np.nan, "y": Y}, "NaN"),
        ({"x": np.full((6, 2), 1e300), "y": Y}, "too large"),
        ({"x": X.astype(object), "y": Y}, "pickled"),
        ({"x": X.astype(str), "y": Y}, "text"),
        ({"x_train": X, "y_train": Y, "x_test": X[:, :2], "y_test": Y}, "do not match"),
        ({"x_train": SCALED, "y_train": Y, "x_test": PIXELS, "y_test": Y}, "do not match"),
    ],
)
def test_mistakes_name_the_file_and_the_cause(load, arrays, message):
    with pytest.raises(DataError, match=rf"set\.npz: .*{message}"):
        load(**arrays)


def test_a_pickle_is_not_opened(tmp_path):
    (tmp_path / "set.npz").write_bytes(pickle.dumps({"x": X, "y": Y}))
    with pytest.raises(DataError, match="not a NumPy file"):
        load_dataset(tmp_path / "set.npz")


@pytest.mark.parametrize("suffix", ["npz", "npy"])
def test_damage_gives_rows_or_a_data_error(tmp_path, suffix):
    path, random = tmp_path / f"set.{suffix}", np.random.default_rng(1)
    (np.savez_compressed if suffix == "npz" else np.save)(path, X)
    whole, refused = path.read_bytes(), 0
    for place in range(len(whole)):
        for damaged in (whole[:place], whole[:place] + random.bytes(1) + whole[place + 1 :]):
            path.write_bytes(damaged)
            try:
                assert len(load_dataset(path, labelled=False).train) > 0
            except DataError:
                refused += 1
    assert refused > len(whole)


@pytest.mark.parametrize("saved", [WORDS, WORDS[:, None], WORDS.astype(bytes)])
def test_text_labels_name_the_classes(load, saved):
    data = load(x_train=X, y_train=saved, x_test=X[:1], y_test=saved[1:2])
    assert data.info.class_names == ("ant", "bee", "cow")
    assert (data.train.target.tolist(), data.val.target.tolist()) == ([2, 0, 1] * 2, [0])


@pytest.mark.parametrize(
    ("inputs", "labels", "named"),
    [("X_train", "y_train", False), ("test_images", "test_labels", False), ("a", "b", True)],
)
def test_a_npy_file_gets_its_labels_from_another(tmp_path, inputs, labels, named):
    np.save(tmp_path / inputs, X)
    np.save(tmp_path / labels, Y)
    data = load_dataset(tmp_path / f"{inputs}.npy", label=tmp_path / f"{labels}.npy" if named else ())
    np.testing.assert_equal(vars(everything(data.train)), {"inputs": {"x": X}, "target": Y})


def test_the_labels_may_have_another_name(tmp_path):
    np.savez(tmp_path / "set.npz", images_train=X, Kind_train=Y, images_test=X[:1], kind_test=Y[1:2])
    data = load_dataset(tmp_path / "set.npz", label="kind")
    assert (data.train.target.tolist(), data.val.target.tolist()) == (Y.tolist(), [1])
