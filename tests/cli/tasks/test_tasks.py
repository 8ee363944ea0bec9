"""How the task is guessed, named and stored, and what each task answers."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import onward as library
from onward.data import DataInfo, Dataset, Samples, load_dataset
from onward.tasks import TASKS
from onward.tasks.answers import Table, peek_rows
from onward.tasks.regress import Regress
from onward.tasks.task import Metric
from tests.cli.results import table
from tests.cli.test_in_python import opened
from tests.cli.test_own_data import model_file
from tests.data.formats import csv_text, npz, parquet, write

HERE = Path()
X = np.random.default_rng(0).choice([-1.0, 1.0], (64, 3))
Y = (X > 0).astype(int)
NAMES = ["red", "round", "ripe"]
FLAGS = "--label red --label round --label ripe"
QUICK = "--epochs 1 --target portable --out run"


def columns(words, rows=slice(None)):
    cells = [*X[rows].T, *np.array(words)[Y[rows]].T]
    return dict(zip([*"abc", *NAMES], cells, strict=True))


def assert_answers(result, names):
    answers = np.float64([[row[name] for name in names] for row in table(result.out)])
    assert answers.min() >= 0 and answers.max() <= 1
    np.testing.assert_allclose(answers, Y, atol=0.1)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", csv_text(columns([0, 1]))),
        ("a.csv", csv_text(columns(["no", "Yes"]))),
        ("a.parquet", parquet(columns([False, True]))),
    ],
    ids=["numbers", "words", "booleans"],
)
def test_columns_of_yes_and_no(onward, name, content):
    write(HERE, {name: content, "single.csv": csv_text(columns(["FALSE", "TRUE"], Y.sum(axis=1) == 1))})
    assert "binary_cross_entropy" in onward("train mlp", name, FLAGS, "--epochs 20 --out run").out
    assert_answers(onward("predict run", name), NAMES)
    assert json.loads(onward("eval run single.csv --json").out)["accuracy"] == 1


@pytest.mark.parametrize("dtype", [np.int64, np.float32, bool])
def test_a_matrix_of_zeros_and_ones(onward, dtype):
    write(HERE, {"a.npz": npz(x=X, y=Y.astype(dtype))})
    onward("train mlp a.npz --optimizer adam --lr 0.01 --epochs 20 --out run")
    assert_answers(onward("predict run a.npz"), ["output_0", "output_1", "output_2"])


def test_rows_that_are_one_hot_by_chance_stay_multi_label():
    single = Y.sum(axis=1) == 1
    write(HERE, {"a.csv": csv_text(columns([0, 1])), "b.csv": csv_text(columns([0, 1], single))})
    write(HERE, {"a.npz": npz(x=X, y=Y), "b.npz": npz(x=X[single], y=Y[single])})
    for suffix, label in ((".csv", NAMES), (".npz", ())):
        like = load_dataset(f"a{suffix}", label=label).info
        np.testing.assert_array_equal(load_dataset(f"b{suffix}", like=like).train.target, Y[single])


def test_two_classes_for_each_token_stay_classes():
    write(HERE, {"a.npz": npz(x=Y + 5, y=Y)})
    info = load_dataset("a.npz").info
    assert (info.classes, info.multi_label) == (2, False)


def test_a_loss_that_is_named_wins(onward):
    write(HERE, {"a.csv": csv_text(columns([0, 1]))})
    assert "mse, Adam" in onward("train mlp a.csv", FLAGS, "--loss mse --epochs 1").out


def stored_task(folder):
    entries = {entry.key: entry.value for entry in onnx.load(f"{folder}/model.onnx").metadata_props}
    training = json.loads(entries["onward.training"])
    assert training["version"] == 1
    return training["task"]


@pytest.fixture
def labels():
    """A table with a column for each kind of label."""
    kinds = {
        "grade": Y.sum(axis=1),
        "weight": np.linspace(0.5, 9.25, 64),
        "name": np.array([*"wxyz"])[Y.sum(axis=1)],
    }
    write(HERE, {f"{name}.csv": csv_text({"a": X[:, 0], "b": X[:, 1], "y": y}) for name, y in kinds.items()})
    write(HERE, {"tags.csv": csv_text(columns([0, 1])), "weight.npz": npz(x=X, y=kinds["weight"] / 10)})


@pytest.mark.parametrize(
    ("data", "task"),
    [("grade.csv", "classify"), ("weight.csv", "regress"), (f"tags.csv {FLAGS}", "multilabel")],
)
def test_the_task_is_guessed_shown_and_stored(onward, labels, data, task):
    assert f"task     {task} (guessed" in onward("train mlp", data, QUICK).out
    assert stored_task("run") == task


def test_a_named_task_overrules_the_guess_in_all_commands(onward, refusal, labels):
    shown = onward("train mlp grade.csv --task regress", QUICK).out
    assert "task     regress\n" in shown and "mse, Adam" in shown
    assert "rmse" in json.loads(onward("eval run grade.csv --json").out)
    assert list(table(onward("predict run grade.csv").out)[0]) == ["row", "y"]
    assert "task     regress\n" in onward("compile run grade.csv").out
    assert "mse, Adam" in onward("compile mlp grade.csv --task regress").out
    assert "trained with mse" in refusal("predict run grade.csv --task classify")
    assert list(table(onward("predict run grade.csv --task classify --raw").out)[0]) == ["row", "output"]


def test_the_advice_for_words_that_cannot_be_regressed_works(onward, refusal, labels):
    advice = refusal("train mlp name.csv --task regress").rpartition(" give ")[2].rstrip(".\n")
    assert "task     classify\n" in onward("train mlp name.csv --task regress", advice, QUICK).out


@pytest.mark.parametrize(("flag", "task"), [("--task multilabel", "multilabel"), ("", None)])
def test_under_a_loss_in_python_only_a_named_task_makes_probabilities(onward, labels, flag, task):
    write(HERE, {"own.py": "def loss(output, target):\n    return (output.sigmoid() - target) ** 2\n"})
    onward("train mlp tags.csv --loss own.py:loss", FLAGS, flag, QUICK)
    assert stored_task("run") == task
    onward("predict run tags.csv --out raw.npy")
    logits = np.load("raw.npy")
    answers = np.float64([[row[name] for name in NAMES] for row in table(onward("predict run tags.csv").out)])
    np.testing.assert_allclose(answers, 1 / (1 + np.exp(-logits)) if task else logits, rtol=1e-5)


def test_a_foreign_file_answers_as_the_named_task(onward):
    graph = "m (float[n, 3] x) => (float[n, 3] scores) {scores = MatMul(x, w)}"
    write(HERE, {"m.onnx": model_file(graph, w=9 * np.eye(3)), "a.npz": npz(x=X, y=Y)})
    assert list(table(onward("predict m.onnx a.npz").out)[0]) == ["row", "label", "probability"]
    assert_answers(onward("predict m.onnx a.npz --task multilabel"), ["output_0", "output_1", "output_2"])
    assert json.loads(onward("eval m.onnx a.npz --task regress --json").out)["accuracy"] is None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("grade.csv --task sort", "no task 'sort'. Use one of classify, lm, multilabel, pairs,"),
        ("grade.csv --task regress --loss bce", "regress does not use the loss binary_cross_entropy"),
        ("grade.csv --task multilabel", "multilabel needs two or more labels"),
        ("weight.csv --task classify", "classify needs one class label for each row"),
        ("weight.npz --task classify", "classify needs one class label for each row"),
        (f"tags.csv {FLAGS} --task classify", "classify needs one class label for each row"),
        ("name.csv --task regress", "With --task regress: name.csv: The labels name 4 classes"),
        ("digits --task regress", "regress needs one or more numbers"),
        ("digits --task multilabel", "digits has 10 distinct labels"),
    ],
)
def test_a_task_that_does_not_fit_is_refused(refusal, labels, arguments, message):
    assert message in refusal("train mlp", arguments)
    assert not Path("runs").exists()


@pytest.mark.filterwarnings("ignore:The run has failed")
def test_fit_with_another_loss_drops_the_stored_task(onward, labels):
    onward("train mlp tags.csv", FLAGS, QUICK)
    trainer, data = opened("run", "tags.csv", "mse")
    trainer.fit(data, 1, out="again", verbose=False)
    assert stored_task("again") is None


def test_a_new_head_in_python_drops_the_stored_task(onward, labels):
    onward("train mlp weight.csv", QUICK)
    library.export(library.load("run/model.onnx").new_head(3), "three.onnx")
    assert list(table(onward("predict three.onnx weight.csv").out)[0]) == ["row", "label", "probability"]


def test_a_new_task_needs_only_its_class_and_a_place_in_the_table(onward, monkeypatch):
    class Sums(Regress):
        name, losses = "sums", {"gap": library.nn.L1Loss}

        def suits(self, clues):
            return clues.source is not None and clues.source.name.endswith(".sums")

        def read(self, source):
            x = np.loadtxt(source.name, np.float32)
            return Dataset("sums", Samples(x, x.sum(axis=1, keepdims=True)), None, DataInfo("array", (3,)))

        def read_unlabelled(self, source):
            data = self.read(source)
            return data.train, data.info, None

        def metrics(self, info, loss):
            return [Metric(lambda output, target: 2 * abs(output - target).mean(), "twice")]

        def answers(self, predictor, samples):
            return Table(["sum"], ([round(row.item())] for row in peek_rows(predictor.run(samples))[1]))

    tasks = {"sums": Sums(), **TASKS}
    for module in ("onward.tasks", "onward.cli.jobs.objective"):
        monkeypatch.setattr(f"{module}.TASKS", tasks)
    np.savetxt("a.sums", X)
    assert "gap, Adam" in onward("train mlp a.sums --optimizer adam --lr 0.01 --bs 8 --out run").out
    result = json.loads(onward("eval run a.sums --json").out)
    assert result["twice"] == pytest.approx(2 * result["loss"], rel=1e-5)
    assert [int(row["sum"]) for row in table(onward("predict run a.sums").out)] == X.sum(axis=1).tolist()
