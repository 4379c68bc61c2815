"""Fine-tunes Granite with LoRA on 200 chats, with every other setting at its default.

    python benchmarks/default_finetune.py short|long FOLDER

It then asks the model questions that were not in the data, and counts the exact answers.
"""

import json
import random
import subprocess
import sys
from pathlib import Path

import torch

import moe_train

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
CHATS, QUESTIONS = 200, 8


def short_chat(number):
    other = number * 7 % 23 + 2
    return f"Add {number} and {other}.", f"Sum: {number + other}. Anything else?"


def long_chat(number):
    """With its prompt it has about 300 tokens, so the last line lies beyond 256."""
    lines = [f"Step {step}: we add 2 and reach {number + 2 * step}." for step in range(1, 14)]
    return f"Count up from {number} in twos.", "\n".join([*lines, "That is all. Anything else?"])


def write_chats(path, chats):
    with path.open("w") as file:
        for question, answer in chats:
            turns = [
                {"role": "user", "content": question},
                {"role": "assistant", "content": answer},
            ]
            file.write(json.dumps({"messages": turns}) + "\n")


@torch.no_grad()
def exact_answers(run, chats):
    """Greedy decoding gives an answer if each token of it, and its end, is the likeliest."""
    model, tokenizer = moe_train.load_model(run), moe_train.load_tokenizer(run)
    exact = 0
    for question, answer in chats:
        turns = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_dict=False)
        wanted = [*tokenizer.encode(answer), tokenizer.eos_token_id]
        logits = model(input_ids=torch.tensor([prompt + wanted])).logits[0]
        exact += logits[len(prompt) - 1 : -1].argmax(-1).tolist() == wanted
    return exact


def main(kind, folder):
    make_chat = {"short": short_chat, "long": long_chat}[kind]
    chats = [make_chat(n) for n in random.Random(0).sample(range(100, 900), CHATS + QUESTIONS)]
    folder.mkdir(parents=True, exist_ok=True)
    write_chats(folder / "chats.jsonl", chats[:CHATS])
    settings = f"model.pretrained={MODEL}", "data.train=chats.jsonl", "train.lora.rank=8"
    subprocess.run([sys.executable, "-m", "moe_train", "train", *settings], cwd=folder, check=True)
    run = folder / "runs" / Path(MODEL).name
    print(f"exact answers, end token included: {exact_answers(run, chats[CHATS:])} of {QUESTIONS}")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
