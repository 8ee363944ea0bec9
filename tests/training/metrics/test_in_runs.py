import json

import numpy as np
import pytest

import onward
from onward import nn, optim
from tests.training.report_page import Page
from tests.training.small import make_trainer, rows


def test_metrics_reach_the_log_the_display_and_the_report(tmp_path, capsys):
    trainer = make_trainer()
    metrics = {"f1": "f1", "<b>": lambda output, target: output.max()}
    history = trainer.fit(rows(), 2, val=rows(20, 1), out=tmp_path, metrics=metrics)
    logged = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert logged == history
    assert history[-1]["val_f1"] == trainer.evaluate(rows(20, 1), metrics="F1").f1
    assert history[-1]["val_<b>"] == pytest.approx(np.asarray(trainer.model(rows(20, 1)[0])).max())
    assert f"f1 {history[-1]['val_f1']:.2%}" in capsys.readouterr().out
    assert Page(tmp_path).headings[:4] == ["Loss", "Accuracy", "F1", "<b>"]


@pytest.mark.parametrize(("monitor", "best"), [("val_auc", np.argmax), ("perplexity", np.argmin)])
def test_a_monitored_metric_is_computed_and_its_best_epoch_kept(monitor, best):
    trainer, (x, y), name = make_trainer(), rows(40, 1), monitor.removeprefix("val_")
    val = x, np.where(np.arange(40) % 5, y, (y + 1) % 3)
    trainer.optimizer.lr /= 5
    history = trainer.fit(rows(), 40, 8, val=val, monitor=monitor, keep_best=True, patience=3, verbose=False)
    values = [epoch[f"val_{name}"] for epoch in history]
    assert 0 < best(values) == len(values) - 4
    assert trainer.evaluate(val, metrics=name).metrics == {name: values[best(values)]}


def test_a_function_is_monitored_only_in_a_known_direction():
    def spread(output, target):
        return output.std()

    trainer, options = make_trainer(), {"val": rows(), "monitor": "val_spread", "patience": 1}
    with pytest.raises(onward.OnwardError, match="whether higher is better"):
        trainer.fit(rows(), 4, metrics=[spread], **options)
    assert len(trainer.fit(rows(), 4, 8, metrics=[onward.Metric(spread, maximize=True)], **options)) == 4
    assert (
        len(make_trainer().fit(rows(), 4, 8, metrics=onward.Metric(spread, maximize=False), **options)) == 2
    )


@pytest.mark.parametrize("batches", [False, True])
@pytest.mark.parametrize(
    ("metric", "message"),
    [("rmse", "needs numbers as targets.*Use accuracy, f1"), ("top5", "more than five"), ("f2", "no metric")],
)
def test_a_metric_that_does_not_suit_is_refused_before_training(metric, message, batches):
    trainer = make_trainer()
    before = trainer.model.state_dict()
    with pytest.raises(onward.OnwardError, match=message):
        trainer.fit(rows(), 1, val=iter([rows()]) if batches else rows(), metrics=[metric])
    np.testing.assert_equal(trainer.model.state_dict(), before)


@pytest.mark.parametrize("loss", ["mse", lambda output, target: (output - target) ** 2])
def test_a_regression_has_no_f1(loss):
    x, _ = rows()
    with pytest.raises(onward.OnwardError, match=r"needs class labels.*Use rmse, mae, r2"):
        make_trainer(loss=loss).evaluate((x, x[:, :3]), metrics="f1")


def test_metrics_without_held_out_rows_are_pointed_out():
    with pytest.warns(onward.OnwardWarning, match="no held-out rows for f1"):
        make_trainer().fit(rows(), 3, 8, metrics=["accuracy", "f1"], verbose=False)


@pytest.mark.parametrize("graph", [True, False])
def test_functions_on_batches_of_different_lengths(graph):
    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 3))
    batches = [(ids, ids % 3) for ids in (np.arange(8).reshape(2, 4), np.arange(5)[None])]
    metrics = {
        "longest": lambda output, target: max(map(len, output)),
        "tokens": onward.Metric(lambda sums: sums[0], per_batch=lambda output, target: [target.size]),
    }
    score = onward.Trainer(model, "cross_entropy", optim.SGD(), graph=graph).evaluate(
        batches, metrics=metrics
    )
    assert score.metrics == {"longest": 5, "tokens": 13}


def test_a_resumed_run_may_add_a_metric_and_monitor_it(tmp_path):
    make_trainer().fit(rows(), 2, 8, val=rows(), out=tmp_path)
    history = make_trainer().fit(
        rows(), 4, 8, val=rows(), out=tmp_path, resume=True, monitor="f1", patience=1
    )
    assert ["val_f1" in epoch for epoch in history] == [False, False, True, True]
    assert "F1" in Page(tmp_path).headings
