"""What a user would write with transformers and peft in place of a command.

`python peer_scripts.py NAME ARGUMENTS` runs one. None imports moe-train, and each imports only what
it needs, since its imports are part of its time. Keep each at its fastest settings.
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HAS_BF16 = DEVICE == "cuda" or bool(torch.cpu.get_capabilities().get("avx512_bf16"))
DTYPE = torch.bfloat16 if HAS_BF16 else torch.float32
PROMPT = "Tell me about the sea."
EVAL_LENGTH = 256
TRAIN_LENGTH = 128
TRAIN_BATCH = 2


def load(name: str) -> tuple[Any, Any]:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=DTYPE).to(DEVICE)
    return model, AutoTokenizer.from_pretrained(name)


def sequences(tokenizer: Any, file: str, length: int) -> list[torch.Tensor]:
    """Return the file's tokens in whole sequences of that length."""
    texts = [json.loads(line)["text"] for line in Path(file).read_text().splitlines()]
    ids = [id_ for text in tokenizer(texts).input_ids for id_ in (*text, tokenizer.eos_token_id)]
    return [part for part in torch.tensor(ids).split(length) if len(part) == length]


@torch.inference_mode()
def evaluate(name: str, file: str) -> None:
    model, tokenizer = load(name)
    ids = torch.stack(sequences(tokenizer, file, EVAL_LENGTH)).to(DEVICE)
    losses = [len(part) * model(part, labels=part, use_cache=False).loss for part in ids.split(4)]
    print(sum(losses) / len(ids))


@torch.inference_mode()
def generate(name: str, tokens: str, kind: str = "text") -> None:
    model, tokenizer = load(name)
    if kind == "chat":
        turns = [{"role": "user", "content": PROMPT}]
        inputs = tokenizer.apply_chat_template(
            turns, add_generation_prompt=True, return_tensors="pt"
        )
    else:
        inputs = tokenizer(PROMPT, return_tensors="pt")
    [ids] = model.generate(
        **inputs.to(DEVICE),
        min_new_tokens=int(tokens),
        max_new_tokens=int(tokens),
        do_sample=True,
        temperature=0.8,
        top_p=0.95,
    )
    print(tokenizer.decode(ids))


def finetune(name: str, train_file: str, val_file: str, steps: str) -> None:
    """Train adapters on the matrices that ours go on, validating before and after."""
    import peft

    model, tokenizer = load(name)
    stacks = [key for key, weight in model.named_parameters() if weight.ndim == 3]
    matrices = ["q_proj", "k_proj", "v_proj", "o_proj"]
    lora = peft.LoraConfig(r=8, lora_alpha=16, target_modules=matrices, target_parameters=stacks)
    model = peft.get_peft_model(model, lora)
    train(model, tokenizer, train_file, val_file, steps, eval_on_start=True)


def pretrain(name: str, train_file: str, val_file: str, steps: str) -> None:
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name), dtype=torch.float32)
    train(model, AutoTokenizer.from_pretrained(name), train_file, val_file, steps)


def train(
    model: Any, tokenizer: Any, train_file: str, val_file: str, steps: str, **options: Any
) -> None:
    from transformers import Trainer, TrainingArguments

    train_rows, val_rows = (
        [{"input_ids": ids, "labels": ids} for ids in sequences(tokenizer, file, TRAIN_LENGTH)]
        for file in (train_file, val_file)
    )
    arguments = TrainingArguments(
        "out",
        max_steps=int(steps),
        per_device_train_batch_size=TRAIN_BATCH,
        eval_strategy="steps",
        eval_steps=int(steps),
        prediction_loss_only=True,
        use_cpu=DEVICE == "cpu",
        **options,
    )
    Trainer(
        model,
        arguments,
        train_dataset=train_rows,
        eval_dataset=val_rows,
        processing_class=tokenizer,
    ).train()


def merge(name: str, adapter: str) -> None:
    import peft

    model, tokenizer = load(name)
    peft.PeftModel.from_pretrained(model, adapter).merge_and_unload().save_pretrained("out")
    tokenizer.save_pretrained("out")


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
