import numpy as np
import onnx
import pytest

import onward
from onward import nn, optim
from onward.frontend.nn.layers.dropout import dropout


class Probe(nn.Module):
    """Keeps the output of a layer on weights of 1, whose gradient is then the backward pass's mask."""

    def __init__(self, layer, shape):
        self.layer = layer
        self.weight = nn.Parameter(np.ones(shape, np.float32))
        self.seen = nn.Buffer(np.zeros(shape, np.float32))

    def forward(self, x):
        y = self.layer(self.weight * x)
        self.seen.assign(y)
        return y


def summed(output, target):
    return output.sum()


def outputs(layer, shape=(1, 1000), steps=1, **options):
    model = Probe(layer, shape)
    trainer = onward.Trainer(model, summed, optim.SGD(lr=0), **options)
    return [(trainer.step(np.ones(shape, np.float32)), model.seen.numpy())[1] for _ in range(steps)]


def test_masks_differ_by_step_by_seed_and_by_place_in_the_global_batch():
    first, second = outputs(nn.Dropout(0.5), steps=2)
    (reseeded,) = outputs(nn.Dropout(0.5), seed=1)
    same, next_row = outputs(nn.Dropout(0.5), steps=2, accumulate=2)
    assert set(np.unique(first)) == {0, 2}
    assert 0.9 < first.mean() < 1.1
    np.testing.assert_array_equal(same, first)
    for other in (second, reseeded, next_row):
        assert 0.42 < (other == first).mean() < 0.58


def test_the_backward_pass_has_the_mask_of_the_forward_pass():
    model = Probe(nn.Dropout(0.5), (1, 1000))
    onward.Trainer(model, summed, optim.SGD(lr=1)).step(np.ones((1, 1000), np.float32))
    np.testing.assert_array_equal(1 - model.weight.numpy(), model.seen.numpy())


def test_two_layers_have_masks_of_their_own():
    (y,) = outputs(nn.Sequential(nn.Dropout(0.5), nn.Dropout(0.5)))
    assert 0.2 < (y > 0).mean() < 0.3


def test_dropout2d_drops_whole_channels():
    (y,) = outputs(nn.Dropout2d(0.75), (8, 50, 2, 3))
    assert (y == y[:, :, :1, :1]).all()
    assert set(np.unique(y)) == {0, 4}
    assert 0.15 < (y > 0).mean() < 0.35


@pytest.mark.parametrize("p", [0, 1])
def test_the_ends_of_the_range(p):
    np.testing.assert_array_equal(outputs(nn.Dropout(p))[0], np.full((1, 1000), 1 - p))


def test_a_frozen_layer_drops_nothing():
    assert (outputs(nn.Dropout(0.5).freeze())[0] == 1).all()


def network():
    onward.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 40), nn.Dropout(0.5), nn.Linear(40, 3))


def batch(rows):
    rng = np.random.default_rng(0)
    return rng.standard_normal((rows, 5)).astype(np.float32), rng.integers(0, 3, rows)


def assert_same_weights(a, b):
    for name, array in a.state_dict().items():
        np.testing.assert_allclose(b.state_dict()[name], array, atol=1e-6, err_msg=name)


def test_uneven_parts_end_on_the_weights_of_the_whole_batch():
    (x, y), whole, parts = batch(7), network(), network()
    one = onward.Trainer(whole, "cross_entropy", optim.SGD(lr=0.5))
    two = onward.Trainer(parts, "cross_entropy", optim.SGD(lr=0.5), accumulate=2)
    for _ in range(3):
        one.step(x, y)
        two.step(x[:4], y[:4])
        two.step(x[4:], y[4:])
    assert_same_weights(whole, parts)


def test_masks_repeat_after_a_resume(tmp_path):
    def fit(model, epochs, **options):
        trainer = onward.Trainer(model, "cross_entropy", optim.SGD(lr=0.5))
        trainer.fit(batch(16), epochs, 8, verbose=False, **options)
        return model

    fit(network(), 1, out=tmp_path)
    assert_same_weights(fit(network(), 2), fit(network(), 2, out=tmp_path, resume=True))


def test_inference_and_export_drop_nothing(tmp_path):
    x, model = batch(4)[0], nn.Sequential(nn.Dropout(0.5), nn.ReLU())
    np.testing.assert_array_equal(model(x), np.maximum(x, 0))
    onward.export(model, tmp_path / "model.onnx")
    assert [node.op_type for node in onnx.load(tmp_path / "model.onnx").graph.node] == ["Relu"]


@pytest.mark.parametrize("p", [-0.1, 1.5, float("nan")])
def test_a_probability_out_of_range_is_refused(p):
    with pytest.raises(onward.OnwardError, match="between 0 and 1"):
        nn.Dropout(p)


def test_a_batch_axis_out_of_range_is_refused():
    with pytest.raises(onward.OnwardError, match="no batch axis 2"):
        outputs(lambda x: dropout(x, 0.5, batch_axis=2))
