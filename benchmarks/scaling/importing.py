"""How the time to load, inspect and export a file grows with its nodes."""

import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onward import export, inspect, load

SIZES = (2_500, 10_000)


def chain(nodes):
    """Residual layers of four nodes and two weights each."""
    random, body, weights = np.random.default_rng(0), [], []
    for i in range(nodes // 4):
        for name, shape in ((f"w{i}", (8, 8)), (f"b{i}", (8,))):
            weights.append(numpy_helper.from_array(random.standard_normal(shape, np.float32), name))
        body += [
            helper.make_node("MatMul", [f"x{i}", f"w{i}"], [f"p{i}"]),
            helper.make_node("Add", [f"p{i}", f"b{i}"], [f"z{i}"]),
            helper.make_node("Tanh", [f"z{i}"], [f"h{i}"]),
            helper.make_node("Add", [f"h{i}", f"x{i}"], [f"x{i + 1}"]),
        ]
    ends = [
        [helper.make_tensor_value_info(f"x{i}", onnx.TensorProto.FLOAT, ["N", 8])] for i in (0, nodes // 4)
    ]
    graph = helper.make_graph(body, "chain", *ends, weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10)


def processor_seconds(path):
    marks = [time.process_time()]
    model = load(path)
    marks.append(time.process_time())
    inspect(model)
    marks.append(time.process_time())
    export(model, path.with_name("exported.onnx"))
    return np.diff([*marks, time.process_time()])


def main():
    with tempfile.TemporaryDirectory() as folder:
        path, times = Path(folder, "chain.onnx"), []
        for nodes in SIZES:
            onnx.save(chain(nodes), path)
            times.append(processor_seconds(path))
    for name, small, large in zip(("load", "inspect", "export"), *times, strict=True):
        print(f"{name}: {small:.2f} s at {SIZES[0]}, {large:.2f} s at {SIZES[1]}, ratio {large / small:.1f}")


if __name__ == "__main__":
    main()
