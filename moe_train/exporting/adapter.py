"""Writes a LoRA run as a folder that peft loads on the pretrained model beneath it."""

import copy
import logging
import re
from collections.abc import Collection
from functools import partial
from pathlib import Path

import peft
import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from moe_train.errors import TrainingError, UserError, first_line, first_that_holds
from moe_train.exporting.adapter_contents import AdapterContents, adapter_contents, key_of
from moe_train.exporting.card import adapter_card
from moe_train.exporting.config_files import needs_eager_experts, write_tokenizer
from moe_train.exporting.draft import drafted
from moe_train.exporting.logit_check import compare_logits, is_large, sample_logits, source_logits
from moe_train.exporting.result import Exported
from moe_train.exporting.rounding import exactly_kept, reopen_pretrained
from moe_train.exporting.streaming import blocks_of_every_kind, blocks_that_fit, stream_weights
from moe_train.loading.files.model_files import ADAPTER_PREFIX, ADAPTER_WEIGHTS
from moe_train.loading.run_source import RunSource
from moe_train.loading.tensor_rows import map_rows, rows_at, with_new_rows
from moe_train.loading.transformers_source import TransformersSource
from moe_train.loading.views import Merged
from moe_train.models.architectures import architecture_of
from moe_train.models.builder import own_tensors
from moe_train.models.components import blocks_of
from moe_train.models.finetune.lora import peft_names, to_peft
from moe_train.models.hf.parts import has_interface
from moe_train.models.hf.sizes import grow_vocabulary
from moe_train.models.rope import rope_theta
from moe_train.progress import progress
from moe_train.records import LazyTensor

logger = logging.getLogger(__name__)


def export_adapter(run: RunSource, out: Path) -> Exported:
    """Write the folder, which appears only once peft has loaded it to the run's logits."""
    run.check()
    if run.settings.model.mtp:
        logger.warning("peft has no place for the run's MTP heads; --format hf exports them too")
    base = _open_base(run)
    contents = adapter_contents(run, base)
    with drafted(out) as draft:
        tensors = _tensors(run, contents)
        by_key = {str(key_of(base, name)): tensor for name, tensor in tensors.items()}
        save_file(by_key, draft / ADAPTER_WEIGHTS, {"format": "pt"})
        _peft_config(run, base, contents).save_pretrained(str(draft))
        run.outline.generation_config.to_json_file(draft / "generation_config.json")
        write_tokenizer(draft, run.tokenizer(), run.original)
        (draft / "README.md").write_text(adapter_card(run, draft.name, base), encoding="utf-8")
        logits, block_count = _peft_logits(run, base, draft, tensors, contents.in_full)
        difference = compare_logits(logits, source_logits(run, block_count))
    return Exported(
        dir=out,
        architecture="PeftModel",
        needs_import=None,
        difference=difference,
        mlflow_uri=None,
        runtimes={},
        base=f"{base.name} at {base.revision}" if base.revision else base.name,
        in_full=tuple(contents.in_full),
        kept=exactly_kept(run),
        unchecked_blocks=len(blocks_of(run.outline)) - block_count,
    )


def _open_base(run: RunSource) -> TransformersSource:
    """Open the model that the adapter goes on. If the run began from an adapter, it is that's."""
    name = run.settings.model.pretrained
    obstacles = {
        "was trained from scratch, so there is no published model to put an adapter on": not name,
        f"was upcycled, so {name} lacks the experts that an adapter would go on": (
            architecture_of(run.config).is_ours
        ),
        "was trained without train.lora.rank, so it has no adapter": not run.lora.rank,
    }
    if obstacle := first_that_holds(obstacles):
        raise UserError(f"this model {obstacle}; export all of it, with --format hf")
    try:
        base = reopen_pretrained(run, run.settings.model).files
        assert base is not None
        base.check()
    except UserError as error:
        raise UserError(
            f"an adapter is checked on its base model, so restore that, or use --format hf: {error}"
        ) from error
    if rope_theta(base.config) != rope_theta(run.config):
        raise UserError(
            f"this model has another RoPE base than {base.name}, which no adapter can change; "
            "export all of it, with --format hf"
        )
    return base


def _tensors(run: RunSource, contents: AdapterContents) -> dict[str, Tensor]:
    """Return the adapter's tensors, by their names in peft's model."""
    model = run.skeleton()
    merged = Merged(run)
    factors = {}
    for weight, adapter in contents.adapters.items():
        a, b = run.read(adapter.a), run.read(adapter.b)
        holder = model.get_submodule(weight.rpartition(".")[0])
        # peft takes a stack for [E, out, in] unless transformers' interface says otherwise.
        if adapter.is_transposed and a.ndim == 3 and not has_interface(holder):
            a, b = b.mT.contiguous(), a.mT
        factors[adapter.a] = a
        factors[adapter.b] = b
    tensors = {
        peft_name.replace(".default.", "."): to_peft(name, factors[name])
        for name, peft_name in peft_names(contents.adapters).items()
    }
    names = {id(tensor): name for name, tensor in own_tensors(model).items()}
    for path in contents.in_full:
        for name, tensor in model.get_submodule(path).state_dict(keep_vars=True).items():
            tensors[f"{path}.{name}"] = merged.read(names[id(tensor)]).clone()
    for matrix, tokens in contents.token_rows.items():
        name = f"{matrix.removesuffix('.weight')}.token_adapter.trainable_tokens_delta"
        tensors[name] = rows_at(
            merged.decoded(matrix), tokens
        ).float()  # whole rows, despite the name
    return tensors


def _peft_config(
    run: RunSource, base: TransformersSource, contents: AdapterContents
) -> peft.LoraConfig:
    """Return peft's config, with whole names: it takes a short one for every module that fits."""
    model = base.outline
    lora = run.lora
    stacks = [name for name in contents.adapters if model.get_parameter(name).ndim == 3]
    modules = [name.removesuffix(".weight") for name in contents.adapters if name not in stacks]
    in_full = [p for path in contents.in_full for p in model.get_submodule(path).parameters()]
    tokens = {name.removesuffix(".weight"): ids for name, ids in contents.token_rows.items()}
    ranks = {}
    alphas = {}
    for name in contents.adapters:
        rank, alpha = lora.rank_and_alpha(name)
        if (rank, alpha) != (lora.rank, lora.alpha):
            pattern = re.escape(name.removesuffix(".weight"))
            ranks[pattern] = rank
            alphas[pattern] = _int_if_whole(alpha)
    return peft.LoraConfig(
        task_type="CAUSAL_LM",
        base_model_name_or_path=base.name,
        revision=base.revision,
        inference_mode=True,
        r=lora.rank,
        lora_alpha=_int_if_whole(lora.alpha),
        rank_pattern=ranks,
        alpha_pattern=alphas,
        lora_dropout=0.0 if stacks else lora.dropout,  # peft refuses it on stacks
        target_modules=modules,
        target_parameters=stacks or None,
        fan_in_fan_out=any(isinstance(model.get_submodule(path), Conv1D) for path in modules),
        modules_to_save=contents.in_full or None,
        trainable_token_indices=tokens or None,
        ensure_weight_tying=len(set(in_full)) < len(in_full),
    )


def _int_if_whole(number: float) -> float:
    return int(number) if float(number).is_integer() else number


@progress("checking the adapter in peft")
def _peft_logits(
    run: RunSource,
    base: TransformersSource,
    folder: Path,
    names: Collection[str],
    in_full: Collection[str],
) -> tuple[Tensor, int]:
    """Return the folder's logits in peft, and the number of blocks that they went through.

    The weights are the base model's, quantised as the run's. peft loads the whole adapter, but a
    large model is cut once each kind of block has run, so that most of it is never read.
    """
    config = copy.deepcopy(base.config)
    grow_vocabulary(config, run.config.get_text_config().vocab_size)
    model = base.build(config)
    if needs_eager_experts(model):
        model.set_experts_implementation("eager")
    # peft puts an adapter on its weight's device, and writes only to the modules that it replaces.
    replaced = {weight for path in in_full for weight in model.get_submodule(path).parameters()}
    for weight in model.parameters():
        memory = torch.empty(weight.shape if weight in replaced else ())
        torch.utils.swap_tensors(weight, nn.Parameter(memory.expand(weight.shape)))
    base_names = {id(tensor): name for name, tensor in own_tensors(model).items()}
    _load_adapter(model, folder, names)
    tensors = own_tensors(model)
    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    from_peft = {
        name: tensor.detach().clone()
        for name, tensor in tensors.items()
        if id(tensor) not in base_names
    }

    def values(name: str) -> Tensor | LazyTensor:
        if name in from_peft:
            return from_peft[name]
        return _base_weight(run, base, base_names[id(tensors[name])], shapes[name])

    block_count = blocks_that_fit(model)
    if is_large(run):
        block_count = min(block_count, blocks_of_every_kind(model))
    stream_weights(model, values, block_count)
    return sample_logits(model), block_count


def _base_weight(
    run: RunSource, base: TransformersSource, name: str, shape: torch.Size
) -> Tensor | LazyTensor:
    """Return a tensor of the base model. Any new rows are zero: the adapter must replace them."""
    published = base.decoded(name)
    if tuple(published.shape) == shape:
        return map_rows(partial(run.rounded, name), published)
    return with_new_rows(published, shape[0], torch.zeros(shape[1:]))


def _load_adapter(model: PreTrainedModel, folder: Path, names: Collection[str]) -> None:
    """Have peft put the adapter into the model, and check that it expects these very tensors."""
    try:
        adapted = peft.PeftModel.from_pretrained(model, folder, torch_device="cpu")
    except (ValueError, TypeError, KeyError, RuntimeError) as error:
        raise TrainingError(
            "peft does not load the adapter, so it was not kept; use --format hf: "
            f"{first_line(error)}"
        ) from error
    expected = peft.get_peft_model_state_dict(adapted, save_embedding_layers=False)
    if unmatched := expected.keys() ^ {ADAPTER_PREFIX + name for name in names}:
        raise TrainingError(
            f"peft and the adapter disagree on {min(unmatched)}, so it was not kept; use "
            "--format hf"
        )
