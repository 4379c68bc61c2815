"""Peak resident memory of `generate` and `eval` on a real MoE, against a transformers script.

python benchmarks/inference_memory.py [transformers|hub|lora|nf4 ...]      # default: all

Each command has a process of its own. `lora` and `nf4` first train rank-8 adapters for one step.
transformers gets bf16 weights, mapped from their file, and one short document at a time. The text
is short, since its matmuls are slow on a processor without bf16, but fills a batch of `eval`.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from safetensors import safe_open

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
PROMPT = "In a mixture of experts, the router reads each token and"
NEW_TOKENS = 16
DOCUMENTS = 10
SENTENCES = (
    "Ferry {n} left the harbour at dawn, with a cargo of oranges, copper wire and letters. "
    "Its captain wrote `for crate in hold: total += crate.weight` in the log, then asked: "
    "why does 17 * {n} never equal the manifest? Personne ne savait répondre."
)

OPENING = f"""
import torch, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained({MODEL!r})
model = transformers.AutoModelForCausalLM.from_pretrained({MODEL!r}, dtype=torch.bfloat16)
"""
SCRIPTS = {
    "generate": f"""{OPENING}
inputs = tokenizer({PROMPT!r}, return_tensors="pt")
print(tokenizer.decode(model.generate(**inputs, max_new_tokens={NEW_TOKENS}, do_sample=False)[0]))
""",
    "eval": f"""{OPENING}
for text in {[SENTENCES.format(n=n) for n in range(DOCUMENTS)]!r}:
    ids = tokenizer(text, return_tensors="pt").input_ids
    with torch.inference_mode(): print(model(ids, labels=ids, use_cache=False).loss)
""",
}
TRAINING = (
    f"model.pretrained={MODEL}",
    "data={seq_len: 128, val_fraction: 0.1}",
    "train={steps: 1, batch_size: 1, lora: {rank: 8}}",
    "log={mlflow: false, report: false, sample_tokens: 0}",
    "dynamics.enabled=false",
)


def measure(model_name, command_name, *arguments, against=None):
    """Run Python with the arguments, print its peak and its time, and return the peak in bytes."""
    began = time.perf_counter()
    process = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command_name} of {model_name} failed")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    ratio = f"{peak / against:7.3f}" if against else ""
    seconds = time.perf_counter() - began
    print(f"{model_name:<14}{command_name:<10}{peak / 1e9:7.3f}{seconds:9.0f}{ratio}", flush=True)
    return peak


def adapter_bytes(run):
    """Return the size of the tensors that a LoRA run trained."""
    [path] = run.glob("checkpoints/*/model-00000.safetensors")
    with safe_open(path, "np") as tensors:
        return sum(tensors.get_tensor(key).nbytes for key in tensors.keys() if "lora" in key)  # noqa: SIM118


def main(names, folder):
    data = folder / "text.jsonl"
    rows = (json.dumps({"text": SENTENCES.format(n=n)}) for n in range(DOCUMENTS))
    data.write_text("\n".join(rows))
    options = {
        "generate": [f"--prompt={PROMPT}", f"--max-new-tokens={NEW_TOKENS}", "--temperature=0"],
        "eval": [f"--data={data}"],
    }
    print("model         command        GB  seconds  of the script's, plus any adapters")
    peer = {}
    for name in names:
        if name == "transformers":
            peer = {key: measure(name, key, "-c", script) for key, script in SCRIPTS.items()}
            continue
        model = MODEL
        adapters = 0
        if name != "hub":
            model = folder / name
            settings = [*TRAINING, f"data.train={data}", f"run.dir={model}"]
            settings += ["model.quantize=nf4"] if name == "nf4" else []
            measure(name, "train", "-m", "moe_train", "train", *settings)
            adapters = adapter_bytes(model)
        for command, flags in options.items():
            against = peer[command] + adapters if peer else None
            measure(name, command, "-m", "moe_train", command, model, *flags, against=against)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1:] or ["transformers", "hub", "lora", "nf4"], Path(scratch))
