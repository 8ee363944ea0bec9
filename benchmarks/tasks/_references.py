"""What the PyTorch recipes share."""

import json
import re
import shutil

import numpy as np
import safetensors.torch
import torch
from huggingface_hub import hf_hub_download
from PIL import Image
from torch.nn import functional

from benchmarks import pretrained
from benchmarks.pretrained import MEAN, STD
from benchmarks.twins import ResNet
from examples.minilm_imdb import read_reviews
from onward.data import DataInfo

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def write_resnet(folder):
    """As it comes from the hub, with the configuration that says how to scale its pixels."""
    pretrained.resnet(folder)
    shutil.copyfile(hf_hub_download("timm/resnet18.a1_in1k", "config.json"), folder / "config.json")


def resnet():
    module = ResNet(DataInfo("image", (3, 224, 224), 1000))
    module.load_state_dict(
        safetensors.torch.load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    )
    module.input = torch.nn.Identity()
    return module


def read_images(paths):
    pixels = torch.tensor(np.stack([np.asarray(Image.open(path)) for path in paths])) / 255
    return ((pixels - torch.tensor(MEAN)) / torch.tensor(STD)).permute(0, 3, 1, 2)


def shifted(*batches, reach=4):
    """The usual random crop after padding, alike for images and their masks."""
    top, left = torch.randint(2 * reach + 1, (2,)).tolist()
    height, width = batches[0].shape[-2:]
    return [functional.pad(x, [reach] * 4)[..., top : top + height, left : left + width] for x in batches]


def train(module, loss_of, rows, *, lr, epochs, batch_size):
    """AdamW with warm-up, cosine decay and clipping. `loss_of` takes the indices of a batch."""
    optimizer = torch.optim.AdamW(module.parameters(), lr)
    updates = epochs * -(-rows // batch_size)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, lr, updates, pct_start=0.1, cycle_momentum=False
    )
    module.train()
    for _ in range(epochs):
        for chosen in torch.randperm(rows).split(batch_size):
            optimizer.zero_grad()
            loss_of(chosen).backward()
            torch.nn.utils.clip_grad_norm_(module.parameters(), 1)
            optimizer.step()
            schedule.step()
    module.eval()


def reviews_in_sentences(data_dir, split):
    """Each review's sentences of 6 to 30 words, in a fixed random order of the reviews."""
    reviews = read_reviews(data_dir / "imdb/aclImdb_v1.tar.gz")[split]
    for index in np.random.default_rng(0).permutation(len(reviews)):
        sentences = re.split(r"(?<=[.!?])\s+", reviews[index][0].replace("<br />", " "))
        yield [sentence for sentence in sentences if 6 <= len(sentence.split()) <= 30]


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def read_lines(path):
    return list(map(json.loads, path.read_text().splitlines()))
