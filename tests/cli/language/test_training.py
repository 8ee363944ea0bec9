"""The task lm gives the gradients of PyTorch row by row, and hands the model back."""

import json
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from safetensors.numpy import load_file

from onward.frontend.imported.language import chunked_head
from tests.cli.language import tiny
from tests.cli.results import metrics, table
from tests.frontend.imported.files_and_runs import close, initializers

pytest.importorskip("tokenizers")
PLAIN_SGD = "--optimizer sgd --momentum 0 --weight-decay 0 --bs 16"
LEARNING = "--lora 8 --optimizer adam --lr 0.01 --epochs 25"


def adapters(run):
    return load_file(f"{run}/adapters.safetensors")


def assert_follows(run, loss_of, weights, steps):
    optimizer, losses = torch.optim.SGD(weights, 0.1), []
    for _ in range(steps):
        optimizer.zero_grad()
        (loss := loss_of()).backward()
        optimizer.step()
        losses.append(loss.item())
    close([epoch["train_loss"] for epoch in metrics(run)], losses, 1e-4)
    assert losses[-1] < 0.9 * losses[0]


@pytest.mark.parametrize(
    ("precision", "target"),
    [("int4", "portable"), ("int4", "native"), ("fp32", "portable"), ("fp16", "portable")],
)
def test_lora_follows_pytorch_for_20_steps(onward, monkeypatch, precision, target):
    monkeypatch.setattr(chunked_head, "SCORES_AT_ONCE", 30 * tiny.VOCABULARY)
    matrices, chats = tiny.write_llama("base", precision), tiny.write_chats()
    train = partial(onward, "train base chats.jsonl --lora 4 --target", target, PLAIN_SGD)
    assert "lm (guessed" in train("--lr 0 --epochs 1 --out start").out
    train("--lr 0.1 --epochs 20 --out run")
    factors = {name: torch.tensor(array, requires_grad=True) for name, array in adapters("start").items()}
    assert len(factors) == 2 * (len(matrices) - 1)

    def loss_of():
        pairs = {name: [x for key, x in sorted(factors.items()) if key.startswith(name)] for name in matrices}
        tuned = {name: matrices[name] + (pair[1] @ pair[0] if pair else 0) for name, pair in pairs.items()}
        return tiny.mean_loss(partial(tiny.llama, tuned), chats)

    assert_follows("run", loss_of, factors.values(), 20)
    score = json.loads(onward("eval run chats.jsonl --json").out)
    assert score["perplexity"] == pytest.approx(
        loss_of().exp().item(), rel=1e-2 if precision == "fp16" else 1e-4
    )


@pytest.mark.parametrize("form", ["positions", "rows", "stored mask", "merged"])
def test_all_weights_of_a_gpt_follow_pytorch_and_stay_tied(onward, monkeypatch, form):
    monkeypatch.setattr(chunked_head, "SCORES_AT_ONCE", 30 * tiny.VOCABULARY)
    net, chats = tiny.write_gpt("base", form), tiny.write_chats()
    onward("train base chats.jsonl --lr 0.1 --epochs 5 --out run", PLAIN_SGD)
    assert_follows("run", partial(tiny.mean_loss, net.logits, chats), net.parameters(), 5)
    tables = [
        array
        for array in initializers(onnx.load("run/model.onnx")).values()
        if tiny.VOCABULARY in array.shape
    ]
    close(tables[0], net.wte.weight.detach(), 1e-4)
    np.testing.assert_equal(tables[1], tables[0].T)
    ids = [
        tiny.WORDS.index(word)
        for word in ["<s>", "system", "w1", "w2", "</s>", "<s>", "user", "w7", "</s>", "<s>", "assistant"]
    ]
    while len(ids) < 15 and (token := net.logits(torch.tensor(ids))[-1].argmax().item()) != 2:
        ids.append(token)
    said = onward("predict run w7 --max-new-tokens 4").out
    assert said.split() == [tiny.WORDS[n] for n in ids[11:] if n > 3]


def test_ranks_accumulation_and_a_killed_run_give_the_same_adapters(onward):
    pytest.importorskip("mpi4py")
    tiny.write_llama("base", "int4")
    tiny.write_chats(count=21)
    train = "train base chats.jsonl --lora 4 --optimizer finetune --epochs 2"
    onward(train, "--out plain")
    onward(train, "--bs 1 --accumulate 4 --out accumulated")
    subprocess.run(
        [sys.executable, "-m", "onward", *train.split(), *["--bs", "2", "--workers", "2", "--out", "ranks"]],
        check=True,
    )
    dying = f"""import os, onward.cli, onward.training.loop as loop
after = loop.Loop._after_update
loop.Loop._after_update = lambda run, score: os._exit(9) if run._stepper.updates == 9 else after(run, score)
onward.cli.main({train.split()} + "--checkpoint-every 0 --out resumed".split())"""
    assert subprocess.run([sys.executable, "-c", dying]).returncode == 9
    assert "after step 8" in onward(train, "--resume --out resumed").out
    np.testing.assert_equal(adapters("resumed"), adapters("plain"))
    for run in ("accumulated", "ranks"):
        for name, array in adapters(run).items():
            close(array, adapters("plain")[name], 1e-4)


@pytest.mark.parametrize("precision", ["int4", "fp32"])
def test_the_run_and_its_adapter_give_the_taught_answers(onward, precision):
    matrices, chats = tiny.write_llama("base", precision), tiny.write_chats(count=32)
    onward("train base chats.jsonl --out run", LEARNING)
    assert [row["answer"] for row in table(onward("predict run chats.jsonl").out)] == [
        chat[-1][1] for chat in chats
    ]
    assert onward("predict run", [chats[0][0][1]]).out == "yes w5\n"
    before, after = (onnx.load(f"{folder}/model.onnx").graph for folder in ("base", "run"))
    assert (after.input, after.output) == (before.input, before.output)
    assert (len(after.node) > len(before.node)) == (precision == "int4")
    assert {path.name for path in Path("base").iterdir()} < {path.name for path in Path("run").iterdir()}

    onward("export run --adapter --out taught.onnx_adapter")
    feeds = {"input_ids": np.array([[1, 5, 9, 20]]), "attention_mask": np.ones((1, 4), np.int64)}
    feeds |= {port.name: np.zeros((1, tiny.KEY_HEADS, 0, tiny.SIZE), np.float32) for port in before.input[2:]}
    (adapter := onnxruntime.LoraAdapter()).Load("taught.onnx_adapter")
    (active := onnxruntime.RunOptions()).add_active_adapter(adapter)

    def logits(folder, options=None):
        return onnxruntime.InferenceSession(f"{folder}/model.onnx").run(["logits"], feeds, options)[0][0]

    close(logits("taught-base"), logits("base"), 1e-4)
    close(logits("taught-base", active), logits("run"), 1e-4)

    onward("export run --adapter --out peft/adapter_model.safetensors")
    saved, config = (
        load_file("peft/adapter_model.safetensors"),
        json.loads(Path("peft/adapter_config.json").read_text()),
    )
    for name in matrices.keys() - {"lm_head"}:
        modules = dict.fromkeys(
            name.replace(".attn", ".self_attn").replace("qkv", letter) for letter in "qkv"
        )
        assert modules.keys() <= set(config["target_modules"])
        a, b = ([saved[f"base_model.model.{module}.lora_{x}.weight"] for module in modules] for x in "AB")
        matrices[name] += (
            torch.tensor(np.concatenate(list(map(np.matmul, b, a)))) * config["lora_alpha"] / config["r"]
        )
    close(tiny.llama(matrices, torch.tensor([1, 5, 9, 20])), logits("run"), 1e-3)


def test_lora_on_chooses_the_layers(onward, refusal):
    tiny.write_llama("base", "int4")
    tiny.write_chats()
    train = "train base chats.jsonl --lora 2 --epochs 1 --out run"
    assert "layer matches 'nope'" in refusal(train, "--lora-on nope")
    onward(train, "--lora-on *qkv* --lora-on lm_head*")
    assert {name.partition(".MatMul")[0].rpartition(".")[2] for name in adapters("run")} == {
        "qkv_proj",
        "lm_head",
    }


def test_inspect_gives_its_verdict_first_and_takes_shapes(onward):
    tiny.write_llama("base", "int4")
    assert onward("inspect base").out.startswith("It can be trained")
    assert onward("inspect base --shape input_ids=2,5 --shape attention_mask=2,9").out.startswith("It can")
    assert "lm_head.MatMul.weight_Q4" in onward("inspect base --all").out
