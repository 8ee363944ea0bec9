import json

import numpy as np
import onnx
import onnx.reference
import pytest
from safetensors.numpy import load_file, save_file

import onward
from onward import nn, optim
from onward.ir.ort import ON_CPU, onnxruntime
from tests.training.small import assert_same_weights, make_trainer, rows


class Step:
    """The two files, run as any ONNX runtime would."""

    def __init__(self, folder, *, reference=False):
        self.proto = onnx.load(folder / "step.onnx")
        onnx.checker.check_model(self.proto, full_check=True)
        assert [(entry.domain, entry.version) for entry in self.proto.opset_import] == [("", 21)]
        self.metadata = {entry.key: entry.value for entry in self.proto.metadata_props}
        self.manifest = json.loads(self.metadata["onward.step"])
        self.state = load_file(folder / "state.safetensors")
        self._runtime = (
            onnx.reference.ReferenceEvaluator(self.proto)
            if reference
            else onnxruntime.InferenceSession(folder / "step.onnx", providers=ON_CPU)
        )

    def __call__(self, x, y):
        names = self.manifest
        batch = dict(zip([*names["inputs"], names["target"]], [x, y], strict=True))
        loss, *new = self._runtime.run([names["loss"], *names["state"].values()], batch | self.state)
        self.state = {name: np.array(array) for name, array in zip(names["state"], new, strict=True)}
        return float(loss)

    def save(self, path):
        save_file(self.state, path, self.metadata)
        return path


def convolutional():
    layers = nn.Conv2d(1, 3, 3, bias=False), nn.BatchNorm2d(3), nn.ReLU(), nn.MaxPool2d(2), nn.Dropout(0.3)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(12, 3)), (1, 6, 6)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.out = nn.LSTM(2, 4, batch_first=True), nn.Linear(4, 3)

    def forward(self, x):
        return self.out(self.lstm(x)[0][:, -1])


def batches(shape, count):
    generator = np.random.default_rng(0)
    return [
        (generator.normal(size=(8, *shape)).astype(np.float32), generator.integers(3, size=8))
        for _ in range(count)
    ]


def assert_follows(make, data, folder, *, head_start=0, reference=False):
    trainer, receiver = make(), make()
    for batch in data[:head_start]:
        trainer.step(*batch)
    trainer.export_step(folder, *data[0])
    step = Step(folder, reference=reference)
    for batch in data[head_start:]:
        assert step(*batch) == pytest.approx(float(trainer.step(*batch)), rel=1e-4)
    onward.load_weights(receiver.model, step.save(folder / "trained.safetensors"))
    assert_same_weights(receiver, trainer, 1e-5)
    return step


def maker(build, **options):
    def make():
        onward.manual_seed(0)
        return onward.Trainer(build(), "cross_entropy", optim.Adam(0.01, clip_norm=1), seed=5, **options)

    return make


@pytest.mark.parametrize("head_start", [0, 2])
def test_follows_the_trainer_with_adam_batch_norm_and_dropout(head_start, tmp_path):
    assert_follows(maker(lambda: convolutional()[0]), batches((1, 6, 6), 5), tmp_path, head_start=head_start)


def test_runs_on_the_reference_implementation_of_onnx(tmp_path):
    assert_follows(maker(lambda: convolutional()[0]), batches((1, 6, 6), 2), tmp_path, reference=True)


def test_follows_the_trainer_through_a_recurrent_layer(tmp_path):
    assert_follows(maker(Recurrent), batches((5, 2), 3), tmp_path)


@pytest.mark.parametrize("change", [lambda m: m, lambda m: m.freeze("0"), lambda m: m.add_lora(1)])
def test_an_imported_model_gets_its_weights_back(change, tmp_path):
    data = batches((1, 6, 6), 3)
    onward.export(convolutional()[0], tmp_path / "model.onnx", example=data[0][0])
    assert_follows(maker(lambda: change(onward.load(tmp_path / "model.onnx"))), data, tmp_path)


def test_the_manifest_lists_the_whole_interface(tmp_path):
    make_trainer().export_step(tmp_path, *rows(4))
    step = Step(tmp_path)
    weights = ["0.weight", "0.bias", "3.weight", "3.bias"]
    state = [*weights, *(f"momentum.{name}" for name in weights), "learning_rate", "updates"]
    assert step.manifest == {
        "version": 1,
        "inputs": ["x"],
        "target": "target",
        "loss": "loss",
        "learning_rate": "learning_rate",
        "state": {name: f"next.{name}" for name in state},
        "weights": {name: name for name in weights},
    }
    assert {port.name for port in step.proto.graph.input} == {"x", "target", *state}
    assert {port.name for port in step.proto.graph.output} == {"loss", *step.manifest["state"].values()}
    assert step.state.keys() == set(state)


def test_the_learning_rate_is_state(tmp_path):
    make_trainer().export_step(tmp_path, *rows(4))
    step = Step(tmp_path)
    assert step.state["learning_rate"] == np.float32(0.1)
    step.state["learning_rate"] = np.array(0, np.float32)
    assert step(*rows(4)) == step(*rows(4))


def test_names_that_the_model_uses_get_a_suffix(tmp_path):
    class Clashing(nn.Module):
        def __init__(self):
            super().__init__()
            self.loss = nn.Parameter(np.eye(6, 3, dtype=np.float32))
            self.learning_rate = nn.Parameter(np.ones(3, np.float32))

        def forward(self, target):
            return target @ self.loss + self.learning_rate

    manifest = assert_follows(maker(Clashing), batches((6,), 3), tmp_path).manifest
    assert (manifest["inputs"], manifest["target"], manifest["loss"]) == (["target"], "target_1", "loss_1")
    assert manifest["learning_rate"] == "learning_rate_1"
    assert manifest["weights"] == {"loss": "loss", "learning_rate": "learning_rate"}


def test_exporting_changes_nothing(tmp_path):
    trainer, untouched = make_trainer(dropout=0.5), make_trainer(dropout=0.5)
    trainer.export_step(tmp_path, *rows(4))
    assert float(trainer.step(*rows(4))) == float(untouched.step(*rows(4)))
    assert_same_weights(trainer, untouched)


def test_a_state_that_does_not_fit_is_refused(tmp_path):
    trainer = make_trainer()
    trainer.export_step(tmp_path, *rows(4))
    with pytest.raises(onward.OnwardError, match=r"no place for .*0\.weight"):
        onward.load_weights(Recurrent(), tmp_path / "state.safetensors")
    step = Step(tmp_path)
    del step.state["0.bias"]
    with pytest.raises(onward.OnwardError, match="does not hold what its manifest lists"):
        onward.load_weights(trainer.model, step.save(tmp_path / "short.safetensors"))


def test_a_folder_that_cannot_be_written_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(onward.OnwardError, match="Cannot write"):
        make_trainer().export_step(tmp_path / "file", *rows(4))
