"""The portable step: loss, backward pass and optimizer as one file of standard ops, and its first state."""

import json
import math
import os
from pathlib import Path

import safetensors.numpy

from onward import passes
from onward.backends import STANDARD
from onward.data.targets import map_arrays
from onward.frontend.imported.files.saving import write_model, writing
from onward.frontend.nn.module import named_state, state_names
from onward.frontend.trace import Mode, Trace, unused_name
from onward.frontend.weights import MANIFEST_KEY, STEP_VERSION
from onward.ir import to_model
from onward.ir.graph import NEXT
from onward.ir.writing import require_standard
from onward.training.step.batch import HostBatch
from onward.training.step.tracer import StepTracer, reciprocal


def export_step(
    tracer: StepTracer, batch: HostBatch, memory: passes.MemoryPlan, folder: str | os.PathLike[str]
) -> None:
    with Trace(Mode(training=True, baked_bytes=math.inf, keeps_flags=True)).active() as trace:
        score = tracer.whole(trace, batch, accuracy=False)
        loss_name = unused_name("loss", {*trace.feeds, *state_names(tracer.state.model).values()})
        loss = score["total"] * reciprocal(score["count"])
    graph, variables = trace.graph({loss_name: loss}, tracer.state.names())
    for name in variables:  # so that a loop can pass all state on alike
        graph.outputs.setdefault(NEXT + name, graph.inputs[name])
    names = {variable: name for name, variable in variables.items()}
    feeds = list(trace.feeds)
    targets = iter(feeds[len(batch.inputs) :])
    manifest = {
        "version": STEP_VERSION,
        "inputs": feeds[: len(batch.inputs)],
        "target": map_arrays(lambda _: next(targets), batch.target),
        "loss": loss_name,
        "learning_rate": names[tracer.state.learning_rate.variable],
        "state": {name: NEXT + name for name in variables},
        "weights": {
            own: names[state.variable]
            for own, state in named_state(tracer.state.model)
            if state.variable in names
        },
    }
    model = to_model(STANDARD.finish(graph, memory))
    require_standard(model.opset_imports, "The step")
    metadata = {MANIFEST_KEY: json.dumps(manifest)}
    model.metadata_props.update(metadata)
    with writing(Path(folder, "state.safetensors")) as file:
        state = {name: variable.pull() for name, variable in variables.items()}
        file.write(safetensors.numpy.save(state, metadata))
        file.flush()  # a full disk must show before either file is replaced
        write_model(model, Path(folder, "step.onnx"))
