"""The same job with transformers and peft, in float32 and padded to each batch's longest row."""

import json
import sys
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer


def encoded(tokenizer, chats):
    """The loss counts the answers alone."""
    batch = tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt", return_dict=True)
    asked = tokenizer.apply_chat_template(
        [chat[:-1] for chat in chats], add_generation_prompt=True, return_dict=True
    )
    is_answer = torch.arange(batch["input_ids"].shape[1]) >= torch.tensor(
        [[len(ids)] for ids in asked["input_ids"]]
    )
    return {
        **batch,
        "labels": batch["input_ids"].masked_fill(~(is_answer & batch["attention_mask"].bool()), -100),
    }


def main(source, data, out):
    tokenizer = AutoTokenizer.from_pretrained(source, padding_side="right")
    base = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    model = get_peft_model(base, LoraConfig(r=8, lora_alpha=8, target_modules="all-linear")).train()
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, 5e-4, fused=True)
    chats = [json.loads(line)["messages"] for line in Path(data).read_text().splitlines()]
    for chosen in torch.randperm(len(chats)).split(4):
        model(**encoded(tokenizer, [chats[n] for n in chosen]), use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1)
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(out)


if __name__ == "__main__":
    main(*sys.argv[1:])
