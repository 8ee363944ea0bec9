import errno
import json
import os
import random
import shutil
import signal

import pytest
from safetensors.numpy import load_file

import onward
from onward import optim
from onward.training.checkpoint import files as checkpoint
from onward.training.checkpoint.run_folder import RunFolder
from tests.training.small import assert_same_weights, make_trainer, rows, without_times


def fit(out, epochs, *, data=None, trainer=None, **options):
    trainer = trainer or make_trainer(dropout=0.2, optimizer=optim.Adam(0.01))
    trainer.fit(data or rows(), epochs, 10, out=out, verbose=False, **options)
    return trainer


def logged(out):
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    return fit(out, 3), without_times(logged(out))


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    out = tmp_path_factory.mktemp("two_epochs")
    fit(out, 2)
    return out


@pytest.fixture
def out(template, tmp_path):
    return shutil.copytree(template, tmp_path / "run")


def assert_ends_as(unbroken, out):
    assert_same_weights(fit(out, 3, resume=True), unbroken[0])
    assert without_times(logged(out)) == unbroken[1]


def test_resume_continues_or_starts(unbroken, out, tmp_path):
    assert_ends_as(unbroken, out)
    assert_ends_as(unbroken, out)
    assert_ends_as(unbroken, tmp_path / "new")
    assert sorted(path.name for path in (out / "checkpoint").iterdir()) == ["000002", "000003"]


def test_the_stored_format(out):
    folder = out / "checkpoint" / "000002"
    assert sorted(path.name for path in folder.iterdir()) == ["checkpoint.json", "state.safetensors"]
    manifest = json.loads((folder / "checkpoint.json").read_text())
    assert (manifest["version"], manifest["progress"]["updates"]) == (2, 10)
    names = load_file(folder / "state.safetensors").keys()
    assert {"model/0.weight", "optimizer/mean/0.weight", "trainer/seed", "trainer/updates"} <= names
    assert list(logged(out)[0]) == [
        "epoch",
        "train_loss",
        "train_accuracy",
        "val_loss",
        "val_accuracy",
        "seconds",
    ]


@pytest.mark.filterwarnings("ignore:fp16 brings no speed")
def test_the_loss_scale_and_the_best_weights_survive(tmp_path):
    x, y = rows()
    options = {"val": (x, (y + 1) % 3), "keep_best": True, "resume": True}
    for epochs in (2, 4):
        resumed = fit(tmp_path / "a", epochs, trainer=make_trainer(precision="fp16"), **options)
    whole = fit(tmp_path / "b", 4, trainer=make_trainer(precision="fp16"), **options)
    assert_same_weights(resumed, whole)
    first, second = ((tmp_path / run / "checkpoint/000004/state.safetensors").read_bytes() for run in "ab")
    assert first == second
    assert b"trainer/loss_scale" in first


@pytest.mark.parametrize(
    ("number", "raised"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
def test_a_signal_saves_after_the_update_and_exits(tmp_path, number, raised):
    x, y = rows()
    batches = [(x[i : i + 5], y[i : i + 5]) for i in range(0, 50, 5)]

    class Interrupted(list):
        def __iter__(self):
            yield from self[:2]
            signal.raise_signal(number)
            yield from self[2:]

    handler = signal.getsignal(number)
    with pytest.raises(raised):
        fit(tmp_path, 2, data=Interrupted(batches), trainer=make_trainer(accumulate=2))
    assert signal.getsignal(number) is handler
    assert json.loads((tmp_path / "checkpoint/000001/checkpoint.json").read_text())["progress"]["place"] == 4
    resumed = fit(tmp_path, 2, data=batches, trainer=make_trainer(accumulate=2), resume=True)
    assert_same_weights(resumed, fit(None, 2, data=batches, trainer=make_trainer(accumulate=2)))


@pytest.mark.parametrize("name", ["checkpoint.json", "state.safetensors"])
def test_a_corrupt_checkpoint_falls_back_to_the_one_before(unbroken, out, name):
    path = out / "checkpoint/000002" / name
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.warns(onward.OnwardWarning, match=r"000002 is damaged.*Resuming from .*000001"):
        assert_ends_as(unbroken, out)


@pytest.mark.filterwarnings("ignore::onward.OnwardWarning")
def test_no_mutation_of_a_checkpoint_goes_unnoticed(out):
    checkpoints, chance = RunFolder(out).checkpoints, random.Random(0)
    facts = [checkpoints.load()[0]]
    for path in sorted((out / "checkpoint/000002").iterdir()) * 100:
        intact = path.read_bytes()
        place = chance.randrange(len(intact))
        path.write_bytes(
            intact[:place] + bytes([intact[place] ^ 1 << chance.randrange(8)]) + intact[place + 1 :]
        )
        try:
            found = checkpoints.load()[0]
            assert found in facts or len(found["progress"]["history"]) == 1
        except onward.OnwardError as error:
            assert "Upgrade" in str(error)
        path.write_bytes(intact)


def test_with_no_intact_checkpoint_nothing_is_overwritten(out):
    for path in out.glob("checkpoint/*/state.safetensors"):
        path.unlink()
    with pytest.raises(onward.OnwardError, match=r"state.safetensors is missing.*None is left"):
        fit(out, 3, resume=True)
    assert len(logged(out)) == 2


def test_a_newer_format_is_refused(out):
    (out / "checkpoint/000002/checkpoint.json").write_text('{"version": 3}')
    with pytest.raises(onward.OnwardError, match=r"format 3.*Upgrade"):
        fit(out, 3, resume=True)


def test_a_full_disk_loses_no_checkpoint(unbroken, out, monkeypatch):
    def fill(_, path):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(checkpoint, "save_file", fill)
        with pytest.raises(onward.OnwardError, match=r"No space left.*intact"):
            fit(out, 3, resume=True)
    assert sorted(path.name for path in (out / "checkpoint").iterdir()) == ["000001", "000002"]
    assert_ends_as(unbroken, out)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda: {}, "holds another run. Continue it with --resume"),
        (lambda: {"resume": True, "data": rows(seed=1)}, "its data was"),
        (lambda: {"resume": True, "trainer": make_trainer()}, "its optimizer was Adam, and is now SGD"),
        (lambda: {"resume": True, "trainer": make_trainer(optimizer=optim.Adam(), seed=4)}, "its seed was 0"),
    ],
)
def test_another_run_is_refused_and_left_alone(out, options, message):
    def contents():
        return {path: path.read_bytes() for path in out.rglob("[!.]*") if path.is_file()}

    before = contents()
    with pytest.raises(onward.OnwardError, match=message):
        fit(out, 3, **options())
    assert contents() == before


def test_a_live_run_a_foreign_model_and_a_file_are_refused(out, tmp_path):
    live = RunFolder(out)
    live.claim(resume=True)
    with pytest.raises(onward.OnwardError, match="still going"):
        fit(out, 3, resume=True)
    live.release()
    (tmp_path / "model.onnx").write_bytes(b"precious")
    with pytest.raises(onward.OnwardError, match="would overwrite"):
        fit(tmp_path, 1, resume=True)
    with pytest.raises(onward.OnwardError, match="is a file"):
        fit(tmp_path / "model.onnx", 1)
