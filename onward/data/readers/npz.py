"""Data sets in NumPy's .npz and .npy files."""

import math
import re
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from onward.data.dataset import DataInfo, Dataset, describe_images
from onward.data.labels import Classes, as_target, spelled
from onward.data.readers.arrays import InputLayout, is_multi_hot, is_one_hot, loses_precision, read_targets
from onward.data.readers.files import HELD_OUT, errors_about, listed
from onward.data.readers.npy import read_arrays
from onward.data.request import Request
from onward.data.samples import UNNAMED_INPUT, Samples, check_lengths, checked_rows
from onward.errors import DataError, warn
from onward.ir import Array

_TARGET = "y"
_SPLIT_NAME = re.compile(r"(.+)_(train|val|valid|validation|test)", re.IGNORECASE)
_LAYOUTS = "Save x and y; or x_train, y_train, x_test and y_test; or the model's inputs by name, and y."
# x_train.npy finds its labels in the file whose name has one of `_LABEL_WORDS` in place of this word.
_INPUT_WORD = re.compile(r"(?<![a-z])(x|images|inputs|features|data)(?![a-z])")
_LABEL_WORDS = ("y", "labels", "targets")


@dataclass
class _Split:
    """The names that one split's arrays have in the file."""

    inputs: dict[str, str] = field(default_factory=dict)
    target: str | None = None


def load_arrays(path: Path, request: Request) -> Dataset:
    stored, origin = read_arrays(path), str(path)
    if request.labelled and path.suffix.lower() == ".npy":
        labels = _labels_file(path, request)
        stored[_TARGET] = next(iter(read_arrays(labels).values()), np.empty(0))
        origin = f"{path} (x) and {labels} (y)"
    elif request.label:
        # Only the first label is learnt, and none when predicting. The rest must not become inputs.
        unread = [_label_pattern(label) for label in {*request.label} - {*request.label[: request.labelled]}]
        stored = {name: array for name, array in stored.items() if not any(p.match(name) for p in unread)}
        stored = _with_target_named(stored, request.label[0], path) if request.labelled else stored
    if request.labelled and request.label[1:]:
        warn(f"{path}: Only the first --label is learnt, and not {listed(request.label[1:])}.")
    with errors_about(origin):
        return _dataset(path.stem, stored, request)


def _labels_file(path: Path, request: Request) -> Path:
    if request.label:
        return Path(request.label[0]).expanduser()
    wanted = {_INPUT_WORD.sub(word, path.name.lower(), 1) for word in _LABEL_WORDS} - {path.name.lower()}
    found = [other for other in path.parent.glob("*.[nN][pP][yY]") if other.name.lower() in wanted]
    if len(found) != 1:
        raise DataError(
            f"{path} holds one array, and so no labels. Give their file with --label LABELS.npy, "
            "or save x and y in one .npz file."
        )
    return found[0]


def _label_pattern(label: str) -> re.Pattern[str]:
    """Matches the array that --label names, with or without a suffix such as _train."""
    return re.compile(f"{re.escape(label.strip())}(?=(_(train|{'|'.join(HELD_OUT)}))?$)", re.IGNORECASE)


def _with_target_named(stored: dict[str, Array], label: str, path: Path) -> dict[str, Array]:
    pattern = _label_pattern(label)
    renamed = {
        pattern.sub(_TARGET, name, 1) if pattern.match(name) else name: a for name, a in stored.items()
    }
    if len(renamed) < len(stored) or not any(map(pattern.match, stored)):
        held = ", ".join(map(repr, stored))
        raise DataError(f"{path}: It holds {held}, so --label {label} does not name its labels. {_LAYOUTS}")
    return renamed


def _splits(names: list[str], labelled: bool) -> list[_Split]:
    """The training split and, if there is one, the held-out split."""
    matches = {name: match for name in names if (match := _SPLIT_NAME.fullmatch(name.strip()))}
    # A model's input may be called, say, "is_valid"; a file with splits has no plain x or y.
    plain = any(name.strip().lower() in (UNNAMED_INPUT, _TARGET) for name in names)
    if plain and not any(match[1].lower() == _TARGET for match in matches.values()):
        matches = {}
    found: dict[str, _Split] = {}
    for name in names:
        if matches and name not in matches and not plain:
            continue
        stem, part = (matches[name][1], matches[name][2].lower()) if name in matches else (name, "train")
        split = found.setdefault(part, _Split())
        role = stem.strip().lower()
        key = UNNAMED_INPUT if role == UNNAMED_INPUT or names == ["arr_0"] else stem
        if rival := split.target if role == _TARGET else split.inputs.get(key):
            raise DataError(f"Arrays {rival!r} and {name!r} mean the same thing. Keep one of them.")
        if role == _TARGET:
            split.target = name
        else:
            split.inputs[key] = name

    splits = [found[part] for part in ("train", *HELD_OUT) if part in found][:2]
    complete = all(split.inputs and (split.target or not labelled) for split in splits)
    if not splits or not complete or splits[0].inputs.keys() != splits[-1].inputs.keys():
        held = ", ".join(map(repr, names)) or "no arrays"
        raise DataError(f"It holds {held}, not matching inputs and labels. In a .npz file: {_LAYOUTS}")
    return splits


def _dataset(name: str, stored: dict[str, Array], request: Request) -> Dataset:
    splits, like = _splits(list(stored), request.labelled), request.like
    target_names = [split.target for split in splits if split.target and request.labelled]
    used = [*(array for split in splits for array in split.inputs.values()), *target_names]
    arrays = {key: checked_rows(stored[key], f"Array {key!r}", text=key in target_names) for key in used}

    layouts = {key: InputLayout.of(arrays[array]) for key, array in splits[0].inputs.items()}
    first, labels = next(iter(layouts)), {key: arrays[key] for key in target_names}
    multi_label = _is_multi_label(list(labels.values()), arrays[splits[0].inputs[first]], request)
    targets, classes, names = _targets(labels, replace(request, targets="values") if multi_label else request)
    if like is not None:
        arrays |= {s.inputs[first]: _unflattened(arrays[s.inputs[first]], like) for s in splits}
        layouts[first] = InputLayout.like(arrays[splits[0].inputs[first]], like)
    for key in layouts:
        _check_splits_match({split.inputs[key]: arrays[split.inputs[key]] for split in splits})
    _check_splits_match(targets)
    images = {s.inputs[key] for s in splits for key, layout in layouts.items() if layout.image}
    imprecise = {key for key in used if key not in images and loses_precision(arrays[key])}
    # An input stays float64 if --mean is subtracted from it later.
    exact = imprecise & {split.inputs[first] for split in splits if request.shifted}
    for key in sorted(imprecise - exact):
        warn(f"The values of array {key!r} are too close together for float32. Subtract their mean first.")

    def samples(split: _Split) -> Samples:
        own = (*split.inputs.values(), split.target)
        check_lengths({repr(array): len(arrays[array]) for array in used if array in own})
        inputs = {
            key: arrays[array] if (array := split.inputs[key]) in exact else layout.rows(arrays[array], array)
            for key, layout in layouts.items()
        }
        pixels = [key for key, layout in layouts.items() if layout.pixels]
        return Samples(inputs, targets.get(split.target or ""), pixels=pixels)

    train, val = samples(splits[0]), samples(splits[1]) if len(splits) > 1 else None
    if layouts[first].image:
        info = describe_images(train, classes, names)
    else:
        info = DataInfo("array", arrays[splits[0].inputs[first]].shape[1:], classes, names)
    if targets and classes is None:
        info = replace(info, target_size=next(iter(targets.values()))[0].size, multi_label=multi_label)
    return Dataset(name, train, val, info)


def _is_multi_label(labels: list[Array], inputs: Array, request: Request) -> bool:
    """Rows of 0 and 1 may also be one-hot, or hold one of two classes for each token of the input."""
    if not labels or not request.may_be_multi_label or not all(map(is_multi_hot, labels)):
        return False
    if request.takes_values:
        return True
    if all(map(is_one_hot, labels)) or (request.like and request.like.classes):
        return False
    width = labels[0].shape[1]
    if labels[0].dtype.kind == "f" or request.model.any_order or request.model.outputs == width:
        return True
    is_sequence = inputs.ndim == 3 or (inputs.ndim == 2 and inputs.dtype.kind in "iu")
    return not (is_sequence and width in inputs.shape[1:])


def _targets(
    labels: dict[str, Array], request: Request
) -> tuple[dict[str, Array], int | None, tuple[str, ...] | None]:
    """Each split's target, the number of classes, and their names."""
    if not labels:
        return {}, None, None
    names = request.class_names
    own_numbers = names and names != tuple(map(str, range(len(names)))) and Classes.of({}, request).numeric
    if not any(rows.dtype.kind in "SU" or (own_numbers and not is_one_hot(rows)) for rows in labels.values()):
        targets, count = read_targets(labels, request.targets, request.ignored, request.classes)
        return targets, count and max(count, len(names or ())), names
    found = {
        key: np.unique(rows, return_index=True, return_inverse=True, return_counts=True)
        for key, rows in labels.items()
    }
    counts: Counter[str] = Counter()
    for values, _, _, repeats in found.values():
        counts.update(dict(zip(spelled(values), repeats.tolist(), strict=True)))
    classes, targets, count = Classes.of(counts, request), {}, None
    for key, (values, firsts, codes, _) in found.items():
        rows = labels[key]
        places = (f"Row {first // rows[:1].size} of array {key!r}" for first in firsts)
        numbers = np.array(list(map(classes.number, spelled(values), places)), np.int64)[codes]
        targets[key], count = as_target(
            numbers[:, 0] if rows.shape[1:] == (1,) else numbers, classes, request
        )
    return targets, count, classes.names


def _unflattened(array: Array, like: DataInfo) -> Array:
    flat_grey = like.kind == "image" and like.shape[0] == 1 and array.shape[1:] == (math.prod(like.shape),)
    return array.reshape(-1, *like.shape) if flat_grey else array


def _check_splits_match(splits: dict[str, Array]) -> None:
    """Integers in one split and floats in the other usually mean that only one was scaled."""
    if len({(rows.shape[1:], rows.dtype.kind == "f") for rows in splits.values()}) > 1:
        held = " and ".join(f"{name!r} is {rows.dtype} {list(rows.shape)}" for name, rows in splits.items())
        raise DataError(f"The splits do not match: {held}. Give their rows the same shape and type.")
