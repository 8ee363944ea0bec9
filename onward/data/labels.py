"""Maps labels, however they are spelled, to class indices and names."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from onward.data.readers.arrays import MAX_CLASSES
from onward.data.readers.files import listed
from onward.data.readers.limits import MAX_NAMED_CLASSES
from onward.data.request import Request
from onward.errors import DataError, warn
from onward.ir import Array

_NUMBER = re.compile(r"[+-]?[0-9]{1,15}(\.[0-9]*|,00?)?([eE][+-]?[0-9]{1,2})?")
# A whole number as programs save a float: 1.0, 1,00 or 1.0e+01, but not a code such as 01 or 1E5.
_FLOAT = re.compile(r"-?(0|[1-9][0-9]*)(\.0*|,00?|[eE]0|(\.[0-9]*)?[eE][+-][0-9]+)")
_NO_LABEL = ("", "nan", "n/a", "#n/a")


def key_of(spelling: str) -> str:
    """Normalises a label, so that the ways in which people write one value are equal.

    "A" and "a" differ, as in a set of letters. So do "1.1" and "1.10", and "1" and "01", as codes.
    """
    plain = " ".join(unicodedata.normalize("NFKC", spelling).replace("\N{MINUS SIGN}", "-").split())
    if _FLOAT.fullmatch(plain) and (number := whole_number(plain)) is not None:
        return str(number)
    plain = plain.rstrip(".") or plain
    return plain.casefold() if len(plain) > 1 else plain


def value_key(key: str) -> str:
    """Normalises a key further, so that codes such as "01" and "1" are equal too."""
    return repr(float(key.replace(",", ".")) + 0).removesuffix(".0") if _NUMBER.fullmatch(key) else key


def whole_number(key: str) -> int | None:
    value = value_key(key)
    return int(value) if re.fullmatch(r"-?[0-9]{1,15}", value) else None


class Spellings:
    """Looks up a text among names. A spreadsheet saves "01" as "1", so a unique equal number matches too."""

    def __init__(self, names: Sequence[str]) -> None:
        places = list(enumerate(names))[::-1]
        self._exact = {name: place for place, name in places}
        self._keys = {key_of(name): place for place, name in places}
        self._values: dict[str, list[str]] = {}
        for name in names:
            self._values.setdefault(value_key(key_of(name)), []).append(name)
        self._warned = False

    def find(self, spelling: str) -> int | None:
        if spelling in self._exact:
            return self._exact[spelling]
        key = key_of(spelling)
        place = self._keys.get(key, self._keys.get(key.swapcase()))
        equal = self._values.get(value_key(key), [])
        if place is not None or len(equal) != 1:
            return place
        if not self._warned:
            warn(f"The model does not know {listed([spelling])}, and reads it as {listed(equal)}.")
            self._warned = True
        return self._exact[equal[0]]


def distinct_names(counts: Mapping[str, int], *, by_value: bool) -> dict[str, list[str]]:
    """Groups the spellings by their key, with the commonest first in each group."""
    tidy: Counter[str] = Counter()
    for spelling, count in counts.items():
        tidy[unicodedata.normalize("NFC", spelling).strip()] += count
    groups: dict[str, list[str]] = {}
    for spelling in sorted(tidy, key=lambda spelling: (-tidy[spelling], spelling)):
        key = key_of(spelling)
        groups.setdefault(value_key(key) if by_value else key, []).append(spelling)
    return groups


@dataclass(frozen=True)
class Classes:
    """The classes of a target. If `names` is None, the labels are class indices below `limit`."""

    names: tuple[str, ...] | None
    count: int
    limit: int
    ignored: int

    @classmethod
    def of(cls, counts: Mapping[str, int], request: Request) -> "Classes":
        """The model's classes if it has any, and otherwise those of the labels in `counts`."""
        fixed, ignored = request.classes, request.ignored
        if names := request.class_names:
            return cls(names, max(2, len(names)), len(names), ignored)
        groups = distinct_names(counts, by_value=request.old_guesses)
        groups = {key: group for key, group in groups.items() if key not in (*_NO_LABEL, str(ignored))}
        for usual, *others in groups.values():
            if others:
                warn(f"The label {listed(others)} is read as {listed([usual])}. If they differ, rename one.")
        if _are_class_numbers(groups, request):
            numbers = [whole_number(key) or 0 for key in groups]
            count = max((request.like and request.like.classes) or 0, max(numbers, default=0) + 1)
            limit = fixed or MAX_CLASSES
            return cls(None, max(2, min(count, limit)), limit, ignored)
        if len(groups) > MAX_NAMED_CLASSES:
            raise DataError(
                f"It has more classes than the limit of {MAX_NAMED_CLASSES:,}. Check which the labels are."
            )
        names = _ordered_names(groups)
        if fixed and len(names) > fixed:
            raise DataError(
                f"It has {len(names)} classes ({listed(names)}), but the model has {fixed}. "
                f"Give it a new head with --classes {len(names)}."
            )
        return cls(names, max(2, len(names)), len(names), ignored)

    def number(self, spelling: str, place: str) -> int:
        """Returns the class index of a label. `place` says where the label is, for errors."""
        found = self._spellings.find(spelling)
        if found is not None:
            return found
        key = key_of(spelling)
        number = whole_number(key)
        if number is not None and (number == self.ignored or (0 <= number < self.limit and not self.numeric)):
            return number
        if key in _NO_LABEL:
            raise DataError(f"{place} has no label. Fill it in, or remove the row.")
        known = listed(self.names) if self.names else f"0 to {self.limit - 1}"
        raise DataError(
            f"{place} has the label {listed([spelling])}, which is not among the model's classes ({known}). "
            "Correct it, or train a new head with --classes N."
        )

    @cached_property
    def numeric(self) -> bool:
        """Whether a number is a class's name, and not its index."""
        return bool(self.names) and any(whole_number(key_of(name)) is not None for name in self.names or ())

    @cached_property
    def _spellings(self) -> Spellings:
        return Spellings(self.names or ())


def _are_class_numbers(keys: Collection[str], request: Request) -> bool:
    """Whether the labels are the indices of the classes, and not their names."""
    if not request.classes:
        return set(keys) == set(map(str, range(len(keys))))
    numbers = set(map(whole_number, keys))
    trained_on_numbers = bool(request.like and request.like.classes)
    return None not in numbers and (trained_on_numbers or len(numbers) == len(keys))


def _ordered_names(groups: Mapping[str, Sequence[str]]) -> tuple[str, ...]:
    """Sorts numbers by value and words by code point, as scikit-learn and torchvision do."""
    if not all(_NUMBER.fullmatch(key) for key in groups):
        return tuple(sorted(group[0] for group in groups.values()))
    keys = sorted(groups, key=lambda key: (float(value_key(key)), key))
    whole = all(key.removeprefix("-").isdecimal() for key in keys)
    return tuple(key if whole and not groups[key][0].isdecimal() else groups[key][0] for key in keys)


def as_target(labels: Array, classes: Classes, request: Request) -> tuple[Array, int | None]:
    """Returns the target and the number of classes, which is None if the loss takes values."""
    if request.targets != "values":
        return labels, classes.count
    if classes.count > 2:
        raise DataError(
            f"The labels name {classes.count} classes, but the loss takes numbers or two classes. "
            "Write them as numbers, or give --task classify --loss cross_entropy."
        )
    return labels.astype(np.float32).reshape(len(labels), -1), None


def look_like_classes(numbers: Collection[float], rows: int) -> bool:
    """Whether these are whole numbers that repeat, and are either few or consecutive."""
    if not numbers or any(number != int(number) for number in numbers):
        return False
    counting = min(numbers) in (0, 1) and max(numbers) - min(numbers) + 1 == len(numbers)
    return len(numbers) <= 2 or (len(numbers) <= rows // 2 and (len(numbers) <= 20 or counting))


def spelled(values: Iterable[object]) -> list[str]:
    return [value.decode(errors="replace") if isinstance(value, bytes) else str(value) for value in values]
