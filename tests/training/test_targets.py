"""Several targets, named terms of a loss, and tables in memory."""

import json

import numpy as np
import onnx
import pyarrow as pa
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import onward
from onward.data import load_dataset
from onward.nn import functional
from tests.frontend.imported.files_and_runs import close, model_from, normal

WEIGHTS = {"w": normal(4, 2), "v": normal(4, 3), "u": normal(4, 1)}
X, BOX, KIND, SIZE = normal(10, 4), normal(10, 2), np.arange(10) % 3, normal(10, 1)


def trainer_with(loss, **options):
    text = """g (float[N, 4] x) => (float[N, 2] box, float[N, 3] kind, float[N, 1] size) {
        box = MatMul(x, w)  kind = MatMul(x, v)  size = MatMul(x, u)
    }"""
    return onward.Trainer(onward.load(model_from(text, WEIGHTS)), loss, onward.optim.SGD(0.1), **options)


def own_loss(out, y):
    box, kind, size = y.values() if isinstance(y, dict) else y
    kinds = functional.cross_entropy(out["kind"], kind)
    return {"box": (out["box"] - box) ** 2, "kind": kinds, "size": abs(out["size"] - size)}


def in_pytorch():
    """The terms before one step on all rows, and the weights after it."""
    w = {name: torch.tensor(array, requires_grad=True) for name, array in WEIGHTS.items()}
    x, losses = torch.tensor(X), torch.nn.functional
    terms = {
        "box": losses.mse_loss(x @ w["w"], torch.tensor(BOX)),
        "kind": losses.cross_entropy(x @ w["v"], torch.tensor(KIND)),
        "size": losses.l1_loss(x @ w["u"], torch.tensor(SIZE)),
    }
    sum(terms.values()).backward()
    return {k: t.item() for k, t in terms.items()}, {k: (t - 0.1 * t.grad).detach() for k, t in w.items()}


NAMED = {"box": BOX, "kind": KIND, "size": SIZE}
FORMS = [
    (own_loss, (BOX, KIND, SIZE)),
    (own_loss, NAMED),
    (("mse", "cross_entropy", "l1"), (BOX, KIND, SIZE)),
    ({"size": "l1", "box": "mse", "kind": "cross_entropy"}, NAMED),
]


@pytest.mark.parametrize("graph", [True, False])
@pytest.mark.parametrize(("loss", "y"), FORMS)
def test_a_step_follows_pytorch(loss, y, graph):
    trainer, (terms, weights) = trainer_with(loss, graph=graph), in_pytorch()
    assert trainer.evaluate((X, y), 4).terms == pytest.approx(terms, rel=1e-5)
    close(trainer.step(X, y), sum(terms.values()))
    for name, array in trainer.model.state_dict().items():
        close(array, weights[name])


@pytest.mark.parametrize(
    "data",
    [
        (X, NAMED),
        DataLoader([(x, tuple(y)) for x, *y in TensorDataset(*map(torch.tensor, (X, *NAMED.values())))], 4),
    ],
)
def test_terms_are_logged_and_uneven_batches_add_up(tmp_path, data):
    trainer, (terms, weights) = trainer_with(own_loss, accumulate=3), in_pytorch()
    trainer.fit(data, 1, 4, val=data, out=tmp_path, verbose=False)
    logged = json.loads((tmp_path / "metrics.jsonl").read_text())
    assert {name: logged[f"train_loss_{name}"] for name in terms} == pytest.approx(terms, rel=1e-5)
    assert logged["val_loss"] == pytest.approx(sum(logged[f"val_loss_{name}"] for name in terms))
    assert "loss_box" in (tmp_path / "report.html").read_text()
    for name, array in trainer.model.state_dict().items():
        close(array, weights[name])


def test_one_loss_serves_each_target_and_a_metric_finds_its_own():
    y = BOX, normal(10, 3), SIZE
    expected = sum(np.mean((X @ w - wanted) ** 2) for w, wanted in zip(WEIGHTS.values(), y, strict=True))
    close(trainer_with("mse").step(X, y), expected)
    score = trainer_with(FORMS[2][0]).evaluate((X, FORMS[2][1]), metrics="accuracy")
    assert score.accuracy == np.mean((X @ WEIGHTS["v"]).argmax(1) == KIND)


@pytest.mark.parametrize("y", [(BOX, SIZE), {"boxes": BOX}])
def test_targets_that_match_no_outputs_are_refused(y):
    with pytest.raises(onward.OnwardError, match="The model gives box, kind, size, but the data has"):
        trainer_with("mse").step(X, y)


def test_a_portable_step_names_each_target(tmp_path):
    trainer_with(own_loss).export_step(tmp_path, X, NAMED)
    step = onnx.load(tmp_path / "step.onnx")
    targets = json.loads(step.metadata_props[0].value)["target"]
    assert list(targets) == list(NAMED)
    assert {value.name for value in step.graph.input} > set(targets.values())


def test_a_data_frame_reads_as_its_file_does(tmp_path):
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame(
        {"age": X[:, 0], "town": list("ab") * 5, "label": list("yn") * 5}, index=range(5, 15)
    )
    frame.to_parquet(tmp_path / "rows.parquet", index=False)
    saved = load_dataset(tmp_path / "rows.parquet")
    for table in (frame, pa.Table.from_pandas(frame, preserve_index=False)):
        data = load_dataset(table)
        assert data.info == saved.info
        np.testing.assert_equal(vars(data.train.take(range(10))), vars(saved.train.take(range(10))))
    trainer = onward.Trainer(onward.nn.Linear(3, 2), "cross_entropy", onward.optim.Adam(0.1))
    assert trainer.fit(frame, 30, val=frame[::2], verbose=False)[-1]["val_accuracy"] == 1
    assert trainer.evaluate(frame[1::2]).accuracy == 1
    with pytest.raises(onward.OnwardError, match="Row 2, column 'age', is empty"):
        load_dataset(frame.assign(age=[1.5, None, *range(8)]))
