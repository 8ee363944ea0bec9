"""A run's model knows the names of its classes."""

import numpy as np
import pytest

import onward
from onward.errors import DataError
from onward.frontend.imported.model import analysis_of
from tests.cli.conftest import run as command
from tests.frontend.imported.files_and_runs import dense, exported, normal, train

X = normal(12, 2)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classes")
    rows = [f"{a},{b},{('1', '2', '10')[i % 3]}" for i, (a, b) in enumerate(X)]
    (folder / "rows.csv").write_text("\n".join(["a,b,kind", *rows]))
    flags = "--label kind --loss cross_entropy --epochs 1 --out"
    assert command("train mlp", folder / "rows.csv", flags, folder / "run").code == 0
    return folder / "run"


def test_text_means_a_name_and_an_integer_a_position(run):
    model = onward.load(run)
    assert model.classes == onward.inspect(run / "model.onnx").classes == ("1", "2", "10")
    positions = np.arange(12) % 3
    logits = model(X)
    expected = (np.log(np.exp(logits).sum(1)) - logits[np.arange(12), positions]).mean()
    for target in (positions, np.array(model.classes)[positions]):
        assert train(model, X, target, lr=0) == [pytest.approx(expected, rel=1e-5)]
        score = onward.Trainer(model, "cross_entropy", onward.optim.SGD()).evaluate((X, target))
        assert score.loss == pytest.approx(expected, rel=1e-5)
    with pytest.raises(DataError, match="'3' is not among the model's classes"):
        train(model, X, np.full(12, "3"))
    with pytest.raises(DataError, match="NaN"):
        onward.Trainer(model, "cross_entropy", onward.optim.SGD()).evaluate((X * np.nan, positions))


def test_the_names_go_with_the_old_head(run, tmp_path):
    model = onward.load(run).new_head(4)
    assert model.classes is None
    assert onward.load(exported(model, tmp_path)).classes is None
    command("predict", tmp_path / "exported.onnx", run.parent / "rows.csv", "--out", tmp_path / "out.csv")
    assert set(np.loadtxt(tmp_path / "out.csv", delimiter=",", skiprows=1)[:, 1]) <= {0, 1, 2, 3}
    first = next(node for node in analysis_of(model).nodes if node.op_type == "Relu")
    assert onward.load(run, outputs=first.outputs[0].name).classes is None


@pytest.mark.parametrize("text", ["", "[1]", '{"class_names": 3}'])
def test_a_damaged_description_names_no_classes(text):
    file = dense()
    file.metadata_props.add(key="onward.data", value=text)
    assert onward.load(file).classes is None
