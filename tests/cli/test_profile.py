import json
from pathlib import Path

import onnx
import pytest

from tests.backends.cpu.harness import needs_native

TRAIN = "train mlp digits --epochs 1 --batch-size 1500 --out run"


@pytest.mark.parametrize("target", ["portable", pytest.param("native", marks=needs_native)])
def test_a_profile_and_the_passes_are_written(onward, target):
    printed = onward(TRAIN, "--profile --dump-passes passes --accumulate 2 --target", target).out
    events = json.loads(Path("run/profile.json").read_text())["traceEvents"]
    names = {event["name"] for event in events}
    assert {"hidden", "loss", "optimizer"} <= names
    assert ("Gemm" in names, any(name.startswith("Fused") for name in names)) == (
        target == "portable",
        target == "native",
    )
    assert all(event["ph"] == "X" and event["ts"] >= 0 for event in events)
    assert "  hidden\n" in printed.partition("nodes  layer")[2]
    dumped = {path.stem: onnx.load(path) for path in sorted(Path("passes").iterdir())}
    assert next(iter(dumped)) == "000-forward"
    assert all(model.graph.node for model in dumped.values())
    assert any(name.endswith("fuse_loops") for name in dumped) == (target == "native")


def test_ops_of_onwards_own_are_dumped_with_their_attributes(onward):
    onward("train cnn digits --epochs 1 --batch-size 1500 --out run --dump-passes passes")
    nodes = [node for path in Path("passes").glob("*-step.onnx") for node in onnx.load(path).graph.node]
    gradient = next(node for node in nodes if node.op_type == "ConvWeightGradient")
    assert onnx.helper.get_node_attr_value(gradient, "window").startswith(b"Window(")


def test_neither_works_op_by_op(refusal):
    assert "--no-graph" in refusal(TRAIN, "--profile --no-graph")
