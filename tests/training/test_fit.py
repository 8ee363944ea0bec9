import numpy as np
import pytest
import torch

import onward
from onward import nn, optim
from onward.data import Samples, batches
from onward.training.evaluation import inference_batch_size
from tests.training.small import assert_same_weights, make_trainer, rows


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def pairs(x, y):
    return [(x[i : i + 16], y[i : i + 16]) for i in range(0, len(x), 16)]


def loader(x, y):
    return torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.tensor(x), torch.tensor(y)), 16)


FORMS = {
    "arrays": lambda x, y: (x, y),
    "float64": lambda x, y: (x.astype(np.float64), y),
    "samples": Samples,
    "tensors": lambda x, y: (torch.tensor(x), torch.tensor(y)),
    "dlpack": lambda x, y: (OnlyDLPack(x), OnlyDLPack(y)),
    "pairs": pairs,
    "generator": lambda x, y: iter(pairs(x, y)),
    "dicts": lambda x, y: [{"x": a, "labels": b} for a, b in pairs(x, y)],
    "batches": lambda x, y: batches(Samples(x, y), 16),
    "loader": loader,
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_data_trains_like_steps_with_the_short_batch(form):
    x, y = rows()
    fitted, stepped = make_trainer(), make_trainer()
    (metrics,) = fitted.fit(FORMS[form](x, y), 1, 16, shuffle=False, verbose=False)
    losses = [stepped.step(a, b) * len(b) for a, b in pairs(x, y)]
    assert_same_weights(fitted, stepped, 1e-6)
    assert metrics["train_loss"] == pytest.approx(sum(losses) / 50)


@pytest.mark.parametrize("out", [None, "run"])
def test_fit_on_samples_takes_the_fast_path_after_the_first_batch(tmp_path, monkeypatch, out):
    trainer, slow = make_trainer(), []
    usual = trainer._stepper._train
    monkeypatch.setattr(trainer._stepper, "_train", lambda *a, **k: slow.append(a) or usual(*a, **k))
    trainer.fit(Samples(*rows()), 2, 10, val=rows(20), out=out and tmp_path / out, verbose=False)
    assert (trainer._stepper.updates, len(slow)) == (2 * 5, 1)


def test_accumulation_equals_the_larger_batch_where_it_does_not_divide_the_data():
    small, large = make_trainer(dropout=0.3, accumulate=2), make_trainer(dropout=0.3)
    small.fit(rows(70), 2, 16, verbose=False)
    large.fit(rows(70), 2, 32, verbose=False)
    assert_same_weights(small, large, 1e-5)


def test_a_second_fit_goes_on_with_new_orders():
    twice, once = make_trainer(dropout=0.3), make_trainer(dropout=0.3)
    twice.fit(rows(), 1, 16, verbose=False)
    twice.fit(rows(), 1, 16, verbose=False)
    once.fit(rows(), 2, 16, verbose=False)
    assert_same_weights(twice, once)


@pytest.mark.parametrize("batch_size", [None, 7])
def test_evaluation_weighs_every_row_once_in_inference_mode(batch_size):
    (x, y), trainer = rows(), make_trainer(dropout=0.5)
    logits = torch.tensor(trainer.model(x))
    score = trainer.evaluate((x, y), batch_size)
    assert score.loss == pytest.approx(float(torch.nn.functional.cross_entropy(logits, torch.tensor(y))))
    assert score.accuracy == (logits.argmax(1).numpy() == y).mean()


def test_evaluation_batches_shrink_as_rows_grow():
    def size(count, *shape):
        return inference_batch_size(Samples(np.broadcast_to(np.uint8(0), (count, *shape))))

    assert (size(10_000, 1, 28, 28), size(1000, 3, 224, 224), size(5, 4)) == (125, 8, 5)


def test_several_inputs_go_by_position():
    class Sum(nn.Module):
        def __init__(self):
            self.out = nn.Linear(6, 3)

        def forward(self, a, b):
            return self.out(a + b)

    x, y = rows()
    trainer = onward.Trainer(Sum(), "cross_entropy", optim.SGD(0.5))
    history = trainer.fit(((x, x), y), 3, 25, val=[(x, x, y)], verbose=False)
    assert history[-1]["val_loss"] < history[0]["val_loss"]


def test_stops_early_and_keeps_the_best_weights(capsys):
    (x, y), trainer = rows(), make_trainer()
    contrary = x, (y + 1) % 3
    history = trainer.fit((x, y), 20, 10, val=contrary, patience=2, keep_best=True)
    losses = [metrics["val_loss"] for metrics in history]
    assert len(history) == np.argmin(losses) + 3 < 20
    assert trainer.evaluate(contrary).loss == min(losses)
    assert "Stopped early" in capsys.readouterr().out


def test_a_label_out_of_range_is_refused_before_any_step():
    (x, y), trainer = rows(), make_trainer()
    y[-1] = 7
    with pytest.raises(onward.OnwardError, match="label 7"):
        trainer.fit((x, y), 1, 4, shuffle=False)
    assert_same_weights(trainer, make_trainer())


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (rows(), {"epochs": 0}, "epochs must be"),
        (rows(), {"batch_size": 2.5}, "batch_size must be"),
        (rows(), {"patience": 0}, "patience must be"),
        (rows(), {"checkpoint_every": float("nan")}, "in seconds"),
        (rows(), {"resume": True}, "needs `out`"),
        (rows(), {"monitor": "val_loss"}, "without held-out data"),
        (rows(), {"monitor": "f2"}, "Cannot monitor"),
        ((rows()[0], rows(40)[1]), {}, "differ in length"),
        (iter(pairs(*rows())), {"epochs": 2}, "used up"),
        ([], {}, "no batches"),
        ("mnist", {}, "load_dataset"),
        ([3, 4, 5], {}, "A batch of the data is a int"),
    ],
)
def test_bad_arguments_are_refused(data, options, message):
    with pytest.raises(onward.OnwardError, match=message):
        make_trainer().fit(data, **options)
