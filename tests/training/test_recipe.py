import numpy as np
import onnx
import pytest

import onward
from onward import nn, optim
from onward.data import load_dataset
from onward.frontend.imported.pretrained import is_pretrained, moving_statistics, new_parameters
from onward.training.recipe.ridge import fit_linear, row_losses
from tests import pretrained
from tests.pretrained import pairs

pytestmark = pytest.mark.filterwarnings("error::onward.OnwardWarning")
random = np.random.default_rng(0)


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return pretrained.write(tmp_path_factory.mktemp("pretrained") / "net.onnx")


def tuner(file, loss="cross_entropy", outputs=5, **settings):
    onward.manual_seed(0)
    return onward.Trainer(onward.load(file).new_head(outputs), loss, optim.FineTune(**settings))


def test_few_rows_give_a_good_model_and_the_body_adds_to_the_head(file):
    scores = []
    for head_alone in (True, False):
        trainer = tuner(file)
        if head_alone:
            trainer.model.train_only("out")
        trainer.fit(pairs(rows=320), batch_size=32, verbose=False)
        scores.append(trainer.evaluate(pairs("val")).accuracy)
    assert 0.9 < scores[0] < scores[1]


def test_batchnorm_keeps_its_statistics_and_nothing_stays_changed_after_the_run(file):
    trainer = tuner(file)
    before = trainer.model.state_dict()
    trainer.fit(pairs(rows=64), epochs=2, verbose=False)
    same = {name for name, array in trainer.model.state_dict().items() if np.array_equal(array, before[name])}
    assert same == {"norm.running_mean", "norm.running_var"}
    assert trainer.optimizer.schedule is None
    assert len(moving_statistics(trainer.model)) == 2


@pytest.mark.parametrize(
    ("loss", "outputs", "target"),
    [
        ("cross_entropy", 5, lambda y: y),
        ("cross_entropy", 5, lambda y: np.where(np.arange(len(y)) % 4, y, -100)),
        ("cross_entropy", 5, lambda y: np.eye(5, dtype=np.float32)[y]),
        ("cross_entropy", 48, lambda y: y),  # a square weight, whose shape does not tell its layout
        ("bce", 1, lambda y: (y > 1).astype(np.float32)),
        ("bce", 5, lambda y: np.eye(5, dtype=np.float32)[y]),
        ("mse", 1, lambda y: 100 + 10 * y.astype(np.float32)),
    ],
)
def test_the_head_is_fitted_before_the_first_update(file, loss, outputs, target, capsys):
    trainer, (x, y) = tuner(file, loss, outputs, lr=0), pairs(rows=320)
    before = trainer.evaluate((x, target(y))).loss
    trainer.fit((x, target(y)), epochs=1)
    assert trainer.evaluate((x, target(y))).loss < 0.65 * before
    assert "Fitted the head alone" in capsys.readouterr().out


HEADS = {
    "matmul": ("float[6, 3] w, float[3] b", "s = MatMul(x, w) y = Add(s, b)"),
    "transposed": (
        "float[3, 6] w, float[3] b",
        "t = Transpose(w) s = MatMul(x, t) u = Add(b, s) y = Softmax(u)",
    ),
    "convolution": (
        "float[3, 6, 1, 1] w, float[3] b, int64[4] shape = {0, 6, 1, 1}",
        "r = Reshape(x, shape) c = Conv(r, w, b) p = GlobalAveragePool(c) y = Flatten(p)",
    ),
}


@pytest.mark.parametrize("form", HEADS)
def test_a_files_own_head_is_replaced_only_if_it_is_useless(form, capsys):
    weights, nodes = HEADS[form]
    for size, name in ((18, "w"), (3, "b")):
        weights = weights.replace(
            f"] {name}", f"] {name} = {{{str(random.normal(0, 0.1, size).tolist())[1:-1]}}}"
        )
    text = '<ir_version: 9, opset_import: ["": 18]> net (float[N, 6] x) => (float[N, 3] y)'
    text += f"<{weights}> {{{nodes}}}"
    model, x = onward.load(onnx.parser.parse_model(text)), random.normal(size=(200, 6)).astype(np.float32)
    rows = x, x[:, 2:5].argmax(1)
    for is_useless in (True, False):
        onward.Trainer(model, "cross_entropy", optim.FineTune(lr=0)).fit(rows, epochs=1)
        assert ("Fitted the head" in capsys.readouterr().out) == is_useless
        assert (model(x).argmax(1) == rows[1]).mean() > 0.9


def test_without_a_probe_the_body_waits_for_the_head(file):
    trainer, (x, y) = tuner(file), pairs(rows=32)
    before = trainer.model.state_dict()["conv1.weight"]
    losses = [trainer.step(x, y) for _ in range(20)]
    assert losses[-1] < losses[0] / 2
    np.testing.assert_array_equal(trainer.model.state_dict()["conv1.weight"], before)
    trainer.step(x, y)
    assert not np.array_equal(trainer.model.state_dict()["conv1.weight"], before)


class Wrapper(nn.Module):
    def __init__(self, file):
        self.body, self.out = onward.load(file), nn.Linear(10, 5)

    def forward(self, x):
        return self.out(self.body(x))


@pytest.mark.parametrize("form", ["batches", "iterator", "wrapper", "lora"])
def test_other_forms_of_data_and_model_get_the_recipe_too(file, form):
    trainer, (x, y) = tuner(file), pairs(rows=500)
    data = [(x[i : i + 32], y[i : i + 32]) for i in range(0, 500, 32)]
    if form == "wrapper":
        trainer = onward.Trainer(Wrapper(file), "cross_entropy", optim.FineTune())
    elif form == "lora":
        trainer.model.add_lora(2)
    trainer.fit(*((iter(data * 8), 1) if form == "iterator" else (data, 8)), verbose=False)
    assert trainer.evaluate(pairs("val")).accuracy > 0.8


def test_rescaling_a_layer_as_folding_does_changes_nothing(file):
    answers = []
    for factor in (1, 64):
        trainer = tuner(file, clip_norm=None, eps=0)
        state = trainer.model.state_dict()
        scaled = {name: state[name] * factor for name in ("norm.weight", "norm.bias")}
        trainer.model.load_state_dict(state | scaled | {"conv2.weight": state["conv2.weight"] / factor})
        trainer.optimizer.eps = 1e-20
        trainer.fit(pairs(rows=96), epochs=2, batch_size=32, verbose=False)
        answers.append(trainer.model(pairs("val")[0]))
    np.testing.assert_allclose(*answers, atol=1e-3)


def test_a_run_that_is_stopped_and_resumed_ends_on_the_same_bits(file, tmp_path, monkeypatch):
    settings = {"epochs": 4, "batch_size": 32, "verbose": False, "resume": True, "checkpoint_every": 0}
    whole, stopped, resumed = tuner(file), tuner(file), tuner(file)
    whole.fit(pairs(rows=96), out=tmp_path / "whole", **settings)
    train, calls = stopped._stepper.train, iter(range(5))
    monkeypatch.setattr(stopped._stepper, "train", lambda *a, **k: (next(calls), train(*a, **k))[1])
    with pytest.raises(RuntimeError, match="StopIteration"):
        stopped.fit(pairs(rows=96), out=tmp_path / "parts", **settings)
    resumed.fit(pairs(rows=96), out=tmp_path / "parts", **settings)
    for name, array in whole.model.state_dict().items():
        np.testing.assert_array_equal(resumed.model.state_dict()[name], array)


def test_a_readers_images_get_the_convention_and_the_file_keeps_it(tmp_path, capsys):
    data, path = load_dataset("digits"), pretrained.write(tmp_path / "net.onnx", 0, 255)
    for epochs, said in ((1, "a probe got"), (2, "as when the run began")):
        trainer = tuner(path, outputs=10)
        history = trainer.fit(data, epochs, out=tmp_path / "run", resume=True)
        assert f"pixels in 0..255: {said}" in capsys.readouterr().out
    onward.export(trainer.model, tmp_path / "tuned.onnx")
    again = onward.Trainer(onward.load(tmp_path / "tuned.onnx"), "cross_entropy", optim.SGD())
    assert (
        again.evaluate(data).accuracy == trainer.evaluate(data).accuracy == history[-1]["val_accuracy"] > 0.95
    )


def test_a_second_trainer_does_not_take_a_trained_head_for_a_random_one(file):
    trainer = tuner(file)
    trainer.fit(pairs(rows=320), batch_size=32, verbose=False)
    again = onward.Trainer(trainer.model, "cross_entropy", optim.FineTune())
    assert not new_parameters(trainer.model)
    again.fit(pairs(rows=40), epochs=3, batch_size=8, verbose=False)
    assert again.evaluate(pairs("val")).accuracy > 0.9


def test_rows_of_one_class_do_not_replace_a_good_head(file):
    trainer, (x, y) = (
        onward.Trainer(onward.load(file), "cross_entropy", optim.FineTune()),
        pretrained.digits(),
    )
    trainer.fit((x[y == 3][:40], y[y == 3][:40]), epochs=1, verbose=False)
    assert trainer.evaluate(pretrained.digits("val")).accuracy > 0.9


def test_an_offset_of_the_targets_changes_nothing(file):
    (x, y), losses = pairs(rows=320), []
    for offset in (0, 2000):
        history = tuner(file, "mse", 1).fit((x, np.float32(y + offset)), 3, 32, verbose=False)
        losses.append([epoch["train_loss"] for epoch in history])
    np.testing.assert_allclose(*losses, rtol=0.05)


def test_rates_that_would_wreck_the_model_are_lowered(file, capsys):
    trainer = tuner(file, lr=3)
    trainer.fit(pairs(rows=320), batch_size=32)
    assert "times lower" in capsys.readouterr().out
    assert trainer.evaluate(pairs("val")).accuracy > 0.9


def test_a_loss_that_no_rate_lowers_does_not_lower_the_rates(file, capsys):
    x, y = pretrained.digits()
    trainer = tuner(file, nn.CrossEntropyLoss(label_smoothing=0.5), 2, lr=1e-3)
    trainer.fit((x[:320], (y[:320] == 0).astype(np.int64)), epochs=1, batch_size=32)
    assert "times lower" not in capsys.readouterr().out


def test_a_second_fit_has_a_schedule_of_its_own(file):
    trainer = tuner(file)
    first = trainer.fit(pairs(rows=320), epochs=1, batch_size=32, verbose=False)
    second = trainer.fit(pairs(rows=320), epochs=5, batch_size=32, verbose=False)
    assert second[-1]["train_loss"] < first[-1]["train_loss"] / 2


@pytest.mark.parametrize("fill", ["normal_", "uniform_", "xavier_uniform_", "kaiming_normal_"])
def test_random_weights_are_not_taken_for_pretrained(file, fill):
    model = onward.load(file)
    assert is_pretrained(model)
    for _, parameter in model.named_parameters():
        if len(parameter.shape) > 1:
            getattr(nn.init, fill)(parameter)
    assert not is_pretrained(model)
    with pytest.warns(onward.OnwardWarning, match="look random|has failed") as caught:
        onward.Trainer(model, "cross_entropy", optim.FineTune()).fit(pairs(rows=16), 1, verbose=False)
    assert "look random" in str(caught[0].message)


@pytest.mark.parametrize(
    "name", ["mnist8", "burn_mnist", "paddle_cls", "winml_squeezenet_fp16", "keras_lstm_squats"]
)
def test_real_files_are_known_as_pretrained(shared, name):
    assert is_pretrained(onward.load(shared(f"onnx/{name}.onnx")))


def test_the_probes_losses_are_those_of_fits_without_each_row():
    x = random.normal(size=(30, 8))
    y = x @ random.normal(size=(8, 2)) + random.normal(size=(30, 2))
    fit = fit_linear(x, y, "values")
    # The penalty that gives these weights, from the normal equations in the probe's own scaling.
    scale = x.std(0) + x.std(0).mean()
    z, w = (x - x.mean(0)) / scale, (fit.weight * scale).T
    penalty = np.median(z.T @ (y - y.mean(0) - z @ w) / w)
    for row in range(30):
        a, b = np.delete(z, row, 0), np.delete(y, row, 0)
        centred = a - a.mean(0)
        w = np.linalg.solve(centred.T @ centred + penalty * np.eye(8), centred.T @ b)
        answer = (z[row] - a.mean(0)) @ w + b.mean(0)
        assert fit.losses[row] == pytest.approx(row_losses(answer[None], y[[row]], "values")[0], rel=1e-4)
