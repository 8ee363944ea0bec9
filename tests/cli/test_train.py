import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from safetensors.numpy import load_file

import onward as library
from onward import models, nn, optim
from onward.data import DataInfo, load_dataset
from onward.ir.ort import onnxruntime
from tests.cli.results import metrics, weights

QUICK = "train mlp digits --limit 70 --epochs 2"


def assert_close(first, second, tolerance):
    assert first.keys() == second.keys()
    for name in first:
        np.testing.assert_allclose(first[name], second[name], rtol=0, atol=tolerance, err_msg=name)


def test_cnn_passes_90_percent_on_digits_and_stock_onnxruntime_agrees(onward):
    shown = onward("train cnn digits").out
    history = metrics("runs/cnn-digits")
    assert [line["epoch"] for line in history] == list(range(1, 11))
    assert history[-1]["val_accuracy"] > 0.9
    assert shown.count("\nepoch") == 10
    assert "\x1b" not in shown

    digits = load_dataset("digits")
    held_out = digits.val.take(range(360))
    session = onnxruntime.InferenceSession("runs/cnn-digits/model.onnx", providers=["CPUExecutionProvider"])
    (scores,) = session.run(None, {session.get_inputs()[0].name: held_out.inputs["x"]})
    assert (scores.argmax(1) == held_out.target).mean() == history[-1]["val_accuracy"]
    assert DataInfo.from_json(session.get_modelmeta().custom_metadata_map["onward.data"]) == digits.info


@pytest.mark.parametrize(
    "flags", ["--bs 16 --accumulate 2", "--batch-size 32 --no-graph", "--bs 32 --sequential --recompute"]
)
def test_ways_to_run_a_step_end_on_the_same_weights(onward, flags):
    onward(QUICK, "--bs 32 --out plain")
    onward(QUICK, flags, "--out other")
    assert_close(weights("plain"), weights("other"), 1e-5)


USUAL = {"momentum": 0.9, "weight_decay": 1e-5}
GROUPS = {"*.bias": {"lr": 0.5, "weight_decay": 0}}


@pytest.mark.parametrize(
    ("flags", "loss", "optimizer"),
    [
        ("", {}, optim.SGD(0.005, **USUAL)),
        (
            "--learning-rate 0.1 --momentum 0.5 --nesterov --weight-decay 0.01 --clip-norm 0.5",
            {},
            optim.SGD(0.1, 0.5, nesterov=True, weight_decay=0.01, clip_norm=0.5),
        ),
        (
            "--optimizer AdamW --betas 0.8,0.9 --eps 1e-4 --schedule cosine --warmup 1 --min-lr 1e-4",
            {},
            optim.AdamW(betas=(0.8, 0.9), eps=1e-4, schedule=optim.Warmup(1, optim.CosineDecay(3, 0.1))),
        ),
        (
            "--optimizer rmsprop --alpha 0.5 --schedule step --step-size 1 --gamma 0.5",
            {},
            optim.RMSprop(alpha=0.5, schedule=optim.StepDecay(2, 0.5)),
        ),
        (
            "--optimizer adagrad --schedule exponential --group *.bias:lr=0.5,weight-decay=0",
            {},
            optim.Adagrad(schedule=optim.ExponentialDecay(0.9, 2), groups=GROUPS),
        ),
        (
            "--label-smoothing 0.1 --ignore-index 3 --class-weights 1,2,1,2,1,2,1,2,1,2",
            {"label_smoothing": 0.1, "ignore_index": 3, "weight": [1.0, 2.0] * 5},
            optim.SGD(0.005, **USUAL),
        ),
    ],
)
def test_flags_mean_what_the_python_arguments_do(onward, flags, loss, optimizer):
    onward(QUICK, flags, "--seed 5 --threads 1 --device cpu --out run")
    digits = load_dataset("digits")
    library.manual_seed(5)
    model = models.build("mlp", digits.info)
    trainer = library.Trainer(model, nn.CrossEntropyLoss(**loss), optimizer, seed=5, threads=1)
    trainer.fit(digits.train.head(70), 2, verbose=False)
    assert_close(weights("run"), model.state_dict(), 1e-7)


def test_runs_get_folders_of_their_own_and_resume_takes_the_latest(onward, refusal):
    onward("train mlp digits --limit 9 --epoch 1")
    assert onward("train mlp digits --limit 9 --max-epoch 1 --quiet") == (0, "", "")
    assert "Resuming in epoch 2" in onward("train mlp digits --limit 9 --epochs 2 --resume").out
    assert (len(metrics("runs/mlp-digits")), len(metrics("runs/mlp-digits-2"))) == (1, 2)
    assert "holds another run" in refusal(QUICK, "--out runs/mlp-digits")
    assert "its model was" in refusal("train cnn digits --limit 9 --resume --out runs/mlp-digits")


def test_patience_and_keep_best(onward):
    onward("train mlp digits --limit 30 --lr 1 --epochs 30 --patience 2 --keep-best --out run")
    losses = [line["val_loss"] for line in metrics("run")]
    assert len(losses) < 30
    assert json.loads(onward("eval run digits --limit 30 --json").out)["loss"] == pytest.approx(min(losses))


def test_a_model_and_a_loss_from_a_python_file(onward, refusal):
    Path("net.py").write_text(
        "from onward import nn\n"
        "def make(info):\n    return nn.Sequential(nn.Flatten(), nn.Linear(64, info.classes))\n"
        "def broken():\n    return 1 / 0\n"
        "def nothing():\n    pass\n"
        "def doubled(output, target):\n"
        "    total, count = nn.CrossEntropyLoss()(output, target)\n    return 2 * total, count\n"
    )
    onward("train net.py:make digits --limit 20 --epochs 1 --lr 0 --out plain")
    onward("train net.py:make digits --limit 20 --epochs 1 --lr 0 --loss net.py:doubled --out twice")
    assert metrics("twice")[0]["val_loss"] == pytest.approx(2 * metrics("plain")[0]["val_loss"])
    assert b"doubled" not in Path("twice/model.onnx").read_bytes()
    assert "net.py, line 5: ZeroDivisionError" in refusal("train net.py:broken digits")
    assert "returns a NoneType" in refusal("train net.py:nothing digits")
    assert "It defines: make, broken" in refusal("train net.py digits")


@pytest.mark.parametrize(
    ("loss", "target"),
    [
        ("", lambda x: x[:, :2] * 2),
        ("--loss huber --delta 0.5", lambda x: np.round(x[:, 0] * 3).astype(int)),
        ("--loss l1", lambda x: x[:, 0] > 0),
        ("--loss bce --pos-weight 2", lambda x: x[:, :3] > 0),
        ("--loss margin-ranking --margin 1", lambda x: np.sign(x[:, 0]).astype(int)),
        ("--ignore-index -1", lambda x: np.where(x[:, 1] > 1, -1, x[:, 0] > 0)),
    ],
)
def test_the_loss_decides_what_a_files_target_means_and_eval_remembers_it(onward, loss, target):
    x = np.random.default_rng(0).normal(size=(80, 4))
    np.savez("rows.npz", x=x, y=target(x))
    onward("train mlp rows.npz --epochs 3 --bs 20 --val rows.npz --out run", loss)
    history = metrics("run")
    assert history[-1]["val_loss"] < history[0]["val_loss"]
    assert json.loads(onward("eval run rows.npz --json").out)["loss"] == pytest.approx(
        history[-1]["val_loss"]
    )


def test_val_split_holds_rows_out(onward):
    np.savez("rows.npz", features=np.eye(10), y=np.arange(10) % 2)
    assert (
        "8 rows of 10, 2 classes; 2 held out" in onward("train mlp rows.npz --epochs 1 --val-split 0.2").out
    )


def test_a_flag_without_effect_is_pointed_out(onward):
    warned = onward(QUICK, "--optimizer adam --momentum 0.5 --delta 2 --gamma 0.5").err
    assert all(f"warning: --{flag} has no effect" in warned for flag in ("momentum", "delta", "gamma"))


def test_compile_writes_a_step_that_plain_onnxruntime_trains_with(onward):
    onward("compile mlp digits --bs 32 --lr 0.1 --out step")
    onnx.checker.check_model("step/step.onnx")
    session = onnxruntime.InferenceSession("step/step.onnx", providers=["CPUExecutionProvider"])
    batch, state, losses = (
        load_dataset("digits").train.take(range(32)),
        load_file("step/state.safetensors"),
        [],
    )
    for _ in range(5):
        feeds = {"x": batch.inputs["x"], "target": batch.target, **state}
        loss, *new = session.run(["loss", *(f"next.{name}" for name in state)], feeds)
        state = dict(zip(state, new, strict=True))
        losses.append(loss)
    assert (np.diff(losses) < 0).all()


DEEP = {("resnet", "cifar10"), ("xception", "mnist")}


@pytest.mark.parametrize(
    ("model", "data"),
    [
        pytest.param(
            model, data, marks=() if model in ("mlp", "cnn") or (model, data) in DEEP else pytest.mark.long
        )
        for model in ("mlp", "cnn", "resnet", "xception")
        for data in ("mnist", "cifar10", "cifar100")
    ],
)
def test_each_model_trains_evaluates_and_trains_again(onward, shared, model, data):
    onward(
        "train",
        model,
        data,
        "--limit 4 --epochs 2 --lr 0.001 --no-augment --out run --data-dir",
        shared("data"),
    )
    first, second = metrics("run")
    assert second["train_loss"] < first["train_loss"]
    assert np.isfinite([first["val_loss"], second["val_loss"]]).all()


BRANCHING = """
from onward import nn

class Net(nn.Module):
    def __init__(self):
        self.bright, self.dark = nn.Linear(64, 10), nn.Linear(64, 10)

    def forward(self, x):
        return (self.bright if x.mean() > 0.3 else self.dark)(x.flatten(1))
"""


def test_a_model_that_branches_on_its_data_ends_as_weights(onward, refusal):
    Path("net.py").write_text(BRANCHING)
    assert "--no-graph" in refusal("train net.py:Net digits --limit 70 --epochs 1")
    result = onward("train net.py:Net digits --limit 70 --epochs 1 --no-graph --out run")
    assert "model.safetensors" in result.out
    assert "dark.weight" in load_file("run/model.safetensors")
    answers = onward("predict net.py:Net digits --limit 5 --weights run/model.safetensors").out
    assert len(answers.splitlines()) == 6


def test_a_model_in_the_hugging_face_cache_is_named_after_its_repository(onward, digits_run):
    repository = Path("hub/models--owner--tiny-net")
    link, blob = repository / "snapshots/0a1b/onnx/model.onnx", repository / "blobs/9f8e"
    for path in (link, blob):
        path.parent.mkdir(parents=True)
    blob.write_bytes((digits_run / "model.onnx").read_bytes())
    link.symlink_to("../../../blobs/9f8e")
    assert "model    tiny-net: " in onward("train", link, "digits --epochs 1 --lr 0.05").out
    assert Path("runs/tiny-net-digits/model.onnx").exists()
