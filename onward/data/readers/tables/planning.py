"""Decides what each column of a table is for."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from onward.data.labels import Classes, distinct_names, look_like_classes, value_key, whole_number
from onward.data.readers.arrays import needs_float64
from onward.data.readers.files import listed
from onward.data.readers.limits import MAX_COLUMNS, MAX_NAMED_CLASSES
from onward.data.readers.tables.cells import decimal_marks
from onward.data.readers.tables.paths import is_image_path
from onward.data.readers.tables.survey import MOST_CATEGORIES, Facts, survey
from onward.data.readers.tables.table import Table, name_key
from onward.data.request import Request
from onward.data.schema import Column, ColumnKind, Schema
from onward.errors import DataError

USUAL_LABELS = ("label", "labels", "target", "y", "class")
_USUAL_TEXTS = ("text", "sentence", "review")
_ROW_NUMBER = re.compile(
    r"(?i:#|unnamed: \d+|index|row|no\.?|nr\.?|(.*[ _])?id|__index_level_\d+__)|.*[a-z]I[dD]"
)
_MEASURE = re.compile(r"[(+-]?[$€£¥]?\s?[+-]?\d[\d.,]*\s?([^\W\d]{1,5}(/\w+)?|[%$€£¥)-]|°\w?)?")
_PROSE_CHARACTERS = 40
_FEW_CATEGORIES = 20


class Planner:
    """Makes a `Schema` from the flags and the columns' statistics. `notes` holds warnings for the user."""

    def __init__(self, table: Table, request: Request) -> None:
        self._table, self._request = table, request
        self._stored = request.like.table if request.like else None
        self._categorical = {table.require(name, "--categorical names") for name in request.categorical}
        self._standardize = not request.model.trained if request.standardize is None else request.standardize
        self.notes: list[str] = []

    def plan(self) -> tuple[Schema, Classes | None]:
        request, stored = self._request, self._stored
        labels = self._label_names()
        learnt = labels if request.labelled else []
        if stored and (stored.labels or not learnt):
            schema, classes = self._as_stored(stored, learnt)
        else:
            dropped = {self._table.require(name, "--drop names") for name in request.drop}
            rest = [name for name in self._table.names if name not in dropped and name not in labels]
            counted = dict.fromkeys(self._categorical, 2 * MOST_CATEGORIES)
            facts = survey(self._table, [*rest, *learnt], counted | dict.fromkeys(learnt, MAX_NAMED_CLASSES))
            if request.old_guesses:
                facts = {name: replace(each, has_dates=False) for name, each in facts.items()}
            targets, classes = self._targets([facts[name] for name in learnt])
            schema = stored or Schema(self._inputs({name: facts[name] for name in rest}))
            schema = replace(schema, labels=targets)
        if request.model.fills_gaps or request.fill_missing:
            schema = replace(schema, gaps="keep" if request.model.fills_gaps else "fill")
        why = "with these columns and this model"
        if stored:
            why = "on a model that has stored how its columns are read"
        for flag in _unused_flags(self._table, schema, request):
            self.notes.append(f"{flag} has no effect {why}.")
        return schema, classes

    def _label_names(self) -> list[str]:
        table, request = self._table, self._request
        if request.label:
            if not request.labelled:
                return [found for name in request.label if (found := table.find(name))]
            return [table.require(name, "--label names") for name in request.label]
        if self._stored and self._stored.labels and request.labelled:
            return [table.require(label.name, "held the labels in training") for label in self._stored.labels]
        inputs = set(map(name_key, request.model.inputs))
        usual = [found for name in USUAL_LABELS if name not in inputs and (found := table.find(name))]
        if len(usual) != 1 and request.labelled:
            raise DataError(
                f"Say which column holds the labels, with --label COLUMN. It has {listed(table.names, 20)}."
            )
        return usual[:1]

    def _as_stored(self, stored: Schema, labels: Sequence[str]) -> tuple[Schema, Classes | None]:
        if not labels:
            return stored, None
        if len(labels) != len(stored.labels):
            names = listed([label.name for label in stored.labels])
            raise DataError(
                f"The model was trained on the labels {names}. Give --label for each, or for none."
            )
        renamed = tuple(replace(old, name=name) for old, name in zip(stored.labels, labels, strict=True))
        classes = Classes.of({}, self._request) if renamed[0].kind == "category" else None
        return replace(stored, labels=renamed), classes

    def _targets(self, labels: Sequence[Facts]) -> tuple[tuple[Column, ...], Classes | None]:
        if len(labels) == 1 and self._holds_classes(labels[0]):
            return (Column(labels[0].name, "category"),), Classes.of(labels[0].counts, self._request)
        # Values within -1..1 stay as they are: they may be probabilities or signs.
        scaled = self._standardize and any(max(-facts.smallest, facts.largest) > 1 for facts in labels)
        return tuple(self._numbers(facts, scaled=scaled) for facts in labels), None

    def _holds_classes(self, label: Facts) -> bool:
        request = self._request
        if label.is_dates and not (
            label.name in self._categorical or request.targets == "labels" or request.class_names
        ):
            problem = (
                f"{label.first_place} holds {listed([label.first_word])}, a date or a time. To learn it, "
                "write it as a number, such as days."
            )
            if len(label.counts) > min(_FEW_CATEGORIES, label.rows // 2):
                raise DataError(f"{problem} For classes, give --categorical with the column's name.")
            self.notes.append(f"{problem} As it is, each of the {len(label.counts)} values is a class.")
        if label.name in self._categorical or not label.is_numeric or request.class_names:
            return True
        if label.words:
            raise _mixed_column_error(label)
        if request.targets or request.classes:
            return request.targets != "values"
        if len(label.counts) > label.most:
            return False
        groups = distinct_names(label.counts, by_value=request.old_guesses)
        keys = [{"true": "1", "false": "0"}.get(key, key) for key in groups if key]
        if request.model.outputs == 1 and len(keys) > 2:
            return False
        numbers = [number for number in map(whole_number, keys) if number is not None]
        if len(numbers) == len(keys):
            return look_like_classes(numbers, label.rows)
        padded = any(re.fullmatch(r"0[0-9]+", key) for key in keys)  # Only codes have leading zeros.
        return padded and len(keys) <= min(_FEW_CATEGORIES, label.rows // 2)

    def _inputs(self, facts: Mapping[str, Facts]) -> tuple[Column, ...]:
        paths = [name for name, each in facts.items() if is_image_path(each.first_word)]
        like, filled = self._request.like, sum(not each.is_empty for each in facts.values())
        if paths and (self._request.model.images or (like and like.kind == "image") or filled == 1):
            return (Column(paths[0], "image"),)
        if like and like.kind == "image":
            raise DataError("The model was trained on image data, and no column names image files. Add one.")
        if named := self._named_inputs(facts):
            return named
        if texts := self._text_columns(facts):
            return tuple(Column(name, "text") for name in texts)
        columns = [column for each in facts.values() if (column := self._feature(each))]
        if not columns:
            raise DataError(
                " ".join([*self.notes, "No column of numbers or categories is left to learn from."])
                + " For text, use lstm or transformer, and --text COLUMN."
            )
        if sum(column.width for column in columns) > 2 * MAX_COLUMNS:
            raise DataError(
                f"Its categories make more inputs than the limit of {2 * MAX_COLUMNS:,}. Use --drop."
            )
        if self._request.model.any_order:
            columns.sort(key=lambda column: (name_key(column.name), column.name))
        return tuple(columns)

    def _named_inputs(self, facts: Mapping[str, Facts]) -> tuple[Column, ...]:
        """For a model that takes each column as an input of its own."""
        model, table = self._request.model, self._table
        if len(model.inputs) == 1:
            ((input_, dtype),) = model.inputs.items()
            if dtype == "string" and (self._request.text or not table.find(input_)):
                return (Column(self._texts_or_longest(facts)[0], "string", input=input_),)
            if not table.find(input_):
                return ()
        columns = []
        for input_, dtype in model.inputs.items():
            name = table.require(input_, "is an input of the model")
            if name not in facts:
                raise DataError(f"The model takes the column {name!r}. Leave it out of --label and --drop.")
            kind: ColumnKind = "string" if dtype == "string" else "number" if "float" in dtype else "integer"
            fill = round(facts[name].mean) if kind == "integer" else facts[name].mean
            spellings = model.spellings if kind == "string" else ()
            columns.append(Column(name, kind, fill=fill, categories=spellings, input=input_))
        return tuple(columns)

    def _text_columns(self, facts: Mapping[str, Facts]) -> list[str]:
        request = self._request
        wanted = request.model.text
        if request.text or request.tokenizer or (request.like and request.like.kind == "text"):
            wanted = True
        elif wanted is None:
            wanted = any(each.characters >= _PROSE_CHARACTERS * each.rows for each in _textual(facts))
        if not wanted:
            return []
        texts = self._texts_or_longest(facts)
        if all(name in facts and facts[name].is_empty for name in texts):
            raise DataError(f"Column {texts[0]!r} holds no text. Name another with --text COLUMN.")
        others = [name for name, each in facts.items() if name not in texts and not each.is_empty]
        if others and not request.text:
            self.notes.append(f"The text is read from {texts[0]!r}, not {listed(others)}. --text chooses.")
        return texts

    def _texts_or_longest(self, facts: Mapping[str, Facts]) -> list[str]:
        if len(self._request.text) > 2:
            raise DataError("--text takes one column, or two for a pair of texts.")
        if self._request.text:
            return [self._table.require(name, "--text names") for name in self._request.text]
        usual = [name for name in map(self._table.find, _USUAL_TEXTS) if name in facts]
        textual = _textual(facts)
        if len(usual) == 1 and usual[0]:
            return [usual[0]]
        if not textual:
            dates = [name for name, each in facts.items() if each.is_dates]
            but = f" (the cells of {listed(dates)} are dates)" if dates else ""
            raise DataError(
                f"The model takes text, but no column holds any{but}. Use mlp, or give --text COLUMN."
            )
        return [max(textual, key=lambda each: each.characters).name]

    def _feature(self, facts: Facts) -> Column | None:
        name, forced = facts.name, facts.name in self._categorical
        unnamed = name.startswith(("Unnamed: ", "__index_level_"))
        if facts.is_empty:
            return None if unnamed else self._leave_out(name, "has no values")
        if facts.is_numeric and not forced:
            if facts.words:
                raise _mixed_column_error(facts)
            if _ROW_NUMBER.fullmatch(name) and (unnamed or (facts.is_increasing and facts.rows > 1)):
                return None if unnamed else self._leave_out(name, "only numbers the rows")
            return self._numbers(facts, scaled=self._standardize)
        if facts.is_dates and not forced:
            advice = " To use them, add columns such as the weekday."
            return self._leave_out(name, "holds dates or times", advice)
        groups = distinct_names(facts.counts, by_value=self._request.old_guesses)
        if not forced and _are_measures(groups):
            raise DataError(
                f"{facts.first_place} holds {listed([facts.first_word])}, a number with a unit or a sign. "
                "Write plain numbers, or give --drop or --categorical with the column's name."
            )
        if len(groups) == 1 and not forced and not self._request.model.trained:
            return self._leave_out(name, "holds the same text in every row")
        many = len(groups) > MOST_CATEGORIES or len(facts.counts) > facts.most
        if many and forced:
            raise DataError(f"Column {name!r} has more than {MOST_CATEGORIES:,} categories. Use --drop.")
        if many or (not forced and len(groups) > max(_FEW_CATEGORIES, facts.words // 2)):
            return self._leave_out(name, "has too many different texts for categories")
        merged = (group for key, group in groups.items() if len(group) > 1 and whole_number(key) is not None)
        if group := next(merged, None):
            self.notes.append(f"In column {name!r}, {listed(group)} are read as one category.")
        keys = sorted(groups, key=lambda key: (value_key(key), key))
        return Column(name, "category", categories=tuple(groups[key][0] for key in keys))

    def _numbers(self, facts: Facts, *, scaled: bool) -> Column:
        if facts.equal_codes:
            self.notes.append(
                f"In column {facts.name!r}, {listed(facts.equal_codes)} are read as the same number. "
                "If they are codes, give --categorical with the column's name."
            )
        if not scaled and needs_float64(facts.mean, facts.largest - facts.smallest):
            self.notes.append(
                f"The numbers in column {facts.name!r} are too close together for float32. "
                "Give --standardize, or subtract their mean."
            )
        column = Column(facts.name, fill=facts.mean)
        return replace(column, mean=facts.mean, std=facts.std) if scaled else column

    def _leave_out(self, name: str, why: str, advice: str = "") -> Column | None:
        self.notes.append(f"Column {name!r} {why}, and is left out.{advice}")
        return None


def _textual(facts: Mapping[str, Facts]) -> list[Facts]:
    return [each for each in facts.values() if each.words and not each.is_numeric and not each.is_dates]


def _are_measures(texts: Iterable[str]) -> bool:
    """Whether most texts are numbers with a unit, such as "12.5 kg" or "$7", but not "1st" and "2nd"."""
    filled = [text for text in texts if text]
    measures = [text for text in filled if _MEASURE.fullmatch(text)]
    units = {re.sub(r"[\d.,\s+-]", "", text) for text in measures} - {""}
    fractions = any(re.search(r"\d[.,]\d", text) for text in measures)
    alike = len(units) <= 1 or fractions or len(measures) > _FEW_CATEGORIES
    return 2 * len(measures) > len(filled) > 2 and alike


def _mixed_column_error(facts: Facts) -> DataError:
    marks = decimal_marks(facts.first_word)
    way_out = f"--decimal {marks[0]}" if marks else "--drop or --categorical with the column's name"
    return DataError(
        f"{facts.first_place} holds {listed([facts.first_word])}, but the column's other cells are mostly "
        f"plain numbers. Correct the cell, or give {way_out}."
    )


def _unused_flags(table: Table, schema: Schema, request: Request) -> Iterator[str]:
    """Yields the flags that the schema contradicts. Repeating those of the training run is fine."""
    columns = (*schema.columns, *schema.labels)
    kinds = {table.find(column.name): column.kind for column in columns}
    for flag, names, wanted in (
        ("--text", request.text, ("text", "string")),
        ("--categorical", request.categorical, ("category", "string", None)),
        ("--drop", request.drop, (None,)),
    ):
        for name in names:
            found = table.named(name)
            if (kinds.get(found) if found else None) not in wanted:
                yield f"{flag} {name}"
    scaled = any((column.mean, column.std) != (0, 1) for column in columns)
    if request.standardize not in (None, scaled):
        yield "--standardize" if request.standardize else "--no-standardize"
    has_numbers = any(column.kind in ("number", "integer") for column in schema.columns)
    if request.fill_missing and not (has_numbers and schema.gaps == "fill"):
        yield "--fill-missing"
