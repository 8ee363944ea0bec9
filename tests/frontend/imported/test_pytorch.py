"""What PyTorch's two exporters write, with their default flags and with those that keep everything."""

import copy
import warnings

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import onward
from tests.frontend.imported.files_and_runs import close, exported, moved, normal, run, train

X, LABELS = normal(6, 3, 4, 4), np.array([0, 1, 2, 0, 1, 2])
KEEP_EVERYTHING = {
    "older": {"dynamo": False, "training": torch.onnx.TrainingMode.TRAINING, "do_constant_folding": False},
    "newer": {"optimize": False},
}
DEFAULTS = {"older": {"dynamo": False}, "newer": {}}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.Tanh())
        self.encoder = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)
        self.lstm, self.fc = nn.LSTM(8, 8, batch_first=True), nn.Linear(8, 3)
        self.register_buffer("causal", nn.Transformer.generate_square_subsequent_mask(4), persistent=False)

    def forward(self, x):
        hidden = self.encoder(self.stem(x).flatten(2).transpose(1, 2), self.causal)
        return self.fc(self.lstm(hidden)[0][:, -1])


def export(net, path, rows, flags):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        # Tracing in training mode moves BatchNorm's statistics.
        torch.onnx.export(copy.deepcopy(net), (torch.from_numpy(X[:rows]),), path, verbose=False, **flags)
    return path


@pytest.mark.filterwarnings("error::onward.OnwardWarning")
@pytest.mark.parametrize("exporter", KEEP_EVERYTHING)
def test_with_the_flags_training_follows_pytorch(tmp_path, exporter):
    net = Net().train()
    model = onward.load(export(net, tmp_path / "net.onnx", 2, KEEP_EVERYTHING[exporter]))
    assert onward.inspect(model).warnings == []
    weights = {name: tensor for name, tensor in net.state_dict().items() if "num_batches" not in name}
    model.load_state_dict(weights)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        nn.functional.cross_entropy(net(torch.from_numpy(X)), torch.from_numpy(LABELS)).backward()
        optimizer.step()
    train(model, X, LABELS, steps=3)
    for name, array in model.state_dict().items():
        close(array, weights[name])
    close(run(exported(model, tmp_path), X[:2])[0], net.eval()(torch.from_numpy(X[:2])).detach())


def test_folding_shows_without_the_exporters_notes_and_with_every_name_kept(tmp_path):
    stem = Net().stem
    stem(torch.from_numpy(X))  # moves the statistics
    file = onnx.load(export(stem.eval(), tmp_path / "net.onnx", 1, {}))
    file.graph.ClearField("metadata_props")
    with pytest.warns(onward.OnwardWarning, match="would apply BatchNorm a second time"):
        assert "0.weight" in onward.load(file).state_dict()
    with pytest.warns(onward.OnwardWarning, match="no place for some statistics of BatchNorm"):
        onward.load(file).load_state_dict(stem.state_dict(), strict=False)


@pytest.mark.filterwarnings("ignore::onward.OnwardWarning")
@pytest.mark.parametrize("exporter", DEFAULTS)
def test_with_default_flags_it_trains_as_the_file_says(tmp_path, exporter):
    net = Net().eval()
    model = onward.load(export(net, tmp_path / "net.onnx", 1, DEFAULTS[exporter]))
    expected = net(torch.from_numpy(X)).detach()
    close(model(X), expected)
    report = onward.inspect(model)
    fixed = {weight.shape[-2:] for weight in report.weights if weight.role == "constant"}
    assert {(4, 4), (1, 8)} <= fixed  # the causal mask, and the LSTM's first state
    for words in (
        "untie()",
        "BatchNorm seems to be folded",
        "renamed",
        "optimize=False",
        "do_constant_folding",
    ):
        assert any(words in warning for warning in report.warnings)
    with pytest.warns(onward.OnwardWarning, match="cannot go back into the PyTorch module.*a second time"):
        assert "encoder.norm2.weight" not in model.state_dict()

    close(model.untie()(X), expected)
    assert not any("untie" in warning for warning in onward.inspect(model).warnings)
    assert moved(model, X, LABELS) == model.state_dict().keys()
    weights = model.state_dict()
    assert not np.array_equal(weights["encoder.norm1.weight"], weights["encoder.norm2.weight"])
    close(run(exported(model, tmp_path), X[:1])[0], model(X[:1]))
    assert not any("lstm" in name.lower() for name in moved(model.freeze("lstm"), X, LABELS))
