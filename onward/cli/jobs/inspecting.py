"""`onward inspect`: what a file holds, for people or as JSON."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict

from onward.cli.jobs import summary
from onward.cli.jobs.sources import model_file, tune
from onward.cli.options import ModelOptions
from onward.errors import printable
from onward.frontend.imported.inspection import Inspection, WeightInfo, inspect
from onward.frontend.imported.model import ImportedModel
from onward.frontend.nn.module import listed
from onward.training.display import plain_console

_WIDEST_NAME, _MOST_LISTED = 60, 40


def report(
    source: str, tuning: ModelOptions, shapes: Mapping[str, Sequence[int]], *, as_json: bool, show_all: bool
) -> None:
    path, console = model_file(source), plain_console()
    found = inspect(tune(ImportedModel(path, tuning.cut or None), tuning), shapes=shapes)
    if as_json:
        weights = [asdict(weight) | {"trainable": weight.trainable} for weight in found.weights]
        console.print(
            json.dumps(asdict(found) | {"weights": weights, "trainable": found.trainable}, indent=1)
        )
        return
    opsets = ", ".join(f"{domain} {version}" for domain, version in found.opsets.items())
    lines = [
        ("file", f"{path}: {found.nodes:,} nodes, {opsets}, from {found.producer or 'an unnamed producer'}")
    ]
    most = None if show_all else _MOST_LISTED
    for title, ports in (("input", found.inputs), ("output", found.outputs)):
        lines += [
            (title, text) for text in _first([f"{port.name}: {port}" for port in ports], most and most // 4)
        ]
    lines += [("classes", listed(map(str, found.classes)))] if found.classes else []
    console.print(printable("\n".join([*_verdict(found), ""])))
    summary.show(console, lines)
    console.print(printable("\n".join(["", *_first(_weight_lines(found.weights), most)])))


def _first(lines: list[str], most: int | None) -> list[str]:
    if most is None or len(lines) <= most + 1:
        return lines
    return [*lines[:most], f"and {len(lines) - most:,} more; --all lists them"]


def _weight_lines(weights: list[WeightInfo]) -> list[str]:
    """Pads the columns without rich, which would wrap or cut long names so that they cannot be copied."""
    rows = [("weight", "type", "status", "why")]
    rows += [(w.name, f"{w.dtype}{list(w.shape)}", _status(w), w.reason) for w in weights]
    widths = [min(max(len(row[column]) for row in rows), _WIDEST_NAME) for column in range(3)]
    return (
        ["  ".join(map(str.ljust, row, [*widths, 0])) for row in rows] if weights else ["It has no weights."]
    )


def _status(weight: WeightInfo) -> str:
    if weight.role == "parameter":
        return "trainable" if weight.trainable else "frozen"
    return "frozen statistic" if weight.role == "statistic" and weight.frozen else weight.role


def _verdict(found: Inspection) -> list[str]:
    lines = [f"Note: {warning}" for warning in found.warnings]
    if not found.trainable:
        return ["It cannot be trained:", *(f"- {obstacle}" for obstacle in found.obstacles), *lines]
    sizes = [math.prod(weight.shape) for weight in found.weights if weight.trainable]
    return [f"It can be trained: {sum(sizes):,} parameters in {len(sizes)} tensors.", *lines]
