"""The gradient of a model, as a model."""

import itertools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from difflib import get_close_matches

import onnx
import onnx_ir

from onward.backends import STANDARD
from onward.errors import OnwardError, ShapeError, UnsupportedError
from onward.frontend.imported.analysis.structure import inlined
from onward.frontend.imported.files.reading import Source, read_model
from onward.frontend.nn.module import listed
from onward.ir import Graph, Shape, TensorType, Value, full, placeholder, to_proto
from onward.ir.garbage import collecting_rarely
from onward.ir.reading import Reader
from onward.ir.writing import require_standard
from onward.passes import gradients, prepare
from onward.passes.float32_fallback import fall_back_to_float32
from onward.runtime import exclusively, explaining_out_of_memory


@exclusively
@collecting_rarely()
@explaining_out_of_memory()
def grad(
    model: Source,
    wrt: str | Sequence[str],
    of: str | Sequence[str] | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
) -> onnx.ModelProto:
    """The vector-Jacobian product of `model`, in standard ops.

    `model` is a path, a ModelProto or a graphsurgeon Graph. `wrt` names inputs or weights, and `of` outputs:
    by default every floating-point one. `shapes` gives the shapes of the inputs that have dynamic axes.
    The result takes the model's inputs and `grad_<output>` for each of `of`, and returns `grad_<name>` for
    each of `wrt`.
    """
    source = inlined(read_model(model))
    inputs = {str(value.name): value for value in source.graph.inputs if value.const_value is None}
    sources = _choose(wrt, inputs | _weights(source.graph), "wrt", "input or weight")
    named_outputs = {str(value.name): value for value in source.graph.outputs}
    if of is None:
        results = {name: value for name, value in named_outputs.items() if _may_be_float(value)}
    else:
        results = _choose(of, named_outputs, "of", "output")

    _require_tensors({**inputs, **results})
    types = _input_types(inputs, shapes or {})
    values = {inputs[name]: placeholder(type_) for name, type_ in types.items()}
    is_static = all(value.shape is not None and value.shape.is_static() for value in inputs.values())
    reader = Reader(source.opset_imports, values, trust_shapes=is_static)
    stored = {name: value for name, value in sources.items() if name not in inputs}
    weights = _read(reader, source.graph, stored)
    values.update({sources[name]: placeholder(weight.type) for name, weight in weights.items()})
    outputs = _read(reader, source.graph, results)
    if of is None:
        outputs = {name: output for name, output in outputs.items() if output.is_float}
    forward = Graph({name: values[value] for name, value in (inputs | sources).items()}, outputs)

    backward = fall_back_to_float32(STANDARD.finish(_vjp(forward, list(sources))))
    proto = _with_weights(backward, weights)
    require_standard((entry.domain for entry in proto.opset_import), "The gradient")
    return proto


def _read(reader: Reader, graph: onnx_ir.Graph, named: Mapping[str, onnx_ir.Value]) -> dict[str, Value]:
    return dict(zip(named, reader.read(graph, list(named.values())), strict=True))


def _weights(graph: onnx_ir.Graph) -> dict[str, onnx_ir.Value]:
    literals = {str(node.outputs[0].name): node.outputs[0] for node in graph if node.op_type == "Constant"}
    return {**graph.initializers, **literals}


def _may_be_float(value: onnx_ir.Value) -> bool:
    """An undeclared output is read to find out, unless it is one of scikit-learn's maps."""
    if value.dtype is not None:
        return value.dtype.is_floating_point()
    return (node := value.producer()) is None or node.op_type != "ZipMap"


def _choose(
    names: str | Iterable[str], known: Mapping[str, onnx_ir.Value], argument: str, kind: str
) -> dict[str, onnx_ir.Value]:
    chosen = [names] if isinstance(names, str) else list(names)
    if not chosen:
        raise OnwardError(f"`{argument}` is empty. Name some of: {listed([*map(repr, known)])}.")
    for name in chosen:
        if name not in known:
            choices = [*map(repr, get_close_matches(str(name), known) or known)]
            raise OnwardError(f"`{argument}`: the model has no {kind} {name!r}. It has: {listed(choices)}.")
    return {name: known[name] for name in chosen}


def _require_tensors(values: Mapping[str, onnx_ir.Value]) -> None:
    for name, value in values.items():
        if not isinstance(value.type, onnx_ir.TensorType | None):
            raise UnsupportedError(f"{name!r} is a {value.type}; a gradient takes and gives tensors only.")


def _input_types(
    inputs: Mapping[str, onnx_ir.Value], shapes: Mapping[str, Sequence[int]]
) -> dict[str, TensorType]:
    """A named axis whose size one shape gives has that size in the other inputs too."""
    sizes: dict[str, int] = {}
    for name, value in (_choose(shapes, inputs, "shapes", "input") if shapes else {}).items():
        _bind_axes(value, shapes[name], sizes)
    types = {}
    for name, value in inputs.items():
        if value.dtype is None:
            raise UnsupportedError(f"The input {name!r} has no declared type. Export the model again.")
        shape = tuple(map(int, shapes[name])) if name in shapes else _declared_shape(value, sizes)
        types[name] = TensorType(value.dtype.numpy(), shape)
    return types


def _bind_axes(value: onnx_ir.Value, shape: Sequence[int], sizes: dict[str, int]) -> None:
    given = f"`shapes` gives {value.name!r} the shape {shape}"
    if not isinstance(shape, Iterable) or not all(hasattr(size, "__index__") and size >= 0 for size in shape):
        raise ShapeError(f"{given}; a shape is a list of whole numbers, none negative.")
    if value.shape is None:
        return
    for size, axis in itertools.zip_longest(shape, value.shape):
        if size is None or axis is None or (isinstance(axis, int) and 0 <= axis != size):
            raise ShapeError(f"{given}, but the model declares {value.shape}.")
        if not isinstance(axis, int) and axis.value:
            sizes.setdefault(axis.value, int(size))


def _declared_shape(value: onnx_ir.Value, sizes: Mapping[str, int]) -> Shape:
    shape = [a if isinstance(a, int) else sizes.get(a.value or "", -1) for a in value.shape or ()]
    if value.shape is None or min(shape, default=0) < 0:
        declared = "no declared shape" if value.shape is None else f"the dynamic shape {value.shape}"
        raise ShapeError(f"The input {value.name!r} has {declared}. Give its sizes in `shapes`.")
    return tuple(shape)


def _vjp(forward: Graph, wrt: Sequence[str]) -> Graph:
    _check_interface(forward, wrt)
    forward = prepare(forward)
    seeds = {f"grad_{name}": placeholder(output.type) for name, output in forward.outputs.items()}
    sources = {f"grad_{name}": forward.inputs[name] for name in wrt}
    found = gradients(zip(forward.outputs.values(), seeds.values(), strict=True), list(sources.values()))
    results = {
        name: full(x.type, 0) if g is None else g for (name, x), g in zip(sources.items(), found, strict=True)
    }
    return Graph(forward.inputs | seeds, results)


def _check_interface(forward: Graph, wrt: Sequence[str]) -> None:
    if not forward.outputs:
        raise OnwardError("The model has no floating-point output, so there is nothing to differentiate.")
    ends = [*((name, forward.inputs[name]) for name in wrt), *forward.outputs.items()]
    for name, value in ends:
        if not value.is_float:
            raise OnwardError(f"{name!r} is {value.type}, and only floating-point tensors have gradients.")
    counts = Counter([*forward.inputs, *(f"grad_{name}" for name, _ in ends)])
    if taken := [name for name, count in counts.items() if count > 1]:
        raise OnwardError(f"The gradient would have two tensors named {taken[0]!r}. Rename one in the model.")


def _with_weights(graph: Graph, weights: Mapping[str, Value]) -> onnx.ModelProto:
    """Turns the weights back into initializers, last, so that they are not folded and keep their names."""
    inputs = {name: value for name, value in graph.inputs.items() if name not in weights}
    outputs = graph(*(weights.get(name, value) for name, value in graph.inputs.items()))
    names = {weight: name for name, weight in weights.items()}
    return to_proto(Graph(inputs, dict(zip(graph.outputs, outputs, strict=True))), names)
