"""A small file that is trained under LoRA. As a script, it is what two ranks run."""

import sys
import warnings
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

import onward
from onward import optim
from onward.runtime import current_world
from tests.training.small import assert_same_weights, rows

SHAPES = {"w1": (6, 16), "b1": (16,), "w2": (16, 3)}


def proto(dtype=np.float32, changed=None):
    generator, code = np.random.default_rng(0), helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    weights = {name: generator.normal(0, 0.4, shape).astype(dtype) for name, shape in SHAPES.items()}
    if changed:
        weights[changed].flat[-1] += 0.01
    nodes = [
        helper.make_node("Gemm", ["x", "w1", "b1"], ["hidden"]),
        helper.make_node("Relu", ["hidden"], ["features"]),
        helper.make_node("MatMul", ["features", "w2"], ["y"]),
    ]
    x, y = (helper.make_tensor_value_info(name, code, ["N", size]) for name, size in (("x", 6), ("y", 3)))
    graph = helper.make_graph(
        nodes, "g", [x], [y], [numpy_helper.from_array(w, n) for n, w in weights.items()]
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)


def written(path, **options):
    onnx.save(proto(**options), path)
    return path


def with_lora(source):
    onward.manual_seed(0)
    return onward.load(source).add_lora(2)


def fit(model, out, epochs, **options):
    trainer = onward.Trainer(model, "cross_entropy", optim.Adam(0.01), target="portable")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The run has failed")
        trainer.fit(rows(40), epochs, 10, out=out, resume=out is not None, verbose=False, **options)
    return trainer


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    fit(with_lora(folder / "base.onnx"), folder / "run", 1)
    try:
        fit(with_lora(folder / "changed.onnx"), folder / "run", 2)
    except onward.OnwardError as error:
        (folder / f"refusal{current_world().global_rank}").write_text(str(error))
    resumed = fit(with_lora(folder / "base.onnx"), folder / "run", 2)
    assert_same_weights(resumed, fit(with_lora(folder / "base.onnx"), None, 2))
