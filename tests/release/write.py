"""Writes what a user of one release would have stored, and what that release made of it.

    PYTHONPATH=CHECKOUT_OF_THE_RELEASE python tests/release/write.py tests/release/COMMIT

All data is made up. A release's folder is written once and never changed.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import offered
import onnx
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

import onward
from onward import nn, optim

# For each run, its model and data, and its flags.
RUNS = {
    "table": ("mlp", "plants.csv", "--label kind --drop height --val-split 0.25 --keep-best"),
    "regression": ("mlp", "plants.csv", "--label height --optimizer rmsprop --schedule step --step-size 1"),
    "text": ("lstm", "reviews.csv", "--optimizer sgd --lr 0.5 --momentum 0 --max-length 8"),
    "tokenizer": ("encoder.onnx", "reviews.csv", "--classes 2 --tokenizer tokenizer.json --max-length 8"),
    "image": ("convnet.onnx", "photos", "--classes 3 --mean 0.5,0.4,0.3 --std 0.25 --batch-size 8"),
    "defaults": ("convnet.onnx", "photos", "--classes 3"),
    "lora": ("convnet.onnx", "photos", "--classes 3 --lora 2 --optimizer adamw --lr 0.01 --batch-size 8"),
    "ranks": ("convnet.onnx", "photos", "--classes 3 --batch-size 4 --workers 2 --dist-option sparseTopK"),
}
EPOCHS = 2
random = np.random.default_rng(0)


class ConvNet(nn.Module):
    def __init__(self):
        self.conv1, self.norm, self.conv2 = nn.Conv2d(3, 12, 3), nn.BatchNorm2d(12), nn.Conv2d(12, 16, 3)
        self.drop, self.out = nn.Dropout(0.1), nn.Linear(16, 4)

    def forward(self, x):
        return self.out(self.drop(self.conv2(self.norm(self.conv1(x)).relu()).relu().mean((2, 3))))


class Encoder(nn.Module):
    def __init__(self, words):
        self.embedding, self.mix = nn.Embedding(words, 16), nn.Linear(16, 16)

    def forward(self, input_ids, attention_mask):
        return self.mix(self.embedding(input_ids)).tanh() * attention_mask.unsqueeze(-1).float()


def stripes(labels):
    """8 by 8 images in 0..1, whose class is the colour that has stripes."""
    images = random.random((len(labels), 3, 8, 8), np.float32) / 2
    images[np.arange(len(labels)), labels % 3, ::2] += 0.5
    return images


def write_sources():
    lines = ["width,soil,sown,batch,height,kind"]
    for row in range(48):
        width, kind = random.normal(3 + row % 3), ("fern", "moss", "reed")[row % 3]
        soil, sown = random.choice(["clay", "sand", "peat"]), f"2024-0{1 + row % 4}-15"
        batch = random.choice(["01", "1", "2"])
        lines.append(f"{width:.2f},{soil},{sown},{batch},{100 + 20 * width + random.normal():.1f},{kind}")
    Path("plants.csv").write_text("\n".join(lines) + "\n")

    moods = {"good": ["fine", "great", "moving"], "bad": ["dull", "poor", "slow"]}
    nouns = ["plot", "cast", "score", "ending"]
    reviews = [
        f"a {random.choice(words)} film with a {random.choice(words)} {random.choice(nouns)},{mood}"
        for mood, words in [*moods.items()] * 16
    ]
    Path("reviews.csv").write_text("\n".join(["review,label", *reviews]) + "\n")
    words = ["[PAD]", "[UNK]", "a", "film", "with", *nouns, *moods["good"], *moods["bad"]]
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save("tokenizer.json", pretty=False)
    onward.manual_seed(0)
    onward.export(Encoder(len(words)), "encoder.onnx", example=(np.ones((2, 8), np.int64),) * 2)

    for number, image in enumerate(stripes(np.arange(18))):
        folder = Path("photos", ("red", "green", "blue")[number % 3])
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray((image.transpose(1, 2, 0) * 255).astype(np.uint8)).save(folder / f"{number}.png")
    net, labels = ConvNet(), np.arange(256) % 3
    onward.Trainer(net, "cross_entropy", optim.Adam(0.02)).fit((stripes(labels), labels), 20, verbose=False)
    onward.export(net, "convnet.onnx")
    onnx.checker.check_model("convnet.onnx")


def command(text):
    done = subprocess.run([sys.executable, "-m", "onward", *text.split()], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def write_run(name, model, data, flags):
    train = f"train {model} {data} {flags}"
    command(f"{train} --epochs {EPOCHS} --out trained/{name}")
    shutil.rmtree(min(Path("trained", name, "checkpoint").iterdir()))  # the older of two
    Path("trained", name, ".lock").unlink(missing_ok=True)
    shutil.copytree(f"trained/{name}", "resumed")
    command(f"{train} --epochs {EPOCHS + 1} --out resumed --resume")
    command(f"predict trained/{name} {data} --raw --out trained/{name}.npy")
    command(f"predict resumed {data} --raw --out trained/{name}.resumed.npy")
    last = json.loads(Path("resumed/metrics.jsonl").read_text().splitlines()[-1])
    shutil.rmtree("resumed")
    answers = command(f"predict trained/{name} {data}")
    return {"train": train, "data": data, "epochs": EPOCHS, "answers": answers, "next_epoch": last}


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    os.chdir(sys.argv[1])
    os.environ["ONWARD_TARGET"] = "portable"
    write_sources()
    runs = {name: write_run(name, *parts) for name, parts in RUNS.items()}
    Path("runs.json").write_text(json.dumps(runs, indent=1) + "\n")
    command("compile convnet.onnx photos --classes 3 --optimizer adam --batch-size 18 --out step")
    for name, listing in {"names": offered.public_names(), "flags": offered.flags()}.items():
        lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in listing.items())
        Path(f"{name}.json").write_text(f"{{\n{lines}\n}}\n")
