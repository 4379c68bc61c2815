"""Each kind of export, run in transformers 5, transformers 4.57 and llama.cpp.

    python -m benchmarks.export_runtimes PYTHON CHECKOUT LLAMA_DEBUG [CASE ...]

PYTHON has transformers 4.57, torch and sentencepiece, as llama.cpp's converter asks. CHECKOUT holds
convert_hf_to_gguf.py, and LLAMA_DEBUG is llama.cpp's `llama-debug` program.

A cell is the largest difference from the checkpoint's logits, in fp32, from each runtime's own
tokens for the same prompts. A star marks what the export did not promise. The exit status is 1
if any other cell is off.
"""

import argparse
import copy
import json
import os
import subprocess
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from tokenizers.processors import TemplateProcessing

import moe_train
from moe_train.cli.table import print_table
from moe_train.data.tokenizer import END_OF_TEXT, train_bpe
from tests.support.families import MOE, SIZES, UPCYCLED

TOLERANCE = 1e-4
TEXT = "The miller's 3 daughters walked to the café, and back again by the river.\n"
PROMPTS = [TEXT[:length] for length in (10, 31, 52, 73)]
COLUMNS = ["transformers 5", "transformers 4.57", "llama.cpp"]

THETA = {"rope_type": "default", "rope_theta": 300.0}  # no family's default
STRETCH = THETA | {"factor": 4.0, "original_max_position_embeddings": 16}
YARN = STRETCH | {"rope_type": "yarn"}
SHORT_LLAMA3 = STRETCH | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 = SHORT_LLAMA3 | {"rope_theta": 5e5, "original_max_position_embeddings": 8192}
MSCALED = YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}
BY_LAYER = {
    "head_dim": 8,
    "sliding_window": 4,
    "layer_types": ["sliding_attention", "full_attention"],
    "rope_parameters": {"sliding_attention": THETA, "full_attention": YARN},
}
TIED, UNTIED = {"tie_word_embeddings": True}, {"tie_word_embeddings": False}


class Case(NamedTuple):
    moe: str = ""  # the `model.moe` section
    family: str | None = None  # of the model to start from
    base: dict[str, Any] = {}  # noqa: RUF012  (changes to that model's config)
    overrides: tuple[str, ...] = ()


CASES = {
    "dense": Case("experts: 0"),
    "softmax": Case("scale: 1.5"),
    "softmax-untied": Case(overrides=("model.tie_embeddings=false",)),
    "softmax-bytes": Case(overrides=("data.tokenizer=bytes",)),
    "softmax-odd": Case("expert_size: 7"),
    "softmax-top-1": Case("top_k: 1"),
    "softmax-unnormalised": Case("normalize: false"),
    "softmax-dense-layer": Case("dense_layers: 1"),
    "sigmoid": Case("router: sigmoid", overrides=("balance.bias_rate=0.05",)),
    "sigmoid-untied": Case("router: sigmoid", overrides=("model.tie_embeddings=false",)),
    "sigmoid-top-1-odd": Case("router: sigmoid, top_k: 1, expert_size: 7"),
    "sigmoid-shared": Case("router: sigmoid, shared_experts: 2, dense_layers: 1, scale: 2"),
    "sigmoid-groups": Case("router: sigmoid, selection_groups: 2, normalize: false"),
    "sigmoid-all-groups": Case("router: sigmoid, selection_groups: 2, top_groups: 2"),
    "llama-up": Case("experts: 4, expert_size: 12", "llama"),
    "llama-up-odd": Case("experts: 4, expert_size: 6", "llama", UNTIED),
    "llama-up-top-1": Case("experts: 4, top_k: 1", "llama"),
    "llama-up-shared": Case("experts: 4, shared_experts: 1, scale: 2", "llama"),
    "llama-up-dense-layer": Case("experts: 4, dense_layers: 1", "llama"),
    "llama-up-wide-top-1": Case("experts: 4, top_k: 1", "llama", {"head_dim": 16}),
    "llama-up-wide-shared": Case("experts: 4, shared_experts: 1", "llama", {"head_dim": 16}),
    "llama3-up": Case("experts: 4", "llama", {"rope_parameters": LLAMA3}),
    "llama3-up-short": Case("experts: 4", "llama", {"rope_parameters": SHORT_LLAMA3}),
    "llama3-up-shared": Case("experts: 4, shared_experts: 1", "llama", {"rope_parameters": LLAMA3}),
    "llama3-up-sigmoid": Case("experts: 4, router: sigmoid", "llama", {"rope_parameters": LLAMA3}),
    "mistral-up": Case("experts: 4", "mistral"),
    "qwen2-up": Case("experts: 4", "qwen2"),
    "qwen2-up-unnormalised": Case("experts: 4, normalize: false", "qwen2", TIED),
    "qwen2-up-shared-top-1": Case("experts: 4, top_k: 1, shared_experts: 1", "qwen2"),
    "qwen2-up-sigmoid": Case("experts: 4, router: sigmoid", "qwen2", TIED),
    "qwen3-up-yarn": Case("experts: 4", "qwen3", {"rope_parameters": YARN}),
    "qwen3-up-biased": Case("experts: 4", "qwen3", {"attention_bias": True}),
    **{family: Case("", family) for family in [*UPCYCLED, *MOE]},
    "qwen3_moe-normalised": Case("", "qwen3_moe", {"norm_topk_prob": True}),
    "qwen2_moe-tied": Case("", "qwen2_moe", TIED),
    "glm4_moe-tied-odd": Case("", "glm4_moe", TIED | {"moe_intermediate_size": 7}),
    "deepseek_v3-mscale": Case("", "deepseek_v3", {"rope_parameters": MSCALED}),
    "deepseek_v3-yarn": Case("", "deepseek_v3", {"rope_parameters": YARN}),
    "gemma3": Case("", "gemma3_text", BY_LAYER),
    "olmo3": Case("", "olmo3", BY_LAYER),
}

# These two run under other versions of transformers, once for all the folders.
IN_TRANSFORMERS = """
import json, sys, torch
from transformers import AutoModelForCausalLM, AutoTokenizer

def last_logits(folder):
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), "weights are missing or left over"
    tokenizer = AutoTokenizer.from_pretrained(folder)
    inputs = [tokenizer(prompt, return_tensors="pt") for prompt in json.loads(sys.argv[1])]
    model.generate(**inputs[0], max_new_tokens=1)
    return [(x.input_ids[0].tolist(), model(**x).logits[0, -1].tolist()) for x in inputs]

for folder in sys.argv[2:]:
    try:
        print(json.dumps(last_logits(folder)))
    except Exception as error:
        print(json.dumps(type(error).__name__))
"""
# With the change that `--format gguf` makes for a tokenizer which the converter does not know.
CONVERTING = """
import sys
import convert_hf_to_gguf as converter

text = next(c for c in converter.ModelBase.__subclasses__() if c.__name__ == "TextModel")
text.get_vocab_base_pre = lambda *_: "gpt-2"
text._set_vocab_glm = text._set_vocab_gpt2
for folder in sys.argv[1:]:
    sys.argv[1:] = [folder, "--outtype", "f32", "--outfile", folder + ".gguf"]
    try:
        converter.main()
    except (Exception, SystemExit) as error:
        print(folder, repr(error))
"""

Answers = list[tuple[list[int], list[float]]] | str  # ids and logits for each prompt, or a failure


def save_base(case: Case, folder: Path) -> None:
    assert case.family
    tokenizer = train_bpe([TEXT], 280)
    end = tokenizer.eos_token_id
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        single=f"{END_OF_TEXT} $A", special_tokens=[(END_OF_TEXT, end)]
    )
    settings = SIZES | (MOE | UPCYCLED).get(case.family, {}) | {"rope_parameters": THETA}
    settings |= {"vocab_size": 280, "bos_token_id": end, "eos_token_id": end} | case.base
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(case.family, **copy.deepcopy(settings))
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, tensor in model.state_dict().items():
        if tensor.ndim == 1 or name.endswith("bias"):  # or a lost one would go unseen
            tensor += 0.1 * torch.randn_like(tensor)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def train(case: Case, folder: Path) -> Path:
    folder.mkdir()
    (folder / "text.jsonl").write_text(
        "".join(json.dumps({"text": f"{n} {TEXT}"}) + "\n" for n in range(200))
    )
    start = [
        "model={hidden_size: 32, layers: 2, heads: 2, kv_heads: 1, init_std: 0.2, rope_theta: 300}",
        "model.moe.experts=4",
        "data.vocab_size=280",
    ]
    if case.family:
        save_base(case, folder / "base")
        start = [f"model.pretrained={folder / 'base'}"]
    with redirect_stdout(sys.stderr):
        return moe_train.train(
            None,
            *start,
            f"model.moe={{{case.moe}}}",
            f"data={{train: {folder / 'text.jsonl'}, seq_len: {64 if case.family else 96}}}",
            "train={steps: 3, batch_size: 2}",
            "optim={lr: 0.01, warmup_steps: 1}",
            "log={mlflow: false, report: false, sample_tokens: 0, diag_steps: 0, peak_tflops: 1}",
            "dynamics.enabled=false",
            f"run.dir={folder / 'run'}",
            *case.overrides,
        ).dir


def in_transformers(python: str, folders: list[Path]) -> list[Answers]:
    command = [python, "-c", IN_TRANSFORMERS, json.dumps(PROMPTS), *map(str, folders)]
    lines = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    return [json.loads(line) for line in lines.splitlines()]


def in_llama_cpp(program: str, model: Path) -> Answers:
    if not model.exists():
        return "not converted"
    exact = ["-ctk", "f32", "-ctv", "f32", "-fa", "off", "-t", "1", "-c", "256", "--no-warmup"]
    saving = ["--save-logits", "--logits-output-dir", str(model.parent)]
    stem, answers = model.with_name(f"llamacpp-{model.stem}"), []
    for prompt in PROMPTS:
        command = [program, "-m", str(model), "-p", prompt, *exact, *saving]
        if subprocess.run(command, capture_output=True, check=False).returncode:
            return "not loaded"
        ids = np.fromfile(f"{stem}-tokens.bin", np.int32).tolist()
        answers.append((ids, np.fromfile(f"{stem}.bin", np.float32).tolist()))
    return answers


@torch.no_grad()
def difference(run: Path, folder: Path, answers: Answers) -> float | str:
    if isinstance(answers, str):
        return answers
    model, tokenizer = (
        moe_train.load_model(run, merge=True),
        transformers.AutoTokenizer.from_pretrained(folder),
    )
    if [ids for ids, _ in answers] != tokenizer(PROMPTS).input_ids:
        return "other tokens"
    if not type(model).__module__.startswith("moe_train"):
        model.set_experts_implementation("eager")  # the default takes no odd widths
    gaps = [model(torch.tensor([ids])).logits[0, -1] - torch.tensor(x) for ids, x in answers]
    return float(torch.stack(gaps).abs().max())


def compare(python: str, checkout: str, llama_debug: str, names: list[str], work: Path) -> bool:
    runs = [train(CASES[name], work / name) for name in names]
    exports = [moe_train.export(run, run.with_name("export")) for run in runs]
    folders = [exported.dir for exported in exports]
    subprocess.run([python, "-c", CONVERTING, *folders], cwd=checkout, stdout=2, check=True)
    columns = [
        in_transformers(sys.executable, folders),
        in_transformers(python, folders),
        [in_llama_cpp(llama_debug, folder.with_suffix(".gguf")) for folder in folders],
    ]
    rows, agreed = [["case", "exports as", *COLUMNS]], True
    for name, run, exported, *answers in zip(names, runs, exports, *columns, strict=True):
        rows.append([name, exported.architecture.removesuffix("ForCausalLM")])
        for runtime, answer in zip(COLUMNS, answers, strict=True):
            gap = difference(run, exported.dir, answer)
            said = not exported.runtimes[runtime].startswith("yes")
            agreed &= said or (isinstance(gap, float) and gap < TOLERANCE)
            rows[-1].append((gap if isinstance(gap, str) else f"{gap:.1e}") + " *" * said)
    print_table(rows)
    return agreed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    for argument in ("python", "checkout", "llama_debug"):
        parser.add_argument(argument, type=os.path.abspath)
    parser.add_argument("names", nargs="*", default=list(CASES))
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(not compare(**vars(parser.parse_args()), work=Path(scratch)))
