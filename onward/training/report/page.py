"""Puts the report together: one file, with no script and nothing to fetch."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files

from onward.ir import Array
from onward.training.progress import Metrics
from onward.training.report.curves import SPLITS, curve, shown
from onward.training.report.markup import Html, card, table, tag
from onward.training.report.matrix import confusion_cards

_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
"""
_MOST_EPOCHS_LISTED = 25
_TITLES = {
    f"{split}_{metric}": f"{SPLITS[split]} {metric}"
    for metric in ("accuracy", "loss")
    for split in ("val", "train")
}


@dataclass(frozen=True)
class Subject:
    """What a report says that no epoch changes."""

    name: str
    about: str
    settings: Mapping[str, str]
    class_names: Sequence[str]


def render(
    subject: Subject,
    history: list[Metrics],
    status: str,
    kept: int | None,
    confusion: tuple[int, Array] | None,
    failure: str | None = None,
) -> bytes:
    """`kept` is the epoch whose weights are kept, and `confusion` an epoch with its cells."""
    header = tag(
        "header",
        tag("p.brand", "Onward training report"),
        tag("h1", subject.name),
        tag("p.note", tag("bdi", subject.about), tag("span.status", status)),
    )
    main = tag(
        "main",
        tag("p.card.failure", failure, role="alert") if failure else None,
        tag("dl.tiles", *_tiles(history, kept)),
        tag("div.cards", curve(history, "loss", kept), curve(history, "accuracy", kept)),
        *_confusion(subject, history, confusion),
        tag("div.cards", _settings(subject.settings), _epochs(history, kept)),
    )
    page = _HEAD + tag("title", subject.name) + tag("style", _style()) + tag("body", header, main)
    return f"{page}\n</html>\n".encode(errors="replace")


@cache
def _style() -> Html:
    return Html(files(__package__).joinpath("style.css").read_text("utf-8"))


def _tiles(history: list[Metrics], kept: int | None) -> Iterator[Html]:
    metrics = history[kept - 1 if kept else -1]
    when = f"epoch {metrics['epoch']}" + (", kept" if kept else "")
    for key, title in _TITLES.items():
        if metrics[key] is not None:
            yield tag("div.card", tag("dt", title), tag("dd", shown(key, metrics[key]), tag("small", when)))
    seconds = sum(m["seconds"] for m in history)
    each = tag("small", f"{_duration(seconds / len(history))} an epoch")
    yield tag("div.card", tag("dt", "time"), tag("dd", _duration(seconds), each))


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.{2 if seconds < 10 else 1}f} s"
    minutes = round(seconds / 60)
    return f"{seconds / 60:.1f} min" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def _confusion(subject: Subject, history: list[Metrics], confusion: tuple[int, Array] | None) -> list[Html]:
    if confusion is not None:
        return confusion_cards(confusion[1], subject.class_names, confusion[0])
    if history[-1]["val_loss"] is not None:
        return []
    missing = "" if history[-1]["train_accuracy"] is None else ", and there is no confusion matrix"
    note = f"These figures say nothing about new data{missing}. Hold rows out with --val-split or --val."
    return [card("No held-out rows", tag("p.note", note))]


def _settings(settings: Mapping[str, str]) -> Html:
    pairs = (part for name, value in settings.items() for part in (tag("dt", name), tag("dd", value)))
    return card("Settings", tag("dl.settings", *pairs))


def _epochs(history: list[Metrics], kept: int | None) -> Html:
    keys = [key for key in reversed(_TITLES) if history[-1][key] is not None]
    listed = history[-_MOST_EPOCHS_LISTED:]
    if kept and kept < listed[0]["epoch"]:
        listed = [history[kept - 1], *listed]
    rows: list[list[object]] = [
        [
            tag("mark", f"{kept}, kept") if m["epoch"] == kept else m["epoch"],
            *(shown(key, m[key]) for key in keys),
            _duration(m["seconds"]),
        ]
        for m in listed
    ]
    rest = tag("p.note", "metrics.jsonl has all epochs.") if len(listed) < len(history) else None
    head = ["Epoch", *(_TITLES[key].capitalize() for key in keys), "Time"]
    return card("Epochs", tag("div.scroll", table(head, rows)), rest)
