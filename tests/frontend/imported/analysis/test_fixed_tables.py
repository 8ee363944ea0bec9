"""Tables and filters that a formula made stay constant. Learned and fresh weights never do."""

import numpy as np
import pytest

import onward
from tests.frontend.imported.files_and_runs import (
    close,
    exported,
    initializers,
    model_from,
    moved,
    normal,
    roles,
    train,
)

SOBEL = np.outer([1, 2, 1], [-1, 0, 1])
BELL = np.exp(-((np.arange(5) - 2) ** 2) / 3)
TENT = 1 - np.abs(np.arange(4) - 1.5) / 2
YCBCR = np.array([[0.299, 0.587, 0.114], [-0.1687, -0.3313, 0.5], [0.5, -0.4187, -0.0813]])


def waves(wave, length, size=None):
    return wave(
        2 * np.pi * np.arange((size or length) // 2 + 1)[:, None] * np.arange(length) / (size or length)
    )


def mel(bands=20, bins=129):
    edges = 700 * (np.geomspace(1, 1 + 8000 / 700, bands + 2)[:, None] - 1)
    hertz = np.linspace(0, 8000, bins)
    rising, falling = (
        (hertz - edges[:-2]) / np.diff(edges, axis=0)[:-1],
        (edges[2:] - hertz) / np.diff(edges, axis=0)[1:],
    )
    return np.maximum(np.minimum(rising, falling), 0) * 2 / (edges[2:] - edges[:-2])


def per_channel(kernel, channels=4):
    return np.tile(kernel, (channels, 1, *[1] * kernel.ndim))


def diagonal(kernel, channels=3):
    return np.eye(channels)[:, :, None, None] * kernel


def grid(height, width):
    return np.stack(np.meshgrid((np.arange(width) + 0.5) / width, (np.arange(height) + 0.5) / height), -1)


def role_of(op, tensor, name="layer.weight"):
    model = model_from(
        f'g (float[] x) => (float[] y) {{ h = MatMul(x, w) t = Tanh(h) y = {op}(t, "{name}") }}',
        {"w": normal(6, 6), name: np.asarray(tensor, np.float32)},
    )
    return {weight.name: weight.verdict.role for weight in onward.load(model)._file.weights}[name]


FIXED = {
    "bins": ("Conv", np.arange(16).reshape(1, 16, 1, 1)),
    "bins as a vector": ("MatMul", np.linspace(-1, 1, 51)),
    "bins as a column": ("MatMul", np.arange(8)[:, None]),
    "sobel": ("Conv", np.stack([SOBEL, SOBEL.T])[:, None] / 8),
    "laplacian": ("Conv", per_channel(np.array([[0, 1, 0], [1, -4, 1], [0, 1, 0]]))),
    "gaussian": ("Conv", per_channel(np.outer(BELL, BELL) / BELL.sum() ** 2)),
    "gaussian without groups": ("Conv", diagonal(np.outer(BELL, BELL))),
    "box": ("Conv", per_channel(np.full((3, 3), 1 / 9))),
    "bilinear": ("ConvTranspose", diagonal(np.outer(TENT, TENT))),
    "haar": ("Conv", np.array([[[1, 1]], [[1, -1]]]) / np.sqrt(2)),
    "daubechies": ("Conv", per_channel(np.array([0.483, 0.8365, 0.2241, -0.1294]))),
    "pre-emphasis": ("Conv", [[[-0.97, 1]]]),
    "stft": ("Conv", (np.vstack([waves(np.cos, 64), waves(np.sin, 64)]) * np.hanning(65)[:-1])[:, None]),
    "stft in half precision": ("Conv", (waves(np.sin, 400) * np.blackman(401)[:-1]).astype("f2")[:, None]),
    "stft with a symmetric window": ("Conv", (waves(np.cos, 32) * np.hanning(32))[:, None]),
    "padded stft": ("Conv", (waves(np.sin, 400, 512) * np.hamming(400))[:, None]),
    "dft": ("MatMul", waves(np.cos, 16).T),
    "dct": ("MatMul", np.cos(np.pi * (np.arange(40)[:, None] + 0.5) * np.arange(13) / 40)),
    "mel": ("MatMul", mel().T),
    "mel as a convolution": ("Conv", mel()[:, :, None]),
    "permutation": ("MatMul", np.eye(6)[[2, 0, 1, 5, 3, 4]]),
    "rgb to bgr": ("Conv", np.eye(3)[::-1, :, None, None]),
    "space to depth": ("Conv", np.eye(12).reshape(12, 3, 2, 2)),
    "grey": ("Conv", np.reshape([0.2989, 0.587, 0.114], (1, 3, 1, 1))),
    "ycbcr": ("MatMul", YCBCR.T),
    "back to rgb": ("Conv", np.linalg.inv(YCBCR)[:, :, None, None]),
    "grid": ("Add", grid(5, 7)),
    "priors": ("Add", grid(6, 6).reshape(-1, 2).repeat(3, axis=0)),
    "anchors": ("Mul", np.reshape([10, 13, 16, 30, 33, 23], (1, 3, 1, 1, 2))),
    "window": ("Mul", np.hanning(33)[:-1]),
}
LEARNED = {
    "zeros": ("Conv", np.zeros((4, 4, 3, 3))),
    "ones": ("Conv", np.ones((4, 1, 3, 3))),
    "a fill": ("Conv", np.full((4, 4, 3, 3), 1 / 9)),
    "a filled matrix": ("MatMul", np.full((3, 3), 1 / 3)),
    "an even blend of three": ("MatMul", np.full((3, 1), 1 / 3)),
    "dirac": ("Conv", diagonal(np.pad([[1]], 1))),
    "dirac for each channel": ("Conv", per_channel(np.pad([[1]], 1))),
    "a widening identity": ("MatMul", np.eye(4, 8)),
    "a narrowing identity": ("MatMul", np.eye(8, 4)),
    "a padded pointwise layer": ("Conv", np.pad(normal(4, 4, 1, 1), [(0, 0), (0, 0), (1, 1), (1, 1)])),
    "inflated": ("Conv", normal(4, 4, 1).repeat(3, axis=2)),
    "icnr": ("Conv", normal(3, 8, 3, 3).repeat(4, axis=0)),
    "ternary": ("Conv", normal(8, 1, 3, 3).round().clip(-1, 1)),
    "binary": ("MatMul", np.sign(normal(16, 16))),
    "pruned": ("MatMul", normal(32, 32) * (normal(32, 32, seed=1) > 1.5)),
    "not negative": ("MatMul", np.maximum(normal(8, 8), 0)),
    "causal": ("MatMul", np.tril(np.abs(normal(8, 8)))),
    "a table of classes": ("MatMul", np.eye(3)[np.arange(9) % 3]),
    "a rounded position table": ("Add", (normal(1, 8, 16) * 2).round() / 7),
    "a scale that starts as a ramp": ("Mul", np.arange(32) / 32),
}


@pytest.mark.parametrize("name", FIXED)
def test_fixed(name):
    op, tensor = FIXED[name]
    assert role_of(op, tensor, "t0" if op in ("Add", "Mul") else "layer.weight") == "constant"


@pytest.mark.parametrize("name", LEARNED)
def test_learned_or_fresh(name):
    assert role_of(*LEARNED[name], "t0") == "parameter"


def test_no_random_draw_looks_like_a_formula():
    for op, tensor in FIXED.values():
        for seed in range(3):
            drawn = normal(*np.shape(tensor), seed=seed)
            assert {role_of(op, each, "t0") for each in (drawn, np.abs(drawn))} == {"parameter"}


def test_an_identity_is_constant_only_by_its_name_and_takes_its_offset_along():
    def shift(layer):
        text = f"""g (float[N, 3, 2, 2] x) => (float[N, 3, 2, 2] y) {{
            y = Conv(x, "{layer}.weight", "{layer}.bias") }}"""
        weights = {f"{layer}.weight": diagonal(1).astype(np.float32), f"{layer}.bias": normal(3)}
        return set(roles(model_from(text, weights)).values())

    assert shift("sub_mean") == {"constant"}
    assert shift("mix") == {"parameter"}


BINS = np.arange(16, dtype=np.float32).reshape(1, 16, 1, 1)
X, Y = normal(8, 3, 2, 2), np.abs(normal(8, 1, 2, 2))


def detector():
    return model_from(
        """g (float[N, 3, 2, 2] x) => (float[N, 1, 2, 2] y) {
            h = Conv(x, "box.weight") p = Softmax<axis = 1>(h) y = Conv(p, "dfl.conv.weight") }""",
        {"box.weight": normal(16, 3, 1, 1), "dfl.conv.weight": BINS},
    )


def test_the_bins_of_a_detector_train_only_on_purpose(tmp_path):
    model = onward.load(detector())
    assert list(dict(model.named_parameters())) == ["box.weight"]
    assert moved(model.freeze().unfreeze().unfreeze("*.weight"), X, Y, "mse") == {"box.weight"}
    assert np.array_equal(initializers(exported(model, tmp_path))["dfl.conv.weight"], BINS)
    assert moved(model.freeze("dfl").train_only("dfl"), X, Y, "mse") == {"dfl.conv.weight"}


def test_weights_that_were_saved_while_it_trained_still_load():
    trained, model = onward.load(detector()).unfreeze("dfl"), onward.load(detector())
    train(trained, X, Y, "mse", lr=1e-3)
    model.load_state_dict(trained.state_dict())
    close(model(X), trained(X))
    close(model.unfreeze("dfl")(X), trained(X))


def fit(model, out, epochs):
    trainer = onward.Trainer(model, "mse", onward.optim.SGD(lr=1e-3, momentum=0.9))
    trainer.fit((X, Y), epochs, out=out, resume=True, verbose=False)
    return model.state_dict()


def test_a_run_in_which_it_trained_resumes_and_keeps_it_from_then_on(tmp_path):
    before = fit(onward.load(detector()).unfreeze("dfl"), tmp_path, 1)
    after = fit(onward.load(detector()), tmp_path, 2)
    assert not np.array_equal(before["dfl.conv.weight"], BINS)
    assert np.array_equal(after["dfl.conv.weight"], before["dfl.conv.weight"])
    assert not np.array_equal(after["box.weight"], before["box.weight"])


def test_a_run_with_adapters_on_it_says_how_to_resume(tmp_path):
    file = model_from(
        """g (float[N, 3, 2, 2] x) => (float[N, 1, 2, 2] y) {
            h = Conv(x, ycbcr) p = Conv(h, k) y = ReduceMean(p, channels) }""",
        {"ycbcr": YCBCR[:, :, None, None].astype(np.float32), "k": normal(4, 3, 1, 1), "channels": [1]},
    )
    before = fit(onward.load(file).unfreeze("ycbcr").add_lora(1), tmp_path, 1)
    with pytest.raises(onward.OnwardError, match=r"adapters on 'ycbcr'.*--unfreeze"):
        fit(onward.load(file).add_lora(1), tmp_path, 2)
    after = fit(onward.load(file).unfreeze("ycbcr").add_lora(1), tmp_path, 2)
    assert not np.array_equal(after["ycbcr"], before["ycbcr"])
