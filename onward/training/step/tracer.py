"""Traces the parts of a training step: forward pass and loss, backward pass, update."""

from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from onward import passes
from onward.backends import BackendChoice
from onward.data.targets import map_arrays
from onward.errors import OnwardError
from onward.frontend.imported.model import ImportedModel, why_no_gradient
from onward.frontend.inputs import call_traced, types_of
from onward.frontend.jit.compiled import prepared, transformed
from onward.frontend.jit.outputs import map_tensors, tensors_in
from onward.frontend.losses import Loss, count_correct, decisions, sum_and_count, terms_of
from onward.frontend.optim import Optimizer
from onward.frontend.optim.optimizer import Slots, norm_of, trace_update
from onward.frontend.state import Buffer, Parameter
from onward.frontend.tensor import Tensor
from onward.frontend.trace import Trace
from onward.ir import Value, constant, full, op, scope, type_of
from onward.ir.types import FLOAT32, DType
from onward.training.step.average import trace_average
from onward.training.step.batch import HostBatch
from onward.training.step.loss_scale import all_finite, write_only_if
from onward.training.step.state import TrainingState

Gradients = dict[Parameter, Value]
# The fields of a `Score`. In inference a classifier's decisions follow them, for the confusion matrix.
# The sum and the count of each named term of the loss come last.
Sums = dict[str, Value]


class Reducer:
    """The places where a trace reaches across ranks. With one rank, each returns what it gets."""

    def sum_score(self, score: Sums) -> Sums:
        return score

    def contribute(self, score: Sums, gradients: Gradients) -> Gradients:
        """Marks the gradients of this rank's rows."""
        return gradients

    def sum_gradients(self, trace: Trace, gradients: Gradients) -> Gradients:
        return gradients

    def on_all_ranks(self, condition: Value) -> Value:
        return condition


@dataclass(frozen=True)
class StepTracer:
    """Each method runs inside an active trace, and looks only at the types of a batch."""

    state: TrainingState
    loss: Loss
    optimizer: Optimizer
    precision: DType
    choice: BackendChoice
    reducer: Reducer = field(default_factory=Reducer)

    def whole(self, trace: Trace, batch: HostBatch, *, accuracy: bool) -> Sums:
        score, gradients = self._backward(trace, self.forward(trace, batch, accuracy=accuracy), mean=True)
        self._update(trace, gradients)
        return score

    def accumulate(self, trace: Trace, batch: HostBatch, *, accuracy: bool) -> Sums:
        score, gradients = self._backward(trace, self.forward(trace, batch, accuracy=accuracy), mean=False)
        if self.state.loss_scale:  # an overflow stays in the sums, where the update finds it
            write_only_if(trace, self._finite(trace, gradients.values()))
        self._add_to_sums(trace, score, gradients)
        return score

    def accumulate_and_update(
        self, trace: Trace, batch: HostBatch, *, accuracy: bool, summed: Container[Parameter]
    ) -> Sums:
        """The last batch of an update, so that each bucket is sent while the backward pass goes on.

        `summed` holds the parameters that the earlier batches have gradients for.
        """
        score, gradients = self._backward(trace, self.forward(trace, batch, accuracy=accuracy), mean=False)
        finite = all_finite(trace, gradients.values()) if self.state.loss_scale else None
        statistics = {state: new for state, new in trace.writes.items() if state not in gradients}
        self._add_to_sums(trace, score, gradients)
        self.apply_accumulated(trace, [p for p in self.state.gradient_sums if p in gradients or p in summed])
        if finite is not None:  # asked last, since it waits for every gradient
            finite = self.reducer.on_all_ranks(finite)
            trace.writes |= {s: op.Where(finite, new, trace.reads[s]) for s, new in statistics.items()}
        return score

    def apply_accumulated(self, trace: Trace, parameters: Iterable[Parameter]) -> None:
        sums, scale = self.state.gradient_sums, reciprocal(self.state.count.value)
        self._update(trace, {p: sums[p].value * scale.astype(p.dtype) for p in parameters if not p.frozen})
        for total in (*sums.values(), self.state.count):
            trace.write(total, full(total.variable.type, 0))

    def forward(self, trace: Trace, batch: HostBatch, *, accuracy: bool) -> Sums:
        score = self._score(trace, *self._call(trace, batch), accuracy=accuracy)
        return prepared(trace, score, self.choice.backend, self.precision)

    def observed(self, trace: Trace, batch: HostBatch, *, observer: Callable[[Loss, Any, Any], Any]) -> Any:
        """The packed score, and the tensors that `observer` takes from the output and the target."""
        output, target = self._call(trace, batch)
        score = Tensor(packed(self._score(trace, output, target, accuracy=True)))
        result = score, observer(self.loss, output, target)
        values = {name: tensor.value for name, tensor in tensors_in(result).items()}
        values = prepared(trace, values, self.choice.backend, self.precision)
        return map_tensors(lambda name, _: Tensor(values[name]), result)

    def _call(self, trace: Trace, batch: HostBatch) -> tuple[Any, Any]:
        """The model's output, and the target."""
        trace.random_state = self.state.seed, self.state.updates, self.state.first_row
        output = call_traced(self.state.model, types_of(batch.inputs), trace)
        return output, map_arrays(lambda array: Tensor(trace.feed("target", type_of(array))), batch.target)

    def _score(self, trace: Trace, output: Any, target: Any, *, accuracy: bool) -> Sums:
        with scope("loss"):
            result = self.loss(output, target)
            terms = terms_of(result)
            score = dict(zip(("total", "count"), sum_and_count(terms or result), strict=True))
            if accuracy and terms:  # these two keep their place in the packed score
                score["correct"] = score["labelled"] = constant(0, FLOAT32)
            if accuracy and (counts := count_correct(output, target, self.loss)):
                score["correct"], score["labelled"] = counts
                if (
                    target is not None
                    and not trace.training
                    and (made := decisions(output, target, self.loss))
                ):
                    score["wanted"], score["chosen"] = (classes.astype(FLOAT32) for classes in made)
        if accuracy:
            self.state.loss_terms[trace.training] = tuple(terms)
            for number, term in enumerate(terms.values()):
                score[f"total{number}"], score[f"count{number}"] = sum_and_count(term)
        return score

    def loss_and_gradients(self, trace: Trace, batch: HostBatch) -> dict[str, Tensor]:
        """By name, and without changing any state. In inference mode there is only the loss."""
        score, gradients = self.forward(trace, batch, accuracy=False), Gradients()
        if trace.training:
            score, gradients = self._backward(trace, score, mean=True)
        trace.writes, names = {}, self.state.names()
        found = {f"the gradient of {names.get(p, 'a weight')!r}": Tensor(g) for p, g in gradients.items()}
        return {"the loss": Tensor(score["total"] * reciprocal(score["count"]))} | found

    def _add_to_sums(self, trace: Trace, score: Sums, gradients: Gradients) -> None:
        sums = self.state.gradient_sums
        for parameter, gradient in gradients.items():
            if parameter not in sums:
                sums[parameter] = Buffer(np.broadcast_to(parameter.dtype.type(0), parameter.shape))
            trace.write(sums[parameter], sums[parameter].value + gradient)
        trace.write(self.state.count, self.state.count.value + score["count"])

    def _backward(self, trace: Trace, own: Sums, *, mean: bool) -> tuple[Sums, Gradients]:
        """The score of all ranks, and this rank's part of the gradient of the mean loss or of its sum."""
        score, loss_scale = self.reducer.sum_score(own), self.state.loss_scale
        scale = reciprocal(score["count"]) if mean else constant(1, FLOAT32)
        # float16 sees the gradients of the scaled mean, whatever `scale` is.
        seed = reciprocal(score["count"]) * loss_scale.factor.value if loss_scale else scale
        gradients = self._gradients(trace, own["total"], seed)
        if loss_scale:
            back = scale * score["count"] / loss_scale.factor.value
            gradients = {parameter: g * back.astype(g.dtype) for parameter, g in gradients.items()}
        if self.precision != FLOAT32:
            mixed = transformed(
                trace, score | gradients, partial(self.choice.backend.mix_precision, low=self.precision)
            )
            score, gradients = {name: mixed[name] for name in score}, {p: mixed[p] for p in gradients}
        return score, self.reducer.contribute(score, gradients)

    def _gradients(self, trace: Trace, total: Value, scale: Value) -> Gradients:
        """Of `total * scale`, last layer first, for the parameters that it depends on."""
        weights = {
            s: v for s, v in reversed(trace.reads.items()) if isinstance(s, Parameter) and not s.frozen
        }
        found = passes.gradients({total: scale}, list(weights.values()))
        gradients = {parameter: g for parameter, g in zip(weights, found, strict=True) if g is not None}
        if not gradients:
            model = self.state.model
            cause = why_no_gradient(model) if isinstance(model, ImportedModel) else None
            advice = "Unfreeze some, and check that the loss is taken from a differentiable output."
            raise OnwardError(f"The loss depends on no trainable weight. {cause or advice}")
        return gradients

    def _update(self, trace: Trace, gradients: Gradients) -> None:
        state, gradients = self.state, self.reducer.sum_gradients(trace, gradients)
        finite = self._finite(trace, gradients.values()) if state.loss_scale else None
        trace_update(self.optimizer, gradients, state.learning_rate.value, state.slots, state.model)
        if state.gradient_norm is not None:
            trace.write(state.gradient_norm, norm_of(gradients.values()))
        if state.ema:
            for parameter in gradients:
                trace_average(trace.read(parameter), Slots(parameter, state.slots), state.ema)
        if state.loss_scale and finite is not None:
            write_only_if(trace, finite)
            state.loss_scale.adapt(trace, finite)
        trace.write(state.updates, state.updates.value + 1)

    def _finite(self, trace: Trace, gradients: Iterable[Value]) -> Value:
        """All ranks skip an update, or none does."""
        return self.reducer.on_all_ranks(all_finite(trace, gradients))


def packed(score: Mapping[str, Value]) -> Value:
    """One vector, so that a step has one result to fetch."""
    return op.Concat(*(value.reshape((value.size,)) for value in score.values()), axis=0)


def reciprocal(count: Value) -> Value:
    """Zero for a batch in which every target is masked."""
    return op.Where(count > 0, 1 / count, 0)
