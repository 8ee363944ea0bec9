import numpy as np
import onnx
import pytest
import torch

import onward
from onward import nn
from onward.ir.ort import run_once


@pytest.mark.parametrize("kind", ["AvgPool2d", "MaxPool2d"])
@pytest.mark.parametrize(("window", "size"), [((1, 3, 0), (6, 6)), ((2, 2, 1), (5, 4)), ((2, 3, 0), (6, 7))])
def test_a_window_that_is_dropped_is_not_counted_by_shape_inference(kind, window, size, tmp_path):
    x = np.random.default_rng(0).standard_normal((2, 3, *size), np.float32)
    onward.export(getattr(nn, kind)(*window, ceil_mode=True), tmp_path / "pool.onnx", example=x)
    model = onnx.load(tmp_path / "pool.onnx")
    onnx.checker.check_model(model, full_check=True)
    expected = getattr(torch.nn, kind)(*window, ceil_mode=True)(torch.tensor(x))
    np.testing.assert_allclose(run_once(model, {"x": x})[0], expected, atol=1e-6)
