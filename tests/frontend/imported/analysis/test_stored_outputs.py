"""An output that no input reaches, such as a policy's version number, is no answer."""

import numpy as np
import onnx
import pytest

import onward
from onward.training.preparation.needs import output_width
from tests.cli.conftest import run as command
from tests.frontend.imported.files_and_runs import close, exported, model_from, moved, normal, roles, run

X, W = normal(8, 4), normal(4, 3)
LABELS = (X @ W).argmax(axis=1)


def policy(nodes="version = Identity(stored)", name="stored", stored=(3,)):
    return model_from(
        f"g (float[N, 4] x) => (float[?] version, float[N, 3] actions) {{ {nodes} actions = MatMul(x, w) }}",
        {"w": W, name: np.array(stored, np.float32)},
    )


@pytest.mark.parametrize(
    "file",
    [
        policy(),
        policy("", "version", (1.5,)),
        policy("version = Identity(stored)", stored=(3, 2)),
        policy("rows = Shape<end = 1>(x) version = Expand(stored, rows)"),
    ],
)
@pytest.mark.parametrize("graph", [True, False])
def test_the_loss_and_the_accuracy_read_the_actions(file, graph):
    model = onward.load(file)
    assert list(dict(model.named_parameters())) == ["w"]
    assert output_width(model) == 3
    assert (
        onward.Trainer(model, "cross_entropy", onward.optim.SGD(), graph=graph).evaluate((X, LABELS)).accuracy
        == 1
    )
    score = onward.Trainer(model, "mse", onward.optim.SGD(), graph=graph).evaluate((X, X @ W + 2))
    close(score.loss, 4)


def test_a_new_head_replaces_the_actions(tmp_path):
    model = onward.load(policy()).new_head(5)
    assert moved(model, X, LABELS) == {"w"}
    version, actions = run(exported(model, tmp_path), X)
    assert (version.tolist(), actions.shape) == ([3], (8, 5))


def test_predict_reads_the_actions(tmp_path):
    onnx.save(policy(), tmp_path / "policy.onnx")
    np.savez(tmp_path / "rows.npz", x=X, y=LABELS)
    command("predict", tmp_path / "policy.onnx", tmp_path / "rows.npz", "--out", tmp_path / "out.csv")
    assert np.array_equal(np.loadtxt(tmp_path / "out.csv", delimiter=",", skiprows=1)[:, 1], LABELS)


def test_a_spread_that_is_only_returned_still_trains_under_a_loss_that_reads_it():
    file = policy("version = Identity(log_std)", "log_std", (0,))
    file.producer_name = "pytorch"
    file.graph.metadata_props.add(
        key="pkg.torch.export.ExportedProgram.graph_signature", value="p: PARAMETER target='log_std'"
    )
    assert moved(onward.load(file), X, X @ W, lambda out, y: (out[1] - y + out[0] - 1) ** 2) == {
        "w",
        "log_std",
    }
    assert roles(policy("version = Exp(spread)", "spread", (0, 0, 0)))["spread"] == "parameter"
