"""The test accuracy of `onward train FILE DATA --classes N`, beside recipes that are set by hand.

None augments its photos. The hand-set recipes are told the right input convention. All run with the first
seed, and the best of them with the others too. Finished runs are kept, so an interrupted comparison goes on.
"""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import pretrained

IMAGENET = f"--mean {','.join(map(str, pretrained.MEAN))} --std {','.join(map(str, pretrained.STD))}"
HEAD_ALONE = "--freeze * --optimizer adamw --lr 1e-2"
# Each is a way to write it, and its number of classes.
DATA = {
    "photos": (partial(pretrained.photos, classes=5, each=64), 5),
    "many-photos": (partial(pretrained.photos, classes=10, each=300), 10),
    "reviews": (partial(pretrained.reviews, count=400), 2),
    "many-reviews": (partial(pretrained.reviews, count=2000), 2),
}


def in_full(head, *rates, more=""):
    schedule = "--schedule cosine --warmup 10 --clip-norm 1"
    return [
        f"--optimizer adamw --lr {rate} --group {head}:lr=1e-2 {schedule} {more}".strip() for rate in rates
    ]


class Model(NamedTuple):
    write: Any
    data: str
    flags: str  # that every hand-set recipe gets
    recipes: list[str]


_FOLDED = in_full("fc", "2e-5", "6e-5", "2e-4")
_UNFOLDED = [*in_full("fc", "3e-4", "1e-3"), *in_full("fc", "1e-4", "3e-4", more="--freeze *running_*")]
MODELS = {
    "resnet": Model(pretrained.resnet, "photos", IMAGENET, _FOLDED),
    "resnet-unfolded": Model(partial(pretrained.resnet, folded=False), "photos", IMAGENET, _UNFOLDED),
    "resnet-bytes": Model(partial(pretrained.resnet, takes_bytes=True), "photos", "--std 1/255", _FOLDED),
    "dinov2": Model(pretrained.dinov2, "photos", IMAGENET, in_full("head", "1e-5", "3e-5")),
    "minilm": Model(pretrained.minilm, "reviews", "--epochs 3", in_full("head", "5e-5", "1.5e-4")),
}


def written(folder, write):
    if not folder.exists():
        scratch = Path(tempfile.mkdtemp(dir=folder.parent))
        write(scratch)
        scratch.rename(folder)
    return folder


def accuracy(options, name, data, flags, seed):
    record = options.out / f"{name} {data} {flags.replace('/', ' over ').replace('*', '@')} {seed}.json"
    if not record.exists():
        write, classes = DATA[data]
        model = written(options.out / name, MODELS[name].write) / "model.onnx"
        rows = written(options.out / data, partial(write, data_dir=options.data_dir))
        (train,), (test,) = rows.glob("train*"), rows.glob("test*")
        run, threads = Path(tempfile.mkdtemp(dir=options.out)), ["--threads", options.threads]
        onward(
            "train",
            model,
            train,
            "--classes",
            classes,
            "--seed",
            seed,
            "-o",
            run,
            *threads,
            "--no-augment",
            *flags.split(),
        )
        record.write_text(onward("eval", run, test, "--json", *threads))
        shutil.rmtree(run)
    found = json.loads(record.read_text())["accuracy"]
    print(f"{name} on {data}, seed {seed}: {found:.1%} with {flags or 'no flags'}", flush=True)
    return found


def onward(*arguments):
    done = subprocess.run(
        [sys.executable, "-m", "onward", *map(str, arguments)], capture_output=True, text=True
    )
    if done.returncode:
        raise SystemExit(done.stderr)
    return done.stdout


def compare(options, name):
    model = MODELS[name]
    data, recipes = (f"many-{model.data}", []) if options.many else (model.data, model.recipes)
    run, seeds = partial(accuracy, options, name, data), range(options.seeds)
    default = [run("", seed) for seed in seeds]
    first = {flags: run(f"{flags} {model.flags} --bs 32", 0) for flags in (HEAD_ALONE, *recipes)}
    best = max(first, key=first.get)
    by_hand = [first[best], *(run(f"{best} {model.flags} --bs 32", seed) for seed in seeds[1:])]
    return f"| {name} | {data} | {shown(default)} | {shown(by_hand)} | {first[HEAD_ALONE]:.1%} | `{best}` |"


def shown(scores):
    return f"{statistics.mean(scores):.1%} ({min(scores):.1%} to {max(scores):.1%})"


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fine_tuning", description=__doc__)
    parser.add_argument(
        "data_dir", type=Path, help="holds cifar10/ and imdb/, each with its official archive"
    )
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--many", action="store_true", help="thousands of rows, against the head alone")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--out", type=Path, default="runs/fine-tuning")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    rows = [compare(options, name) for name in options.models]
    print("| Model | Data | No flags | Best by hand | Head alone | The best's flags |", *rows, sep="\n")


if __name__ == "__main__":
    main()
