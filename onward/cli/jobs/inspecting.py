"""`onward inspect`: what a file holds, for people or as JSON."""

import json
import math
from dataclasses import asdict

from onward.cli.jobs import summary
from onward.cli.jobs.sources import model_file, tune
from onward.cli.options import ModelOptions
from onward.errors import printable
from onward.frontend.imported.inspection import Inspection, WeightInfo, inspect
from onward.frontend.imported.model import ImportedModel
from onward.frontend.nn.module import listed
from onward.training.display import plain_console

_WIDEST_NAME = 60


def report(source: str, tuning: ModelOptions, *, as_json: bool) -> None:
    path, console = model_file(source), plain_console()
    found = inspect(tune(ImportedModel(path, tuning.cut or None), tuning))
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
    lines += [("input", f"{port.name}: {port}") for port in found.inputs]
    lines += [("output", f"{port.name}: {port}") for port in found.outputs]
    lines += [("classes", listed(map(str, found.classes)))] if found.classes else []
    summary.show(console, lines)
    console.print(printable("\n".join(["", *_weight_lines(found.weights), "", *_verdict(found)])))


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
        return [*lines, "It cannot be trained:", *(f"- {obstacle}" for obstacle in found.obstacles)]
    sizes = [math.prod(weight.shape) for weight in found.weights if weight.trainable]
    return [*lines, f"It can be trained: {sum(sizes):,} parameters in {len(sizes)} tensors."]
