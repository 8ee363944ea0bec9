"""Why the weights of a file cannot train."""

from onward.frontend.imported.analysis.analysis import Analysis
from onward.frontend.imported.analysis.quantization import ROUNDING, is_quantized
from onward.frontend.imported.analysis.structure import downstream, label_of, some

QUANTIZED = (
    "The model is quantised: its weights are stored as integers, which cannot train. Fine-tune the float "
    "model, and quantise it afterwards."
)


def blocked_by_quantization(file: Analysis) -> str | None:
    """A warning if the gradient of a trainable weight would have to pass through a rounding op."""
    rounding = [node for node in file.nodes if node.op_type in ROUNDING]
    trained = (value for weight in file.weights if weight.trains for value in weight.values)
    varying = downstream(file.nodes, trained) if rounding else set()
    if labels := [label_of(node) for node in rounding if node.inputs[0] in varying]:
        return (
            f"Quantisation stops the gradient ({some(labels)}), so the weights ahead of it learn only "
            "through other paths, if any. Fine-tune the float model, and quantise it afterwards."
        )
    return None


def why_untrainable(file: Analysis) -> str | None:
    """None if some weight trains."""
    if any(weight.trains for weight in file.parameters):
        return None
    if file.parameters:
        return "No weight is trainable, since all are frozen. Unfreeze some."
    if is_quantized(file.nodes):
        return QUANTIZED
    if constants := [weight.name for weight in file.weights]:
        return (
            f"No weight is trainable: the model holds only constants ({some(constants)}). To train one, "
            "`unfreeze` it by its name (--unfreeze)."
        )
    return "No weight is trainable: the model has none, as a tree ensemble has none."
