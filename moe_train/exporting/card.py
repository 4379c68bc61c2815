"""The model card. It names no path of the machine that trained the model."""

import re
from pathlib import Path

import yaml
from transformers import PreTrainedModel
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING

from moe_train.checkpoint.reader import Checkpoint
from moe_train.loading.transformers_source import Pretrained
from moe_train.models.architectures import architecture_of
from moe_train.models.counts import count_parameters

_FIGURES = r"train/(loss|tokens)|val/(loss|perplexity|bits_per_byte|path_cost)|tasks/.*"


def model_card(
    checkpoint: Checkpoint,
    name: str,
    model: PreTrainedModel,
    obstacle: str | None,
    runtimes: dict[str, str],
) -> str:
    auto = architecture_of(model.config).auto_class.__name__
    registering = (
        f"import moe_train.auto  # no class in transformers has {obstacle}\n" if obstacle else ""
    )
    return (
        f"{_summary(checkpoint, name, model, merged=True)}"
        "| Runtime | Computes the same logits |\n|---|---|\n"
        f"{_rows(runtimes)}\n"
        f"```python\n{registering}"
        f"from transformers import {auto}, AutoTokenizer\n\n"
        f"tokenizer = AutoTokenizer.from_pretrained({name!r})\n"
        f"model = {auto}.from_pretrained({name!r})\n```\n"
    )


def adapter_card(
    checkpoint: Checkpoint, name: str, model: PreTrainedModel, source: Pretrained
) -> str:
    auto = architecture_of(model.config).auto_class.__name__
    base = repr(_public(str(checkpoint.config().model.pretrained)))
    base += f", revision={source.revision!r}" if source.revision else ""
    imports = f"{auto}, AutoTokenizer"
    if method := source.weights.method:  # peft cannot adapt experts that stay quantised
        settings = AUTO_QUANTIZATION_CONFIG_MAPPING[method].__name__
        imports += f", {settings}"
        base += f", quantization_config={settings}(dequantize=True)"
    rows, known_rows = (x.get_text_config().vocab_size for x in (model.config, source.config))
    resizing = f"base.resize_token_embeddings({rows})\n" if rows > known_rows else ""
    return (
        f"{_summary(checkpoint, name, model, merged=False)}"
        "```python\nfrom peft import PeftModel\n"
        f"from transformers import {imports}\n\n"
        f"tokenizer = AutoTokenizer.from_pretrained({name!r})\n"
        f"base = {auto}.from_pretrained({base})\n{resizing}"
        f"model = PeftModel.from_pretrained(base, {name!r})\n```\n"
    )


def _summary(checkpoint: Checkpoint, name: str, model: PreTrainedModel, merged: bool) -> str:
    config, (total, active) = checkpoint.config(), count_parameters(model)
    moe, base = config.model.moe, config.model.pretrained
    header: dict[str, object] = {"library_name": "transformers" if merged else "peft"}
    if not architecture_of(model.config).not_causal():
        header["pipeline_tag"] = "text-generation"
    header["tags"] = ["moe-train", "mixture-of-experts"] if moe.experts else ["moe-train"]
    if base and not Path(base).is_absolute():
        header["base_model"] = base
    facts = {
        "Architecture": type(model).__name__,
        "Parameters": f"{total:,}, of which {active:,} are active for a token",
        "Experts": f"{moe.top_k} of {moe.experts}, by {moe.router}" if moe.experts else "none",
        "Started from": _public(base or config.run.init_from or "random weights"),
        "Data": ", ".join(_public(p) for source in config.data.train.values() for p in source.path),
        "Steps": f"{checkpoint.manifest.step:,}",
        "Batch": f"{config.train.batch_size} sequences of {config.data.seq_len} tokens",
        **{
            f"From step {x.step}": str(x)
            for x in config.stages
            if x.step <= checkpoint.manifest.step
        },
        "Optimizer": f"{config.optim.name}, at up to {config.optim.lr:g}",
    }
    if config.train.lora.rank:
        facts["LoRA"] = f"rank {config.train.lora.rank}" + ", merged" * merged
    facts |= {k: f"{v:,.6g}" for k, v in checkpoint.metrics().items() if re.fullmatch(_FIGURES, k)}
    return (
        f"---\n{yaml.safe_dump(header, sort_keys=False)}---\n\n# {_as_text(name)}\n\n"
        "Trained with moe-train. The figures are the last that the run had logged.\n\n"
        "| | |\n|---|---|\n"
        f"{_rows(facts)}\n"
    )


def _rows(table: dict[str, str]) -> str:
    return "".join(f"| {_as_text(key)} | {_as_text(value)} |\n" for key, value in table.items())


def _public(location: str) -> str:
    return Path(location).name if Path(location).is_absolute() else location


def _as_text(text: str) -> str:
    return re.sub(r"([\\`*\[\]<>|&#~$]|\b_|_\b)", r"\\\1", " ".join(text.split()))
