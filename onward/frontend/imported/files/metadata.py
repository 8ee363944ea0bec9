"""The metadata that a training run stores in a model file, such as the names of its classes."""

import json
from typing import Any

import onnx_ir

# The description of the data, and the loss with the preparation of the input. Both are JSON objects.
DATA_INFO_KEY, TRAINING_KEY = "onward.data", "onward.training"


def stored_class_names(model: onnx_ir.Model) -> tuple[str, ...] | None:
    names = _fields(model, DATA_INFO_KEY).get("class_names")
    return tuple(map(str, names)) if names and isinstance(names, list) else None


def stored_class_count(model: onnx_ir.Model) -> int | None:
    count = _fields(model, DATA_INFO_KEY).get("classes")
    return count if isinstance(count, int) else None


def forget_task(model: onnx_ir.Model, classes: int | None) -> None:
    """Clears what describes the output, which a cut or a new head has changed."""
    if data := _fields(model, DATA_INFO_KEY):
        if isinstance(data.get("table"), dict):
            data["table"] |= {"labels": [], "label_set": None}
        data |= {"classes": classes, "class_names": None, "multi_label": False, "masks": None}
        model.metadata_props[DATA_INFO_KEY] = json.dumps(data)
    if training := _fields(model, TRAINING_KEY):
        training |= {"task": None, "loss": None, "loss_options": {}, "task_options": {}}
        model.metadata_props[TRAINING_KEY] = json.dumps(training)


def _fields(model: onnx_ir.Model, key: str) -> dict[str, Any]:
    """Empty if corrupt: the graph works without them, and the commands that need them report it."""
    try:
        fields = json.loads(model.metadata_props.get(key, "{}"))
    except (RecursionError, ValueError):
        return {}
    return fields if isinstance(fields, dict) else {}
