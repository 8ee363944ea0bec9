"""Tiny models, and data as users keep it."""

import json
from pathlib import Path

import numpy as np
import onnx
from PIL import Image

from tests.frontend.imported.files_and_runs import model_from, normal

WORDS = [
    "the",
    "cat",
    "dog",
    "saw",
    "in",
    "anna",
    "rome",
    "new",
    "york",
    "##s",
    "?",
    *(f"w{n}" for n in range(24)),
]


def write_encoder(folder="encoder"):
    """A text encoder that averages nothing but real tokens, with a WordPiece tokenizer."""
    text = """g (int64[N, T] input_ids, int64[N, T] attention_mask) => (float[N, T, 16] hidden) {
        e = Gather(table, input_ids)  m = MatMul(e, mix)  hidden = Tanh(m)
    }"""
    Path(folder).mkdir()
    onnx.save(model_from(text, {"table": normal(40, 16), "mix": normal(16, 16) / 4}), f"{folder}/model.onnx")
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]"]
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}
    definition = {
        "version": "1.0",
        "added_tokens": [{"id": n, "content": token, **flags} for n, token in enumerate(special)],
        "normalizer": {"type": "Lowercase"},
        "pre_tokenizer": {"type": "Whitespace"},
        "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", 2], "sep": ["[SEP]", 3]},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": False},
        "model": {
            "type": "WordPiece",
            "unk_token": "[UNK]",
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": {token: n for n, token in enumerate([*special, *WORDS])},
        },
    }
    Path(folder, "tokenizer.json").write_text(json.dumps(definition))


def write_backbone(path="backbone.onnx", opset=17, end="Identity"):
    text = f"""g (float[N, 3, H, W] x) => (float[N, 7] y) {{
        a = Conv<pads = [1, 1, 1, 1]>(x, w1)  r = Relu(a)
        c = Conv<strides = [2, 2], pads = [1, 1, 1, 1]>(r, w2)  deep = Relu(c)
        g = GlobalAveragePool(deep)  f = Flatten(g)  z = Gemm(f, fc, b)  y = {end}(z)
    }}"""
    weights = {"w1": normal(8, 3, 3, 3) / 4, "w2": normal(8, 8, 3, 3) / 6, "fc": normal(8, 7), "b": normal(7)}
    onnx.save(model_from(text, weights, opset=opset), path)


def scene(seed, size=(24, 32)):
    """A red and a blue rectangle on noise, and the mask with their classes."""
    generator, mask = np.random.default_rng(seed), np.zeros(size, np.uint8)
    for kind in (1, 2):
        top, left = (generator.integers(side - 10) for side in size)
        mask[top : top + 10, left : left + 10] = kind
    colours = np.array([[90, 120, 90], [200, 30, 30], [30, 30, 200]])
    return (colours[mask] + generator.integers(30, size=(*size, 3))).astype(np.uint8), mask


def write_scenes(root="scenes", count=24, save=lambda mask, path: Image.fromarray(mask).save(path)):
    for name in ("images", "masks"):
        Path(root, name).mkdir(parents=True)
    for number in range(count):
        image, mask = scene(number)
        Image.fromarray(image).save(f"{root}/images/{number}.png")
        save(mask, f"{root}/masks/{number}.png")


def write_photos(root="photos", count=12):
    """Reddish and bluish photos of mixed sizes, in a folder for each class. Returns their paths."""
    paths, generator = [], np.random.default_rng(0)
    for number in range(2 * count):
        pixels = generator.integers(120, size=(*generator.integers(12, 60, 2), 3), dtype=np.uint8)
        pixels[..., 2 * (number % 2)] += 100
        paths.append(Path(root, ["red", "blue"][number % 2], f"{number}.png"))
        paths[-1].parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(paths[-1])
    return paths


def write_lines(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
