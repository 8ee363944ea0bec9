"""Heads for each token or pixel, checked in stock ONNX Runtime."""

import numpy as np
import pytest

import onward
from onward import optim
from onward.errors import OnwardError
from tests.frontend.imported.files_and_runs import close, exported, model_from, moved, normal, run

IDS = np.random.default_rng(0).integers(0, 12, (64, 5))
ENCODER = "e = Gather(table, ids) m = MatMul(e, mix) hidden = Tanh(m)"
TOKEN_WEIGHTS = {"table": normal(12, 16), "mix": normal(16, 16), "w": normal(16, 9), "b": normal(9)}
TEXT_MODELS = {
    "encoder": ("N, T, 16", "y = Identity(hidden)"),
    "tagger": ("N, T, 9", "z = MatMul(hidden, w) y = Add(z, b)"),
    "classifier": ("N, 9", "p = ReduceMean<axes = [1], keepdims = 0>(hidden) y = Gemm(p, w, b)"),
}
STEM = """a = Conv<strides = [2, 2], pads = [1, 1, 1, 1]>(x, w1) r = Relu(a)
    c = Conv<strides = [2, 2], pads = [1, 1, 1, 1]>(r, w2) deep = Relu(c)"""
POOLED = "g = GlobalAveragePool(deep) f = Flatten(g) y = MatMul(f, fc)"
PATCHES = """p = Conv<strides = [8, 8]>(x, patch) q = Reshape(p, flat) t = Transpose<perm = [0, 2, 1]>(q)
    first = ReduceMean<axes = [1]>(t) all = Concat<axis = 1>(first, t) y = MatMul(all, mix)"""
IMAGE_WEIGHTS = {
    **{"w1": normal(6, 3, 3, 3), "w2": normal(8, 6, 3, 3), "fc": normal(8, 7), "flat": [0, 8, -1]},
    **{"patch": normal(8, 3, 8, 8), "mix": normal(8, 8), "w3": normal(7, 8, 3, 3), "up": normal(8, 7, 2, 2)},
}


def text_model(kind):
    shape, end = TEXT_MODELS[kind]
    return model_from(
        f"m (int64[N, T] ids) => (float[{shape}] y) {{{ENCODER} {end}}}", TOKEN_WEIGHTS, opset=17
    )


def image_model(nodes, output, given="float[N, 3, H, W] x", opset=17):
    used = {name: weight for name, weight in IMAGE_WEIGHTS.items() if f" {name})" in nodes}
    return model_from(f"m ({given}) => (float[{output}] y) {{{nodes}}}", used, opset=opset)


@pytest.mark.parametrize("kind", TEXT_MODELS)
def test_a_head_for_tokens_reads_the_last_hidden_state(tmp_path, kind):
    model = onward.load(text_model(kind)).new_head(3, per="token")
    state = model.state_dict()
    weight, bias = (
        state[name] for name in (("w", "b") if kind == "tagger" else ("head.weight", "head.bias"))
    )
    expected = np.tanh(state["table"][IDS] @ state["mix"]) @ weight + bias
    close(run(exported(model, tmp_path), IDS)[0], expected)


def test_the_recipe_fits_a_head_for_tokens_and_skips_ignored_ones(capsys):
    tags = np.where(IDS == 0, -100, IDS % 3)
    model = onward.load(text_model("encoder")).new_head(3, per="token")
    trainer = onward.Trainer(model, "cross_entropy", optim.FineTune(lr=1e-9), target="portable")
    trainer.fit((IDS, tags), epochs=1)
    assert f"{(IDS > 0).sum()} training tokens: 100.0%" in capsys.readouterr().out
    assert trainer.evaluate((IDS, tags)).accuracy == 1


@pytest.mark.parametrize(
    ("nodes", "output", "opset"),
    [(f"{STEM} {POOLED}", "N, 7", 17), (f"{STEM} {POOLED}", "N, 7", 9), (PATCHES, "N, T, 8", 17)],
    ids=["classifier", "old classifier", "transformer"],
)
def test_a_backbone_gets_a_decoder_for_images_of_any_size(tmp_path, nodes, output, opset):
    model = onward.load(image_model(nodes, output, opset=opset)).new_head(4, per="pixel")
    x = normal(2, 3, 19, 26)
    changed = moved(model, x, (x[:, 0] > 0).astype(int))
    assert changed == model.state_dict().keys() and "fc" not in changed
    (logits,) = run(exported(model, tmp_path), x)
    assert logits.shape == (2, 4, 19, 26)
    close(logits, model(x), 1e-4)


def test_a_decoder_on_a_file_with_channels_last_and_a_fixed_batch(tmp_path):
    nodes = f"x = Transpose<perm = [0, 3, 1, 2]>(image) {STEM} {POOLED}"
    model = onward.load(image_model(nodes, "1, 7", "float[1, 12, 16, 3] image")).new_head(2, per="pixel")
    x = normal(3, 12, 16, 3)
    close(run(exported(model, tmp_path), x[2:])[0], model(x)[2:], 1e-4)
    assert model(x).shape == (3, 2, 12, 16)


@pytest.mark.parametrize(
    ("end", "name", "side"),
    [
        ("y = Conv<pads = [1, 1, 1, 1]>(deep, w3)", "w3", 4),
        ("y = ConvTranspose<strides = [2, 2]>(deep, up)", "up", 8),
    ],
)
def test_the_last_convolution_of_a_segmentation_file_is_replaced(tmp_path, end, name, side):
    model = onward.load(image_model(f"{STEM} {end}", "N, 7, h, w")).new_head(2, per="pixel")
    assert model.state_dict().keys() == {"w1", "w2", name}
    assert run(exported(model, tmp_path), normal(1, 3, 16, 16))[0].shape == (1, 2, side, side)


def test_a_head_of_logits_drops_the_softmax():
    model = onward.load(image_model(f"{STEM} {POOLED.replace('y =', 'z =')} y = Softmax(z)", "N, 7"))
    assert model.new_head(5, logits=True)(normal(2, 3, 8, 8)).min() < 0


def test_a_text_model_gets_no_head_for_pixels():
    with pytest.raises(OnwardError, match="one batch of images, not 'ids'"):
        onward.load(text_model("encoder")).new_head(2, per="pixel")
