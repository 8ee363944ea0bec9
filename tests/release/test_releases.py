"""What each release offered is still offered, and what it stored still opens. `write.py` made the folders."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from safetensors.numpy import load_file, save_file

import onward as library
from onward.data import DataInfo, load_dataset
from tests import launching
from tests.cli.conftest import in_empty_folder, onward  # noqa: F401
from tests.cli.results import metrics, table
from tests.release import offered

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/runs.json"))


def stored(release, name):
    return json.loads((release / f"{name}.json").read_text())


each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
each_run = pytest.mark.parametrize(
    ("release", "name", "run"),
    [
        pytest.param(release, name, run, id=f"{release.name}-{name}")
        for release in RELEASES
        for name, run in stored(release, "runs").items()
    ],
)


@pytest.fixture
def copied(release, tmp_path):
    shutil.copytree(release, tmp_path, dirs_exist_ok=True)


@pytest.fixture
def command(request):
    return request.getfixturevalue("onward")


def assert_answers_as(command, folder, data, expected):
    command("predict", folder, data, "--raw --out now.npy")
    np.testing.assert_allclose(np.load("now.npy"), np.load(expected), rtol=1e-4, atol=1e-4)


@each_run
def test_a_run_predicts_the_same(command, copied, release, name, run):
    assert_answers_as(command, f"trained/{name}", run["data"], f"trained/{name}.npy")
    answers = table(command(f"predict trained/{name}", run["data"]).out)
    for now, then in zip(answers, table(run["answers"]), strict=True):
        assert list(now) == list(then)
        for column, cell in then.items():
            if column in ("row", "label", "file", "text"):
                assert now[column] == cell
            else:
                assert float(now[column]) == pytest.approx(float(cell), rel=1e-5, abs=2e-4)


@each_run
def test_a_run_resumes_as_it_would_have(command, copied, release, name, run):
    folder, before = f"trained/{name}", metrics(f"trained/{name}")
    resume = f"{run['train']} --epochs {run['epochs'] + 1} --out {folder} --resume"
    if "--workers" in resume:
        script = f"import os; os.chdir({str(Path.cwd())!r}); from onward.cli import main; main()"
        code, shown = launching.launch(2, "-c", script, *resume.replace("--workers 2", "").split())
        assert code == 0, shown
    else:
        result = command(resume)
        shown = result.out + result.err
    assert f"Resuming in epoch {run['epochs'] + 1}" in shown
    assert "other settings" not in shown
    *earlier, last = metrics(folder)
    assert earlier == before
    for key in run["next_epoch"].keys() - {"seconds"}:
        then = run["next_epoch"][key]
        assert last[key] == (None if then is None else pytest.approx(then, rel=1e-4, abs=1e-5))
    assert_answers_as(command, folder, run["data"], f"trained/{name}.resumed.npy")


@pytest.mark.filterwarnings("ignore::onward.OnwardWarning")
@pytest.mark.parametrize("release", [Path(__file__).parent / "c6ece6c"], ids=["c6ece6c"])
def test_a_table_that_is_read_otherwise_today_resumes_in_python_with_like(copied, release):
    def resume(like):
        data = load_dataset("plants.csv", label="height", like=like)
        model = library.models.build("mlp", data.info)
        trainer = library.Trainer(model, "mse", library.optim.RMSprop())
        return trainer.fit(data, done + 1, out="trained/regression", resume=True, verbose=False)

    done = stored(release, "runs")["regression"]["epochs"]
    with pytest.raises(library.OnwardError, match=r"holds another run.*'onward.data', as `like=`"):
        resume(None)
    metadata = {entry.key: entry.value for entry in onnx.load("trained/regression/model.onnx").metadata_props}
    assert len(resume(DataInfo.from_json(metadata["onward.data"]))) == done + 1


@each_release
def test_a_portable_step_still_trains_and_its_weights_come_back(copied, release):
    session = onnxruntime.InferenceSession("step/step.onnx", providers=["CPUExecutionProvider"])
    metadata = session.get_modelmeta().custom_metadata_map
    manifest, state = json.loads(metadata["onward.step"]), load_file("step/state.safetensors")
    batch = load_dataset("photos").train.take(range(18))
    feeds = {manifest["inputs"][0]: batch.inputs["x"], manifest["target"]: batch.target}
    losses = []
    for _ in range(30):
        loss, *new = session.run([manifest["loss"], *manifest["state"].values()], feeds | state)
        state = dict(zip(manifest["state"], new, strict=True))
        losses.append(loss)
    assert losses[-1] < losses[0] / 2
    save_file(state, "trained.safetensors", metadata=metadata)
    model = library.load("convnet.onnx").new_head(3)
    library.load_weights(model, "trained.safetensors")
    assert manifest["weights"].keys() == model.state_dict().keys()
    for name, array in model.state_dict().items():
        np.testing.assert_array_equal(array, state[manifest["weights"][name]])


def broken_calls(then, now):
    """Why a call that fitted the arguments `then` would fail, or mean something else, with those of `now`."""
    by_position = then[: then.index("*")] if "*" in then else then
    names = [argument.partition("=")[0] for argument in now]
    if names[: len(by_position)] != [argument.partition("=")[0] for argument in by_position]:
        yield "the order has changed"
    for argument in then:
        if argument not in ("*", *now) and ("=" in argument or argument not in names):
            yield f"{argument} is gone, or has another default"
    yield from (f"{a} is now required" for a in now if a not in then and "=" not in a and a[0] != "*")


@each_release
def test_every_name_and_argument_is_still_offered(release):
    then, now = stored(release, "names"), offered.public_names()
    assert not then.keys() - now.keys()
    faults = {name: list(broken_calls(arguments, now[name])) for name, arguments in then.items() if arguments}
    assert not {name: found for name, found in faults.items() if found}


@pytest.mark.parametrize(
    ("now", "breaks"),
    [
        (["a", "b=1", "c=2", "*", "k=0", "new=1"], False),
        (["a=0", "b=1", "k=0"], False),
        (["b=1", "a=0", "*", "k=0"], True),
        (["a", "*", "b=1", "k=0"], True),
        (["a", "b=2", "*", "k=0"], True),
        (["a", "b=1"], True),
        (["a", "b=1", "*", "k=0", "new"], True),
    ],
)
def test_the_comparison_finds_what_breaks_a_caller(now, breaks):
    assert any(broken_calls(["a", "b=1", "*", "k=0"], now)) == breaks


@each_release
def test_every_command_and_flag_is_still_offered(release):
    now = offered.flags()
    for name, flags in stored(release, "flags").items():
        assert flags.items() <= now[name].items()
