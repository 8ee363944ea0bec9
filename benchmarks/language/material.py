"""SmolLM2-135M-Instruct as onnxruntime-genai's builder writes it, and IMDB's reviews as chats."""

import json
import subprocess
import sys

import numpy as np
from huggingface_hub import hf_hub_download

from examples.minilm_imdb import read_reviews
from onward.data.tokenizer import Tokenizer

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILES = "config generation_config special_tokens_map tokenizer tokenizer_config"
ANSWERS = "Thumbs down.", "Thumbs up."
TEMPLATE_TOKENS = 39  # what the template, "Review:" and an answer add


def download(folder):
    for name in ("model.safetensors", *(f"{stem}.json" for stem in FILES.split())):
        hf_hub_download(REPOSITORY, name, local_dir=folder)


def build(folder, source, precision):
    builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-e", "cpu", "-p", precision]
    subprocess.run(
        [*builder, "-i", source, "-o", folder, "-c", folder / "cache"], check=True, capture_output=True
    )


def write_chats(path, data_dir, source, count, lengths=(60, 220), split="train"):
    """Each review is cut to its last tokens, so that the chats' lengths are spread evenly."""
    reviews, generator = read_reviews(data_dir / "imdb/aclImdb_v1.tar.gz")[split], np.random.default_rng(0)
    tokenizer = Tokenizer.read(source, 8)
    with path.open("w") as file:
        drawn = (reviews[index] for index in generator.permutation(len(reviews)))
        for length in generator.integers(lengths[0], lengths[1] + 1, count) - TEMPLATE_TOKENS:
            ids = []
            while len(ids) < length:
                text, label = next(drawn)
                ids = (ids if length > 1000 else []) + tokenizer.pieces([text])[0]
            turns = (
                ("user", f"Review: {tokenizer.decode(ids[-length:]).strip()}"),
                ("assistant", ANSWERS[label]),
            )
            print(
                json.dumps({"messages": [{"role": role, "content": said} for role, said in turns]}), file=file
            )
