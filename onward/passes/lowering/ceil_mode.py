"""Makes shape inference and runtimes agree on the output size of pooling with `ceil_mode`."""

from collections.abc import Sequence

from onward.ir import Graph, Node, Value, emit
from onward.ir.ops.window import pool_window


def without_dropped_windows(graph: Graph) -> Graph:
    """With `ceil_mode`, runtimes drop a window that starts in the padding, but opset 21 counts it.

    This trims the padding along such an axis, so that the padded input ends with the last real window.
    """
    return graph.rewrite(_trimmed) if any(node.attrs.get("ceil_mode") for node in graph.nodes) else graph


def _trimmed(node: Node, inputs: list[Value | None]) -> Sequence[Value] | None:
    x = inputs[0] if node.attrs.get("ceil_mode") and node.attrs["auto_pad"] == "NOTSET" else None
    if x is None:
        return None
    window = pool_window(node.attrs, x, node.outputs[0])
    needed = [window.overhang(i) for i in range(window.rank)]
    if len(node.outputs) > 1 and min(needed) < 0:  # cropping would change what the indices mean
        return None
    for i, extra in enumerate(needed):
        x = x.slice(2 + i, 0, extra) if extra < 0 else x
    after = [min(stated, max(extra, 0)) for stated, extra in zip(window.after, needed, strict=True)]
    return emit(
        node.op, [x], {**node.attrs, "pads": (*window.before, *after)}, types=[y.type for y in node.outputs]
    )
