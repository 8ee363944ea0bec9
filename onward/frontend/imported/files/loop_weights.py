"""Turns the weights that tf2onnx passes as loop-carried values into direct reads from the outer graph."""

import onnx_ir

from onward.ir.reading.opsets.loops import is_passed_on


def carried_weights(node: onnx_ir.Node) -> list[int]:
    """The indices of a Loop's carried values that are stored floats and that no iteration changes."""
    attribute = node.attributes.get("body") if (node.domain, node.op_type) == ("", "Loop") else None
    if attribute is None or attribute.type != onnx_ir.AttributeType.GRAPH or attribute.is_ref():
        return []
    body = attribute.as_graph()
    carried = zip(node.inputs[2:], node.outputs, body.outputs[1:], strict=False)
    indices = [
        index
        for index, (given, last, _) in enumerate(carried)
        if _is_stored_float(given) and is_passed_on(body, index) and not last.is_graph_output()
        if not any(y is body.inputs[2 + index] for i, y in enumerate(body.outputs) if i != 1 + index)
    ]
    return indices if len(indices) < len(node.outputs) else []  # a node needs an output


def stop_carrying(loop: onnx_ir.Node, indices: list[int]) -> None:
    if not indices or loop.graph is None:
        return
    body, inputs, outputs = loop.attributes["body"].as_graph(), list(loop.inputs), list(loop.outputs)
    for index in reversed(indices):
        weight, returned = inputs.pop(2 + index), body.outputs.pop(1 + index)
        assert weight is not None
        while (copy := returned.producer()) and not returned.uses() and not returned.is_graph_output():
            returned = next(filter(None, copy.inputs))
            body.remove(copy, safe=True)
        body.inputs.pop(2 + index).replace_all_uses_with(weight)
        outputs.pop(index).replace_all_uses_with(weight)
    shorter = onnx_ir.Node("", "Loop", inputs, loop.attributes, num_outputs=len(outputs), name=loop.name)
    onnx_ir.convenience.replace_nodes_and_values(
        loop.graph, loop, [loop], [shorter], outputs, shorter.outputs
    )


def _is_stored_float(value: onnx_ir.Value | None) -> bool:
    tensor = None if value is None else onnx_ir.convenience.get_const_tensor(value)
    return tensor is not None and tensor.dtype.is_floating_point()
