"""The model card. It names no path of the machine that trained the model, and no data file."""

import re
from pathlib import Path

import yaml
from transformers import PreTrainedModel
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING

from moe_train.data.locations import is_local
from moe_train.exporting.result import Exported
from moe_train.exporting.runtimes import transformers_dequantizes
from moe_train.loading.run_source import RunSource
from moe_train.loading.source import ModelSource
from moe_train.loading.transformers_source import TransformersSource
from moe_train.models.architectures import architecture_of
from moe_train.models.counts import count_parameters
from moe_train.models.moe.routed_layer import moe_layers

_SHOWN_METRICS = r"train/(loss|tokens)|val/(loss|perplexity|bits_per_byte|path_cost)|tasks/.*"


def model_card(source: ModelSource, model: PreTrainedModel, exported: Exported) -> str:
    """Return the card of a transformers folder, which loads as `model`."""
    name = exported.dir.name
    auto = architecture_of(model.config).auto_class.__name__
    code = [
        f"from transformers import {auto}, AutoTokenizer",
        "",
        f"tokenizer = AutoTokenizer.from_pretrained({name!r})",
        f"model = {auto}.from_pretrained({name!r})",
    ]
    if obstacle := exported.needs_import:
        code.insert(0, f"import moe_train.auto  # no class in transformers has {obstacle}")
    if isinstance(source, RunSource):
        base = source.settings.model.pretrained
    else:
        base = source.files.name if source.files else None
    facts = {}
    if exported.noise is not None:
        facts["Training's change"] = (
            f"{exported.kept:.1%} survives rounding, which adds noise of {exported.noise:.1%}"
        )
    summary = _summary(source, name, model, base, is_merged=True, last_facts=facts)
    runtimes = _table(exported.runtimes, "Runtime", "Computes the same logits")
    return summary + runtimes + _code_block(code)


def adapter_card(run: RunSource, name: str, base: TransformersSource) -> str:
    """Return the card of a peft folder of that name."""
    auto = architecture_of(run.config).auto_class.__name__
    imports = [auto, "AutoTokenizer"]
    arguments = [repr(_public(base.name))]
    if base.revision:
        arguments.append(f"revision={base.revision!r}")
    method = base.weights.method  # peft cannot adapt experts that stay quantised
    preparation = []
    if method and transformers_dequantizes(base.weights):
        quantization = AUTO_QUANTIZATION_CONFIG_MAPPING[method].__name__
        imports.append(quantization)
        arguments.append(f"quantization_config={quantization}(dequantize=True)")
    elif method:
        plain = repr(f"{Path(base.name).name}-dequantized")
        preparation = [
            "# Once: transformers may misread these quantised files, so write them unquantised.",
            f"moe_train.export({', '.join([arguments[0], plain, *arguments[1:]])})",
            "",
        ]
        arguments = [plain]
    code = [
        *(["import moe_train"] if preparation else []),
        "from peft import PeftModel",
        f"from transformers import {', '.join(imports)}",
        "",
        *preparation,
        f"tokenizer = AutoTokenizer.from_pretrained({name!r})",
        f"base = {auto}.from_pretrained({', '.join(arguments)})",
    ]
    vocabulary = run.config.get_text_config().vocab_size
    if vocabulary > base.config.get_text_config().vocab_size:
        code.append(f"base.resize_token_embeddings({vocabulary})")
    code.append(f"model = PeftModel.from_pretrained(base, {name!r})")
    facts = {}
    if method:
        facts["Base model"] = f"published in {method}, and dequantised for peft"
    if narrow := run.settings.model.quantize:
        facts["Trained beside"] = f"base weights that were rounded to {narrow}"
    summary = _summary(run, name, run.outline, base.name, is_merged=False, last_facts=facts)
    return summary + _code_block(code)


def _summary(
    source: ModelSource,
    name: str,
    model: PreTrainedModel,
    base: str | None,
    is_merged: bool,
    last_facts: dict[str, str],
) -> str:
    """Return the card's metadata, its title, and its table of facts."""
    metadata: dict[str, object] = {"library_name": "transformers" if is_merged else "peft"}
    if not architecture_of(model.config).not_causal():
        metadata["pipeline_tag"] = "text-generation"
    metadata["tags"] = ["moe-train", "mixture-of-experts"] if moe_layers(model) else ["moe-train"]
    if base and not Path(base).is_absolute():
        metadata["base_model"] = base
    total, active = count_parameters(model)
    facts = {
        "Architecture": type(model).__name__,
        "Parameters": f"{total:,}, of which {active:,} are active for a token",
    }
    if source.lora.rank:
        facts["LoRA"] = (
            f"rank {source.lora.rank}, merged" if is_merged else f"rank {source.lora.rank}"
        )
    if isinstance(source, RunSource):
        origin = "Trained with moe-train. The metrics are the last that the run had logged."
        facts |= _training_facts(source)
    else:
        origin = f"Exported with moe-train from {_as_text(_public(source.name))}."
    header = yaml.safe_dump(metadata, sort_keys=False)
    return f"---\n{header}---\n\n# {_as_text(name)}\n\n{origin}\n\n{_table(facts | last_facts)}"


def _training_facts(run: RunSource) -> dict[str, str]:
    config = run.settings
    moe = config.model.moe
    step = run.checkpoint.manifest.step
    paths = [path for data in config.data.train.values() for path in data.path]
    facts = {
        "Experts": f"{moe.top_k} of {moe.experts}, by {moe.router}" if moe.experts else "none",
        "Started from": _public(
            config.model.pretrained or config.run.init_from or "random weights"
        ),
        "Data": _public_data(paths),
        "Steps": f"{step:,}",
        "Batch": f"{config.train.batch_size} sequences of {config.data.seq_len} tokens",
    }
    for stage in config.stages:
        if stage.step <= step:
            facts[f"From step {stage.step}"] = str(stage)
    facts["Optimizer"] = f"{config.optim.name}, at up to {config.optim.lr:g}"
    for metric, value in run.checkpoint.metrics().items():
        if re.fullmatch(_SHOWN_METRICS, metric):
            facts[metric] = f"{value:,.6g}"
    return facts


def _table(rows: dict[str, str], left: str = "", right: str = "") -> str:
    lines = [f"| {_as_text(key)} | {_as_text(value)} |\n" for key, value in rows.items()]
    return f"| {left} | {right} |\n|---|---|\n{''.join(lines)}\n"


def _code_block(lines: list[str]) -> str:
    return "\n".join(["```python", *lines, "```\n"])


def _public(location: str) -> str:
    """Return a hub id or a relative path as it is, and only the last part of an absolute one."""
    return Path(location).name if Path(location).is_absolute() else location


def _public_data(locations: list[str]) -> str:
    """Name the hub's datasets, and only count the rest: a file's name may say whose data it is."""
    names = [location for location in locations if not is_local(location)]
    if unnamed := len(locations) - len(names):
        names.append(f"{unnamed} local source(s)")
    return ", ".join(names)


def _as_text(text: str) -> str:
    """Escape all that Markdown would take for markup."""
    return re.sub(r"([\\`*\[\]<>|&#~$]|\b_|_\b)", r"\\\1", " ".join(text.split()))
