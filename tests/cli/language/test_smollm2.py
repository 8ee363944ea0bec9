"""The real SmolLM2-135M, beside peft and onnxruntime-genai."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import onward as library
from tests.cli.results import metrics

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def files(tmp_path_factory, shared):
    for name in ("onnxruntime_genai", "peft", "transformers"):
        pytest.importorskip(name)
    from benchmarks.language import material

    root = tmp_path_factory.mktemp("smollm2")
    material.download(root / "hf")
    for precision in ("int4", "fp32"):
        material.build(root / precision, root / "hf", precision)
    for name, count, split in (("four", 4, "train"), ("train", 240, "train"), ("test", 60, "test")):
        material.write_chats(root / f"{name}.jsonl", shared("data"), root / "hf", count, (60, 110), split)
    return root


def chats_in(path):
    return [json.loads(line)["messages"] for line in path.read_text().splitlines()]


def dequantize(model, folder):
    for name, weight in library.load(folder / "model.onnx").named_parameters():
        module, matrix = (
            name.partition(".MatMul")[0].replace(".attn.", ".self_attn."),
            torch.tensor(weight.numpy()),
        )
        parts = zip("qkv", matrix.split([576, 192, 192]), strict=True) if "qkv" in name else [("", matrix)]
        for letter, part in parts if name.endswith("Q4") else ():
            model.get_submodule(module.replace("qkv", letter)).weight.data.copy_(part)


@pytest.mark.parametrize("precision", ["fp32", "int4"])
def test_losses_follow_peft_for_20_steps(onward, files, precision):
    import peft
    import transformers

    from benchmarks.language.with_peft import encoded

    train = "train", files / precision, files / "four.jsonl", "--lora 8 --target native --optimizer adam"
    onward(*train, "--lr 0 --epochs 1 --out start")
    onward("export start --adapter --out peft/adapter_model.safetensors")
    onward(*train, "--lr 2e-4 --epochs 20 --out run")
    base = transformers.AutoModelForCausalLM.from_pretrained(files / "hf", dtype=torch.float32)
    if precision == "int4":
        dequantize(base, files / precision)
    model = peft.PeftModel.from_pretrained(base, "peft", is_trainable=True)
    for attention in (
        layer.self_attn for layer in base.model.layers
    ):  # the file has one matrix for the three
        attention.k_proj.lora_A = attention.v_proj.lora_A = attention.q_proj.lora_A
    batch = encoded(
        transformers.AutoTokenizer.from_pretrained(files / "hf", padding_side="right"),
        chats_in(files / "four.jsonl"),
    )
    optimizer, losses = (
        torch.optim.Adam([weight for weight in model.parameters() if weight.requires_grad], 2e-4),
        [],
    )
    for _ in range(20):
        optimizer.zero_grad()
        (loss := model(**batch).loss).backward()
        optimizer.step()
        losses.append(loss.item())
    np.testing.assert_allclose([epoch["train_loss"] for epoch in metrics("run")], losses, atol=1e-3)
    assert losses[-1] < losses[0] / 2


def answers(folder, chats, adapter=None):
    import onnxruntime_genai as genai

    model = genai.Model(str(folder))
    tokenizer, adapters = genai.Tokenizer(model), genai.Adapters(model)
    if adapter:
        adapters.load(adapter, "taught")
    for chat in chats:
        prompt = tokenizer.encode(
            tokenizer.apply_chat_template(json.dumps(chat[:1]), add_generation_prompt=True)
        )
        (options := genai.GeneratorParams(model)).set_search_options(max_length=len(prompt) + 8)
        generator = genai.Generator(model, options)
        if adapter:
            generator.set_active_adapter(adapters, "taught")
        generator.append_tokens(prompt)
        while not generator.is_done():
            generator.generate_next_token()
        yield tokenizer.decode(generator.get_sequence(0)[len(prompt) :])


def test_genai_gives_the_taught_answers(onward, files):
    onward("train", files / "int4", files / "train.jsonl", "--lora 8 --target native --out run")
    onward("export run --adapter --out taught.onnx_adapter")
    chats = chats_in(files / "test.jsonl")
    taught, found = [chat[1]["content"] for chat in chats], list(answers(Path("run"), chats))
    print(f"{np.mean(np.equal(found, taught)):.1%} of the answers are right.")
    assert set(found) == set(taught)
    assert np.mean(np.equal(found, taught)) > 0.7
    assert list(answers("taught-base", chats, "taught.onnx_adapter")) == found
    assert set(answers("taught-base", chats[:5])).isdisjoint(taught)
