"""An ONNX file as a module."""

# The functions around the class read its private members, so that these stay out of the public API.
# ruff: noqa: SLF001

import math
import os
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, Self

import onnx_ir
from numpy.typing import ArrayLike

from onward.errors import ModelError, OnwardError, OnwardWarning
from onward.frontend import revision
from onward.frontend.imported import interface
from onward.frontend.imported.analysis import findings
from onward.frontend.imported.analysis.obstacles import unknown_ops
from onward.frontend.imported.analysis.quantization import is_quantized
from onward.frontend.imported.analysis.results import Analysis
from onward.frontend.imported.analysis.tables import is_vector
from onward.frontend.imported.analysis.torch_hints import KEEP_EVERYTHING
from onward.frontend.imported.analysis.weights import Weight
from onward.frontend.imported.export import with_current_weights
from onward.frontend.imported.files.external import check_data_unchanged
from onward.frontend.imported.files.metadata import forget_task
from onward.frontend.imported.files.pytorch import TorchSource, is_torch_module
from onward.frontend.imported.files.reading import Source, read_model
from onward.frontend.imported.interface import Port, port_of
from onward.frontend.imported.labels import Labels, indices_of
from onward.frontend.imported.probing import declare_outputs
from onward.frontend.imported.quantized.head import without_integer_head
from onward.frontend.imported.rebatch import Rebatcher, rebatcher_for
from onward.frontend.imported.replay import Replay
from onward.frontend.imported.surgery import dense_head, sharing
from onward.frontend.imported.surgery.branches import branch_of
from onward.frontend.imported.surgery.editing import extract
from onward.frontend.imported.surgery.embedding import EMBEDDING, with_embedding
from onward.frontend.imported.surgery.freezing import Freezer
from onward.frontend.imported.surgery.front import starting_at
from onward.frontend.imported.surgery.head import last_layer, with_added_head, with_replaced_layer
from onward.frontend.imported.surgery.lora import LowRank, adapt
from onward.frontend.imported.surgery.sharing import Tied
from onward.frontend.inputs import Inputs
from onward.frontend.jit.outputs import Unshaped
from onward.frontend.losses.class_axis import Scores
from onward.frontend.losses.logits import plain_activation
from onward.frontend.nn.arguments import one_of
from onward.frontend.nn.module import Module, Saved, listed, named_state, state_names
from onward.frontend.state import State
from onward.frontend.tensor import Tensor, as_array, as_value
from onward.frontend.trace import active_trace, current_trace
from onward.ir import Array, Value
from onward.ir.garbage import collecting_rarely
from onward.ir.inference import DynamicShapeError
from onward.runtime import explaining_out_of_memory

Names = str | Sequence[str]

# For each kind of head: whether a file has one, and how one is added.
_HEADS: dict[str, tuple[Callable[[Analysis], object], Callable[[Analysis, int], onnx_ir.Model]]] = {
    "row": (lambda file: last_layer(file.graph), with_added_head),
    "token": (dense_head.classes_per_token, dense_head.with_token_head),
    "pixel": (dense_head.classes_per_pixel, dense_head.with_decoder),
}


@collecting_rarely()
@explaining_out_of_memory()
def load(
    source: Source, *, inputs: Names | None = None, outputs: Names | None = None, example: Any = None
) -> "ImportedModel":
    """A file, a run's folder, a ModelProto, a graphsurgeon Graph or a PyTorch module as a module.

    `inputs` and `outputs` cut the graph at these tensors. A PyTorch module needs an `example` of its input.
    """
    torch = TorchSource(source, example) if is_torch_module(source) else None
    if example is not None and not torch:
        raise OnwardError("`example` is for a PyTorch module. A file says itself what it takes.")
    model = ImportedModel(torch.export() if torch else source, outputs, inputs)
    if unknown := unknown_ops(model._file):
        raise ModelError(" ".join(unknown))
    if torch:
        for name in torch.frozen_names() & dict(named_state(model)).keys():
            model.freeze(name)
        if inputs is None and outputs is None:
            torch.warn_if_unlike(model)
    return model


class ImportedModel(Module):
    """What `load` returns. Several outputs come back as a tuple that also takes their names as keys."""

    def __init__(self, source: Source, outputs: Names | None = None, inputs: Names | None = None) -> None:
        model = read_model(source)
        if inputs is not None:
            model = starting_at(model, _several(inputs))
        self._path = Path(source).absolute() if isinstance(source, str | os.PathLike) else None
        self._was_cut = outputs is not None
        if outputs is not None:
            model = extract(model, _several(outputs))
            forget_task(model, None)
        self._file = Analysis(sharing.with_own_statistics(model))
        if self._was_cut:
            declare_outputs(self._file)
            self._file = Analysis(self._file.original, self._file.weights)
        for state in state_names(self):
            state.mark_source()
        self._frozen_dropouts: frozenset[str] = frozenset()
        self._new_head: frozenset[str] = frozenset()
        self._rows_are_independent = False

    def __repr__(self) -> str:
        inputs, outputs = list(self._file.feeds), [port.name for port in self._file.outputs]
        count = sum(math.prod(parameter.shape) for _, parameter in self.named_parameters())
        return f"{type(self).__name__}(inputs={inputs}, outputs={outputs}, parameters={count:_})"

    @property
    def classes(self) -> Labels | None:
        """The labels that the file gives its classes, in the order of the scores. Targets may use them."""
        return self._file.classes

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        file = self._file
        check_data_unchanged(file.original)
        passed: dict[Any, Any] = dict(enumerate(args)) | kwargs
        if passed.keys() == {0} and isinstance(passed[0], Mapping):
            passed = dict(passed[0])
        given = interface.by_name(list(file.feeds), passed)
        inputs = {file.feeds[name]: self._typed(name, as_value(item)) for name, item in given.items()}
        if not current_trace().training:
            self._warn_if_random()
        results = Replay(file, inputs, self._frozen_dropouts, self._rebatcher(inputs)).run_each()
        tensors = list(map(self._output, results, file.outputs))
        return tensors[0] if len(tensors) == 1 else file.several_outputs(tensors)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        result, file = super().__call__(*args, **kwargs), self._file
        if active_trace() is not None or all(port.dtype != "string" for port in file.outputs):
            return result
        arrays = zip(file.outputs, result if len(file.outputs) > 1 else [result], strict=True)
        decoded = [
            file.vocabulary.decode(array) if port.dtype == "string" else array for port, array in arrays
        ]
        return decoded[0] if len(decoded) == 1 else file.several_outputs(decoded)

    def state_dict(self) -> dict[str, Array]:
        """Warns if the names suggest a PyTorch module into which the weights do not fit."""
        findings.warn_if_unlike_the_module(self._file)
        return super().state_dict()

    def load_state_dict(self, arrays: Mapping[str, ArrayLike], *, strict: bool = True) -> None:
        """Warns if it ignores the statistics of a BatchNorm, which the exporter may have folded away."""
        # Weights that an earlier release saved lack those that did not train then.
        kept = {name: state.numpy() for name, state in quantized_weights(self).items() if name not in arrays}
        super().load_state_dict({**kept, **arrays} if strict else arrays, strict=strict)
        unused = arrays.keys() - dict(named_state(self)).keys()
        ignored = any(name.endswith("running_var") for name in unused)
        if ignored and (why := findings.unlike_the_module(self._file)):
            start = "The model has no place for some statistics of BatchNorm, and differs from their module."
            warnings.warn(" ".join([start, *why, KEEP_EVERYTHING]), OnwardWarning, stacklevel=2)

    def new_head(
        self, classes: int, *, replace: bool | None = None, per: str = "row", logits: bool = False
    ) -> Self:
        """Replaces the last linear layer or 1x1 convolution, or else pools the output and adds a layer.

        Without `replace`, a model that was cut gets an added layer, as does one that ends in no such layer.
        A head `per` "token" or "pixel" does not pool. With `logits`, the old final activation is dropped.
        """
        _check_positive(classes, "The number of classes")
        old = self._file
        has_own, with_added = _HEADS[one_of("per", per, _HEADS)]
        if not self._was_cut and replace is not False and (body := without_integer_head(old.model)):
            model = with_added(Analysis(body, old.weights), int(classes))
        elif not self._was_cut and has_own(old) if replace is None else replace:
            model = with_replaced_layer(old, int(classes), any_kernel=per == "pixel", logits=logits)
        else:
            model = with_added(old, int(classes))
        forget_task(model, int(classes))
        self._replace_graph(model)
        known = {id(weight.payload) for weight in old.weights}
        added = (weight for weight in self._file.weights if id(weight.payload) not in known)
        self._new_head = frozenset(weight.name for weight in added if weight.trains)
        self._was_cut = False
        return self

    def add_lora(self, rank: int, pattern: Names = "*", *, alpha: float | None = None) -> Self:
        """Trains only low-rank changes to the matching layers that are not frozen, and a new head.

        The change is scaled by `alpha / rank`, by default 1. Exports and state dicts hold the merged weights.
        """
        _check_positive(rank, "The rank")
        weights, freezer = self._file.weights, Freezer(self._file)
        tied = {id(weight.holder.source) for weight in weights if isinstance(weight.holder, Tied)}
        matching = {glob: freezer.weights(glob) for glob in _several(pattern)}
        if len(matching) > 1 and (idle := [glob for glob, found in matching.items() if not found]):
            raise OnwardError(f"No weight matches {idle[0]!r}. There are: {listed(dict(self._saved()))}.")
        named = dict.fromkeys(chain.from_iterable(matching.values()))
        free = [weight for weight in named if weight.trains and id(weight.holder) not in tied]
        chosen = [weight for weight in free if weight.name not in self._new_head]
        trained = adapt(chosen, self._file.uses, int(rank), 1 if alpha is None else alpha / rank)
        has_no_layer = not (
            trained or any(w.grid for w in weights) or any(not is_vector(w.stored) for w in chosen)
        )
        if has_no_layer and is_quantized(self._file.nodes):
            raise OnwardError(f"No layer can take adapters. {findings.QUANTIZED}")
        if not trained:
            globs = " or ".join(map(repr, matching))
            raise OnwardError(
                f"No trainable linear, convolution or recurrent layer matches {globs} and is wider than "
                f"the rank {rank}. Choose a lower rank, or train in full."
            )
        for weight in set(weights) - set(trained):
            if isinstance(weight.holder, State | Tied) and weight.name not in self._new_head:
                weight.holder.frozen = True
        return self._invalidate_compiled()

    def tie(self, name: str, copy: str, *, source: "ImportedModel | None" = None) -> Self:
        """Makes the weight `copy` follow the weight `name`, transposed if need be. Both stay in the file.

        With `source`, `name` is a weight of that other file.
        """
        sharing.tie(self._file.weights, (source or self)._parameter(name), self._parameter(copy))
        return self._invalidate_compiled()

    def untie(self, pattern: str | None = None) -> Self:
        """Gives every layer that shares a matching parameter its own copy, and undoes `tie`.

        Without a pattern, separates only what an exporter seems to have merged.
        """
        if pattern is None:
            chosen = [weight for weight in self._file.weights if sharing.merged_with(weight)]
        else:
            chosen = [w for w in Freezer(self._file).weights(pattern) if w.verdict.role == "parameter"]
            if not chosen:
                raise OnwardError(
                    f"No parameter matches {pattern!r}. There are: {listed(dict(self._saved()))}."
                )
            sharing.undo_ties(self._file.weights, chosen)
        model, sources = sharing.with_copies(self._file.model, chosen)
        if sources:
            self._replace_graph(model)
        for weight in self._file.weights:
            if (source := sources.get(id(weight.payload))) and weight.holder is not None:
                weight.holder.frozen = not source.trains
        return self._invalidate_compiled()

    def _output(self, y: Value | DynamicShapeError, port: Port) -> Tensor:
        if isinstance(y, DynamicShapeError):
            return Unshaped(y, is_float="float" in port.dtype)
        y = plain_activation(y)
        return Scores(y, interface.named_class_axis(port, self._file.inputs)) if y.ndim > 2 else Tensor(y)

    def _replace_graph(self, model: onnx_ir.Model) -> None:
        self._file = Analysis(model, self._file.weights)
        self._rows_are_independent = False

    def _invalidate_compiled(self) -> Self:
        self._revision = revision.tick_code()
        return self

    def _warn_if_random(self) -> None:
        if self._file.randomness:
            warnings.warn(self._file.randomness, OnwardWarning, stacklevel=1)

    def _parameter(self, name: str) -> Weight:
        parameters = {weight.name: weight for weight in self._file.parameters}
        if name not in parameters:
            raise OnwardError(f"There is no parameter {name!r}. There are: {listed(parameters)}.")
        return parameters[name]

    def _typed(self, name: str, given: Value) -> Value:
        wanted = self._file.dtypes.get(name, given.dtype)
        interface.check_castable(port_of(self._file.feeds[name]), given.dtype, wanted)
        return given.astype(wanted)

    def _rebatcher(self, inputs: Mapping[onnx_ir.Value, Value]) -> Rebatcher | None:
        batch = interface.changed_batch(
            [port_of(value) for value in inputs], [x.shape for x in inputs.values()]
        )
        if batch is None:
            return None
        types = {value: given.type for value, given in inputs.items()}
        rebatcher = rebatcher_for(self._file, types, *batch, check=not self._rows_are_independent)
        vars(self)["_rows_are_independent"] = True  # bypasses `__setattr__`, which invalidates programs
        return rebatcher

    def _check_source(self) -> None:
        """Runs before weights are handed out for training or saving, as long as some still view the file."""
        holders = (w.holder.base if isinstance(w.holder, LowRank) else w.holder for w in self._file.weights)
        if any(isinstance(holder, State) and holder.from_source for holder in holders):
            check_data_unchanged(self._file.original)

    def _members(self) -> Iterator[tuple[str, Module | State]]:
        self._check_source()
        own = {id(weight.holder) for weight in self._file.weights}
        for weight in self._file.weights:
            holder = weight.holder
            if isinstance(holder, Tied) and id(holder.source) not in own:  # it follows another file
                holder = holder.source
            if isinstance(holder, State):
                yield weight.name, holder
            elif isinstance(holder, LowRank):
                yield weight.name, holder.base
                yield f"{weight.name}.lora_A", holder.a
                yield f"{weight.name}.lora_B", holder.b

    def _saved(self) -> Iterator[tuple[str, Saved]]:
        self._check_source()
        for weight in self._file.weights:
            if adapter := branch_of(weight):
                yield from ((f"{weight.name}.lora_A", adapter.a), (f"{weight.name}.lora_B", adapter.b))
            elif weight.holder is not None:
                yield weight.name, weight.holder

    def _freeze_matching(self, pattern: str, prefix: str, *, frozen: bool) -> bool:
        freezer = Freezer(self._file, prefix)
        holders = [weight.holder for weight in self._file.weights]
        found, dropouts = freezer.set_frozen(pattern, frozen=frozen), freezer.dropouts(pattern)
        if any(holder is not w.holder for holder, w in zip(holders, self._file.weights, strict=True)):
            self._invalidate_compiled()  # a constant has become a parameter
        # Bypasses `__setattr__`, since the programs for each set of frozen layers stay valid.
        old = self._frozen_dropouts
        vars(self)["_frozen_dropouts"] = old | dropouts if frozen else old - dropouts
        revision.tick()
        return found or bool(dropouts) or pattern == "*"

    def _frozen_layers(self) -> Hashable:
        return self._frozen_dropouts

    def _as_file(self) -> onnx_ir.Model:
        self._warn_if_random()
        return with_current_weights(self._file)

    def _input_names(self) -> list[str]:
        return [port.name for port in self._file.inputs]

    def _host_inputs(self, inputs: Mapping[int | str, Any]) -> Inputs:
        return dict(self._file.host_inputs(inputs).items())

    def _takes_raw_data(self) -> bool:
        imputes = any(node.op_type in ("Imputer", "IsNaN") for node in self._file.nodes)
        named = self._file.labels is not None and isinstance(self._file.labels[0], str)
        return imputes or named or bool(self._file.text_head.outputs)

    def _host_target(self, target: Any) -> Array:
        return as_array(target) if self.classes is None else indices_of(as_array(target), self.classes)


def tie(*models: ImportedModel) -> list[tuple[str, str]]:
    """Ties each weight to an equal one in an earlier file, as an encoder and its decoder share embeddings.

    Returns the pairs of names. Weights whose elements are all alike must have the same name too.
    """
    if len(models) < 2 or not all(isinstance(model, ImportedModel) for model in models):
        raise OnwardError("`tie` takes two or more models from `onward.load`.")
    pairs = list(sharing.equal_weights([model._file.parameters for model in models]))
    if not pairs:
        raise OnwardError(
            "The files have no equal weights. Name a pair with `model.tie(name, copy, source=)`."
        )
    for leader, position, follower in pairs:
        sharing.tie(models[position]._file.weights, leader, follower)
        models[position]._invalidate_compiled()
    return [(leader.name, follower.name) for leader, _, follower in pairs]


def _several(names: Names) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def analysis_of(model: ImportedModel) -> Analysis:
    return model._file


def path_of(model: ImportedModel) -> Path | None:
    """The file or folder that the model was read from."""
    return model._path


def new_head_of(model: ImportedModel) -> frozenset[str]:
    """The names of the weights that `new_head` added."""
    return model._new_head


def add_embedding(model: ImportedModel, *, from_first_token: bool) -> None:
    if all(port.name != EMBEDDING for port in model._file.outputs):
        model._replace_graph(with_embedding(model._file, from_first_token=from_first_token))


def quantized_weights(model: Module) -> dict[str, State]:
    """The parameters that a file stores as integers, or rounds before it reads them."""
    files = (part._file for _, part in model.named_modules() if isinstance(part, ImportedModel))
    holders = {
        id(weight.holder)
        for weight in chain.from_iterable(file.parameters for file in files)
        if weight.grid or any(n.op_type == "QuantizeLinear" for v in weight.values for n in v.consumers())
    }
    return {name: state for name, state in named_state(model) if id(state) in holders}


def why_no_gradient(model: ImportedModel) -> str | None:
    return findings.why_untrainable(model._file)


def _check_positive(count: int, what: str) -> None:
    if isinstance(count, bool) or not hasattr(count, "__index__") or count < 1:
        raise OnwardError(f"{what} must be a whole number of at least 1, not {count!r}.")
