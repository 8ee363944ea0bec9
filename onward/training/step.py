"""Traces the parts of a training step: forward pass and loss, backward pass, update."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from onward import passes
from onward.errors import OnwardError
from onward.frontend.compiler import prepared, transformed
from onward.frontend.imported.model import ImportedModel
from onward.frontend.inputs import InputTypes, call_traced
from onward.frontend.losses import Loss, count_correct, decisions, sum_and_count
from onward.frontend.optim import Optimizer
from onward.frontend.state import Buffer, Parameter
from onward.frontend.tensor import Tensor
from onward.frontend.trace import Trace
from onward.ir import TensorType, Value, constant, full, op, scope
from onward.ir.types import FLOAT32
from onward.training.loss_scale import all_finite, write_only_if
from onward.training.precision import Precision
from onward.training.state import TrainingState


class BatchTypes(NamedTuple):
    inputs: InputTypes
    target: TensorType | None


@dataclass
class StepTracer:
    """Each method runs inside an active trace. Those that see a batch return the fields of a `Score`.

    In inference a classifier's decisions follow them, for the confusion matrix.
    """

    state: TrainingState
    loss: Loss
    optimizer: Optimizer
    precision: Precision

    def whole(self, trace: Trace, batch: BatchTypes, *, accuracy: bool) -> dict[str, Value]:
        score = self.forward(trace, batch, accuracy=accuracy)
        score, gradients = self.in_precision(trace, score, reciprocal(score["count"]))
        self.update(trace, gradients)
        return score

    def accumulate(self, trace: Trace, batch: BatchTypes, *, accuracy: bool) -> dict[str, Value]:
        score = self.forward(trace, batch, accuracy=accuracy)
        score, gradients = self.in_precision(trace, score, constant(1, FLOAT32))
        if self.state.loss_scale:  # an overflow stays in the sums, where the update finds it
            write_only_if(trace, self.finite(trace, gradients.values()))
        sums = self.state.gradient_sums
        for parameter, gradient in gradients.items():
            if parameter not in sums:
                sums[parameter] = Buffer(np.broadcast_to(parameter.dtype.type(0), parameter.shape))
            trace.write(sums[parameter], sums[parameter].value + gradient)
        trace.write(self.state.count, self.state.count.value + score["count"])
        return score

    def apply_accumulated(self, trace: Trace, parameters: Iterable[Parameter]) -> None:
        sums, scale = self.state.gradient_sums, reciprocal(self.state.count.value)
        self.update(trace, {p: sums[p].value * scale.astype(p.dtype) for p in parameters if not p.frozen})
        for total in (*sums.values(), self.state.count):
            trace.write(total, full(total.variable.type, 0))

    def forward(self, trace: Trace, batch: BatchTypes, *, accuracy: bool) -> dict[str, Value]:
        trace.random_state = self.state.seed, self.state.updates, self.state.first_row
        output = call_traced(self.state.model, batch.inputs, trace)
        target = None if batch.target is None else Tensor(trace.feed("target", batch.target))
        with scope("loss"):
            score = dict(zip(("total", "count"), sum_and_count(self.loss(output, target)), strict=True))
            if accuracy and (counts := count_correct(output, target, self.loss)):
                score["correct"], score["labelled"] = counts
                if (
                    target is not None
                    and not trace.training
                    and (made := decisions(output, target, self.loss))
                ):
                    score["wanted"], score["chosen"] = (classes.astype(FLOAT32) for classes in made)
        score = prepared(trace, score)
        # Its kernel is float32. In bfloat16, oneDNN takes the products one by one.
        fuses = self.precision.target.native and not self.precision.is_mixed
        return transformed(trace, score, passes.fuse_attention) if fuses else score

    def in_precision(
        self, trace: Trace, score: dict[str, Value], scale: Value
    ) -> tuple[dict[str, Value], dict[Parameter, Value]]:
        """Adds the backward pass, and gives both passes the step's precision."""
        loss_scale = self.state.loss_scale
        # float16 sees the gradients of the scaled mean, whatever `scale` is.
        seed = reciprocal(score["count"]) * loss_scale.factor.value if loss_scale else scale
        gradients = self.backward(trace, score["total"], seed)
        if not self.precision.is_mixed:
            return score, gradients
        if loss_scale:
            back = scale * score["count"] / loss_scale.factor.value
            gradients = {parameter: g * back.astype(g.dtype) for parameter, g in gradients.items()}
        mixed = transformed(trace, score | gradients, self.precision.mix)
        return {name: mixed[name] for name in score}, {parameter: mixed[parameter] for parameter in gradients}

    def backward(self, trace: Trace, total: Value, scale: Value) -> dict[Parameter, Value]:
        """The gradients of `total * scale`, last layer first, for the parameters that it depends on."""
        weights = {
            s: v for s, v in reversed(trace.reads.items()) if isinstance(s, Parameter) and not v.static
        }
        found = passes.gradients({total: scale}, list(weights.values()))
        gradients = {parameter: g for parameter, g in zip(weights, found, strict=True) if g is not None}
        if not gradients:
            model = self.state.model
            cause = model._why_no_gradient() if isinstance(model, ImportedModel) else None
            advice = "Unfreeze some, and check that the loss is taken from a differentiable output."
            raise OnwardError(f"The loss depends on no trainable weight. {cause or advice}")
        return gradients

    def update(self, trace: Trace, gradients: Mapping[Parameter, Value]) -> None:
        finite = self.finite(trace, gradients.values()) if self.state.loss_scale else None
        self.optimizer._apply(gradients, self.state.learning_rate.value, self.state.slots, self.state.model)
        if self.state.loss_scale and finite is not None:
            write_only_if(trace, finite)
            self.state.loss_scale.adapt(trace, finite)
        trace.write(self.state.updates, self.state.updates.value + 1)

    def finite(self, trace: Trace, gradients: Iterable[Value]) -> Value:
        return all_finite(trace, gradients)


def packed(score: Mapping[str, Value]) -> Value:
    """One vector, so that a step has one result to fetch."""
    return op.Concat(*(value.reshape((value.size,)) for value in score.values()), axis=0)


def reciprocal(count: Value) -> Value:
    """Zero for a batch in which every target is masked."""
    return op.Where(count > 0, 1 / count, 0)
