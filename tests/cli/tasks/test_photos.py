"""Images that a table lists, several labels in a cell, augmentation, and the report's examples."""

import json
from pathlib import Path

import numpy as np
import pytest

from onward.data import batches, load_dataset
from onward.data.augment import PhotoAugmentation
from tests.cli.results import metrics, table
from tests.cli.tasks.material import write_backbone, write_lines, write_photos


def test_a_table_of_paths_reads_as_the_folders_do(onward, refusal):
    paths = write_photos()
    rows = [f"{path.parent.name},{n},{str(path).replace('/', chr(92))}" for n, path in enumerate(paths)]
    Path("list.csv").write_text("\n".join(["label,size,file", *rows]))
    onward("train cnn list.csv --out run")
    scores = [json.loads(onward("eval run --json", data).out) for data in ("list.csv", "photos")]
    assert scores[0] == pytest.approx(scores[1], rel=1e-4)
    assert [row["label"] for row in table(onward("predict run list.csv").out)] == ["red", "blue"] * 12
    paths[2].unlink()
    assert "Line 4, column 'file', names" in refusal("train cnn list.csv")


@pytest.mark.parametrize("form", [";", "|", "json", "python", " "])
def test_a_cell_may_list_several_labels(onward, refusal, form):
    sets = [[], ["warm"], ["large"], ["warm", "large"]] * 8
    rows = [{"a": int("warm" in each), "b": int("large" in each), "labels": each} for each in sets]
    if form == "json":
        write_lines(name := "rows.jsonl", rows)
    else:
        cells = (repr(each) if form == "python" else form.join(each) for each in sets)
        lines = (f'{row["a"]},{row["b"]},"{cell}"' for row, cell in zip(rows, cells, strict=True))
        Path(name := "rows.csv").write_text("\n".join(["a,b,labels", *lines]))
    task = "--task multilabel" if form in ("python", " ") else ""
    assert "multilabel" in onward("train mlp", name, task, "--val", name, "--out run").out
    assert metrics("run")[-1]["val_f1"] == json.loads(onward("eval run --json", name).out)["f1"] == 1
    answers = table(onward("predict run", name).out)
    assert [[k for k in ("warm", "large") if float(row[k]) > 0.5] for row in answers] == sets
    Path(name).write_text(Path(name).read_text().replace("warm", "cold", 1))
    assert "has the label 'cold'" in refusal("eval run", name)


def test_a_pretrained_file_gets_a_head_for_the_labels(onward):
    write_backbone()
    write_lines(
        "rows.jsonl",
        [
            {"image": str(p), "labels": [p.parent.name, "any"][: 1 + n % 3]}
            for n, p in enumerate(write_photos())
        ],
    )
    onward("train backbone.onnx rows.jsonl --task multilabel --epochs 1 --out run")
    assert list(table(onward("predict run photos").out)[0]) == ["row", "any", "blue", "red", "file"]


def test_augmentation_is_a_function_of_seed_epoch_and_sample():
    write_photos()
    rows = load_dataset("photos", augment=True).train

    def epoch(size, **options):
        return np.concatenate([batch.inputs["x"] for batch in batches(rows, size, shuffle=True, **options)])

    np.testing.assert_equal(epoch(5), epoch(7))
    taken = [
        rows.take([3], **options).inputs["x"]
        for options in ({}, {"seed": 0}, {"seed": 1}, {"seed": 0, "epoch": 1})
    ]
    assert len({array.tobytes() for array in taken}) == 4
    assert not load_dataset("photos").train.is_augmented


def test_a_resumed_run_augments_only_if_it_began_so(onward):
    write_photos()
    for flag, is_on in (("", True), ("--no-augment", False)):
        for more in (f"{flag} --epochs 1", "--epochs 2 --resume"):
            assert ("crop, flip and colour" in onward(f"train cnn photos {more} --out {is_on}").out) == is_on
    Path("photos/red").rename("photos/turn left")
    assert "crop and colour" in onward("train cnn photos --epochs 1").out


@pytest.mark.parametrize("leans", [False, True])
def test_images_that_lean_to_one_side_are_not_mirrored(leans):
    images = np.random.default_rng(0).random((40, 3, 12, 12)) + 4 * np.eye(12)
    images[::2] = images[::2] if leans else images[::2, ..., ::-1]
    assert PhotoAugmentation.suiting(images, None).flips != leans


def test_the_report_shows_the_worst_mistakes_as_text(onward):
    rows = [f"{n % 2},<i>{n % 3},{'ab'[n % 2]}" for n in range(30)]
    Path("train.csv").write_text("\n".join(["x,kind,label", *rows]))
    Path("val.csv").write_text("\n".join(["x,kind,label", *rows[:4], "1,<i>2,a"]))
    onward("train mlp train.csv --val val.csv --out run")
    examples = (
        Path("run/report.html").read_text().partition("The worst mistakes")[2].partition("</section>")[0]
    )
    assert examples.count("<figure>") == 1
    assert all(part in examples for part in ("Row 4", "kind &lt;i&gt;2, x 1", "<bdi>a</bdi>", "<bdi>b ("))
