"""tf2onnx passes weights into a Loop as carried values. Read from outside, they show what they are for."""

import onnx_ir

from onward.ir.reading.opsets.loops import is_passed_on


def carried_weights(node: onnx_ir.Node) -> list[int]:
    """The places among a Loop's carried values of the stored floats that no trip changes."""
    attribute = node.attributes.get("body") if (node.domain, node.op_type) == ("", "Loop") else None
    if attribute is None or attribute.type != onnx_ir.AttributeType.GRAPH or attribute.is_ref():
        return []
    body = attribute.as_graph()
    carried = zip(node.inputs[2:], node.outputs, body.outputs[1:], strict=False)
    places = [
        place
        for place, (given, last, _) in enumerate(carried)
        if _is_stored_float(given) and is_passed_on(body, place) and not last.is_graph_output()
        if not any(y is body.inputs[2 + place] for i, y in enumerate(body.outputs) if i != 1 + place)
    ]
    return places if len(places) < len(node.outputs) else []  # a node needs an output


def stop_carrying(loop: onnx_ir.Node, places: list[int]) -> None:
    if not places or loop.graph is None:
        return
    body, inputs, outputs = loop.attributes["body"].as_graph(), list(loop.inputs), list(loop.outputs)
    for place in reversed(places):
        weight, following = inputs.pop(2 + place), body.outputs.pop(1 + place)
        assert weight is not None
        while (copy := following.producer()) and not following.uses() and not following.is_graph_output():
            following = next(filter(None, copy.inputs))
            body.remove(copy, safe=True)
        body.inputs.pop(2 + place).replace_all_uses_with(weight)
        outputs.pop(place).replace_all_uses_with(weight)
    shorter = onnx_ir.Node("", "Loop", inputs, loop.attributes, num_outputs=len(outputs), name=loop.name)
    onnx_ir.convenience.replace_nodes_and_values(
        loop.graph, loop, [loop], [shorter], outputs, shorter.outputs
    )


def _is_stored_float(value: onnx_ir.Value | None) -> bool:
    tensor = None if value is None else onnx_ir.convenience.get_const_tensor(value)
    return tensor is not None and tensor.dtype.is_floating_point()
