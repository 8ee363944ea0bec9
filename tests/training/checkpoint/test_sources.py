import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import onward
from onward import nn
from onward.cli import main
from onward.training.checkpoint import sources
from tests.launching import launch
from tests.training.checkpoint.fine_tuning import SHAPES, fit, proto, with_lora, written
from tests.training.small import assert_same_weights, rows


@pytest.fixture
def base(tmp_path):
    return written(tmp_path / "base.onnx")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "run"


def manifest(out):
    return json.loads(max(out.glob("checkpoint/*/checkpoint.json")).read_text())


def left_out(out):
    return {source["file"]: set(source["sha256"]) for source in manifest(out)["sources"]}


def stored(out):
    names = load_file(max(out.glob("checkpoint/*/state.safetensors")))
    return {name.removeprefix("model/") for name in names if name.startswith("model/")}


def frozen(source, *names):
    model = onward.load(source)
    for name in names:
        model.freeze(name)
    return model


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.float64])
def test_lora_stores_only_adapters_and_resumes_exactly_from_a_copy_of_the_file(tmp_path, out, dtype):
    base = written(tmp_path / "base.onnx", dtype=dtype)
    fit(with_lora(base), out, 1)
    assert left_out(out) == {str(base): set(SHAPES)}
    assert stored(out) == {"w1.lora_A", "w1.lora_B", "w2.lora_A", "w2.lora_B"}
    moved = base.rename(tmp_path / "moved.onnx")
    assert_same_weights(fit(with_lora(moved), out, 2), fit(with_lora(moved), None, 2))
    assert left_out(out) == {str(moved): set(SHAPES)}


def test_two_ranks_resume_exactly_and_both_refuse_a_changed_file(tmp_path, base, out):
    written(tmp_path / "changed.onnx", changed="w2")
    assert launch(2, "-m", "tests.training.checkpoint.fine_tuning", tmp_path) == (0, "")
    assert left_out(out) == {str(base): set(SHAPES)}
    for rank in range(2):
        assert (
            f"{base}, and this model has other values for 'w2'." in (tmp_path / f"refusal{rank}").read_text()
        )


def test_each_tensor_is_hashed_once_in_a_run_and_in_chunks(base, out, monkeypatch):
    hashed, sha256 = [], sources._sha256
    fit(with_lora(base), out, 1)
    monkeypatch.setattr(sources, "_CHUNK_ELEMENTS", 7)
    monkeypatch.setattr(sources, "_sha256", lambda state: hashed.append(state) or sha256(state))
    fit(with_lora(base), out, 3, checkpoint_every=0)
    assert len(hashed) == len(SHAPES)


@pytest.mark.parametrize("is_gone", [False, True])
def test_a_changed_or_missing_source_is_named_and_nothing_is_lost(base, out, is_gone):
    def contents():
        return {path: path.read_bytes() for path in out.rglob("[!.]*") if path.is_file()}

    fit(with_lora(base), out, 1)
    before = contents()
    base.unlink()
    # The run's own model is no substitute, as it has the adapters merged in.
    model = with_lora(out if is_gone else written(base, changed="b1"))
    with pytest.raises(onward.OnwardError) as caught:
        fit(model, out, 2)
    gone, names = (", which is gone", "'w1' and 1 more") if is_gone else ("", "'b1'")
    assert f"came from {base}{gone}, and this model has other values for {names}." in str(caught.value)
    assert contents() == before
    assert_same_weights(fit(with_lora(written(base)), out, 2), fit(with_lora(base), None, 2))


def test_a_model_proto_is_a_source_without_a_path(out):
    fit(with_lora(proto()), out, 1)
    assert left_out(out) == {None: set(SHAPES)}
    with pytest.raises(onward.OnwardError, match=r"a model in memory.*'w1'"):
        fit(with_lora(proto(changed="w1")), out, 2)
    assert_same_weights(fit(with_lora(proto()), out, 2), fit(with_lora(proto()), None, 2))


def test_each_imported_file_is_recorded_and_a_frozen_python_layer_is_stored(tmp_path, base, out):
    def build(seed):
        onward.manual_seed(seed)
        model = nn.Sequential(frozen(base, "*"), nn.Linear(3, 6), frozen(other, "w1"))
        model.freeze("1.*")
        return model

    other = written(tmp_path / "other.onnx", changed="w1")
    fit(build(0), out, 1)
    assert left_out(out) == {str(base): {"0.w1", "0.b1", "0.w2"}, str(other): {"2.w1"}}
    assert stored(out) == {"1.weight", "1.bias", "2.b1", "2.w2"}
    assert_same_weights(fit(build(1), out, 2), fit(build(0), None, 2))


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_frozen_new_head_and_an_assigned_weight_are_stored(tmp_path, out, dtype):
    def build(seed):
        onward.manual_seed(seed)
        model = onward.load(base).new_head(4)
        model.load_state_dict({"b1": np.full(16, seed, np.float32)}, strict=False)
        model.train_only("w1")
        return model

    base = written(tmp_path / "base.onnx", dtype=dtype)
    names = fit(build(0), out, 1).model.state_dict().keys()
    assert (left_out(out), stored(out)) == ({}, set(names))
    assert_same_weights(fit(build(1), out, 2), fit(build(0), None, 2))


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_freezing_may_change_between_runs(tmp_path, out, dtype):
    base = written(tmp_path / "base.onnx", dtype=dtype)
    first = fit(frozen(base, "w1"), out, 1).model.state_dict()
    with pytest.raises(onward.OnwardError, match="other values for 'w1'"):
        fit(onward.load(proto(dtype, changed="w1")), out, 2)
    model = frozen(base, "w2")
    dict(model.named_parameters())["w1"].make_writable()
    second = fit(model, out, 2).model.state_dict()
    np.testing.assert_array_equal(second["w2"], first["w2"])
    assert not np.array_equal(second["w1"], first["w1"])
    assert (left_out(out), stored(out)) == ({}, set(SHAPES))
    np.testing.assert_equal(fit(frozen(base, "w1"), out, 2).model.state_dict(), second)


def test_the_best_weights_survive_also_if_more_of_them_train_after_a_resume(base, out):
    x, y = rows(40)
    options = {"val": (x, (y + 1) % 3), "keep_best": True}
    best = fit(frozen(base, "w1"), None, 1)
    assert_same_weights(fit(frozen(base, "w1"), out, 2, **options), best)
    assert "model/w1" not in load_file(max(out.glob("checkpoint/*/best.safetensors")))
    for epochs, names in ((3, ["w1"]), (4, []), (5, ["w1"])):
        assert_same_weights(fit(frozen(base, *names), out, epochs, **options), best)
        assert manifest(out)["progress"]["kept_epoch"] == 1


def test_a_run_of_format_1_goes_on_in_format_2_without_its_frozen_weights(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).parents[2] / "release/c6ece6c", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    run, out = json.loads(Path("runs.json").read_text())["lora"], Path("trained/lora")
    everything = stored(out)
    assert manifest(out)["version"] == 1
    for epochs in (3, 4):
        with pytest.raises(SystemExit, match="0"):
            main(f"{run['train']} --epochs {epochs} --out {out} --resume -q".split())
        assert (manifest(out)["version"], len(manifest(out)["progress"]["history"])) == (2, epochs)
        in_source = left_out(out)[str(Path("convnet.onnx").absolute())]
        assert in_source and stored(out) == everything - in_source
