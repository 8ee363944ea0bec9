"""What a file holds and whether it can be trained, as plain data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from onward.errors import OnwardError
from onward.frontend.imported.analysis.findings import findings
from onward.frontend.imported.analysis.obstacles import Trial
from onward.frontend.imported.analysis.roles import Role
from onward.frontend.imported.analysis.weights import Weight
from onward.frontend.imported.files.reading import Source
from onward.frontend.imported.interface import Port
from onward.frontend.imported.labels import Labels
from onward.frontend.imported.model import ImportedModel, analysis_of
from onward.frontend.imported.surgery.lora import LowRank
from onward.frontend.imported.surgery.sharing import Tied
from onward.frontend.nn.module import listed
from onward.ir import Shape
from onward.runtime import exclusively, explaining_out_of_memory


@dataclass(frozen=True)
class WeightInfo:
    name: str
    dtype: str
    shape: Shape
    role: Role
    frozen: bool  # always, for a constant
    reason: str

    @property
    def trainable(self) -> bool:
        return self.role == "parameter" and not self.frozen


@dataclass(frozen=True)
class Inspection:
    producer: str
    opsets: dict[str, int]
    nodes: int
    inputs: list[Port]
    outputs: list[Port]
    classes: Labels | None
    weights: list[WeightInfo]  # every floating-point or quantised tensor of the file
    warnings: list[str]
    obstacles: list[str]

    @property
    def trainable(self) -> bool:
        return not self.obstacles


@exclusively
@explaining_out_of_memory()
def inspect(
    source: Source,
    *,
    outputs: str | Sequence[str] | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
) -> Inspection:
    """Takes what `load` takes, or what it returned. Only an unreadable or too large file raises an error.

    `shapes` has the sizes of inputs with dynamic axes. For the others, several sizes are tried.
    """
    if isinstance(source, ImportedModel) and outputs is not None:
        raise OnwardError("This model is loaded already. Pass `outputs` to `load` instead.")
    file = analysis_of(source if isinstance(source, ImportedModel) else ImportedModel(source, outputs))
    ports = {port.name: port for port in file.inputs}
    for name, shape in (shapes or {}).items():
        if name not in ports:
            raise OnwardError(f"The model has no input {name!r}. Its inputs are {listed(ports)}.")
        declared = ports[name].shape or shape
        if len(declared) != len(shape) or any(
            isinstance(a, int) and a != b for a, b in zip(declared, shape, strict=True)
        ):
            raise OnwardError(
                f"The input {name!r} is {ports[name]}, which the shape {list(shape)} does not fit."
            )
    trial, model = Trial(file, shapes or {}), file.original
    return Inspection(
        producer=f"{model.producer_name or ''} {model.producer_version or ''}".strip(),
        opsets={domain or "ai.onnx": version for domain, version in model.opset_imports.items()},
        nodes=len(file.nodes),
        inputs=list(file.inputs),
        outputs=list(file.outputs),
        classes=file.classes,
        weights=[_describe(weight) for weight in file.weights],
        warnings=[*findings(file), *trial.warnings],
        obstacles=trial.obstacles,
    )


def _describe(weight: Weight) -> WeightInfo:
    role, reason = weight.verdict.role, weight.verdict.reason
    if isinstance(weight.holder, LowRank):
        reason += f", through adapters of rank {weight.holder.a.shape[0]}"
    elif isinstance(weight.holder, Tied):
        reason += ", tied to another weight"
    return WeightInfo(
        weight.name, str(weight.dtype), (weight.grid or weight.stored).shape, role, not weight.trains, reason
    )
