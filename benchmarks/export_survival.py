"""How much of a real LoRA fine-tune survives an export in each quantised format.

    python -m benchmarks.export_survival FOLDER [--model ID] [--steps 30] [--formats ...]

One rank-8 adapter is trained on the 16-bit model. compressed-tensors then quantises that model to
each format, and the adapter is merged into it. The gain is the fall in the loss on held-out text.
"""

import argparse
import json
import shutil
from pathlib import Path

from huggingface_hub import snapshot_download

import moe_train
from tests.support.quantized import as_compressed

FORMATS = {
    "fp8": ("FP8_BLOCK", {}),
    "int8": ("W8A16", {"strategy": "channel", "group_size": None}),
    "int4": ("W4A16", {"group_size": 32}),
    "nvfp4": ("NVFP4A16", {}),
    "mxfp4": ("MXFP4A16", {}),
}


def write_chats(path, numbers):
    with path.open("w") as file:
        for number in numbers:
            other = number * 7 % 23 + 2
            turns = [
                {"role": "user", "content": f"Add {number} and {other}."},
                {"role": "assistant", "content": f"Sum: {number + other}. Anything else?"},
            ]
            file.write(json.dumps({"messages": turns}) + "\n")
    return path


def train_adapter(model, folder, steps):
    settings = (
        f"model.pretrained={model}",
        f"data.train={write_chats(folder / 'chats.jsonl', range(200))}",
        f"train={{lora: {{rank: 8}}, batch_size: 4, steps: {steps}}}",
        "log={mlflow: false, report: false, sample_tokens: 0}",
        "dynamics.enabled=false",
        f"run.dir={folder / 'run'}",
    )
    run = moe_train.train(None, *settings).dir
    return moe_train.export(run, folder / "adapter", format="adapter").dir


def measure(name, model, adapter, held_out):
    """Print one format's row."""
    scheme, changes = FORMATS[name]
    base = as_compressed(model, adapter.with_name(name), scheme, **changes)
    path = adapter / "adapter_config.json"
    settings = json.loads(path.read_text())
    path.write_text(json.dumps(settings | {"base_model_name_or_path": str(base)}))
    out = adapter.with_name(f"{name}-merged")
    exported = moe_train.export(adapter, out, dtype="quantized", allow_loss=True)
    before, trained, merged = (
        moe_train.evaluate(each, held_out, dtype="fp32")["val/loss"]
        for each in (base, adapter, out)
    )
    gain = (before - merged) / (before - trained)
    cells = name, f"{exported.kept:.1%}", f"{exported.noise:.1%}", f"{gain:.1%}"
    print(f"| {' | '.join(cells)} | {before:.3f} | {trained:.3f} | {merged:.3f} |", flush=True)
    shutil.rmtree(base)
    shutil.rmtree(out)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new one")
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    options = parser.parse_args()
    folder = options.folder.absolute()
    folder.mkdir(parents=True)
    model = snapshot_download(options.model, allow_patterns=["*.json", "*.safetensors", "*.txt"])
    adapter = train_adapter(model, folder, options.steps)
    held_out = write_chats(folder / "held-out.jsonl", range(200, 216))
    print("| Format | Survives | Noise | Gain kept | Loss: base | with the adapter | merged |")
    for name in options.formats:
        measure(name, model, adapter, held_out)


if __name__ == "__main__":
    main()
