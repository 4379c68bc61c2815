"""Writes a LoRA run as a folder that peft loads on the model that the run started from."""

import copy
from collections.abc import Iterable
from pathlib import Path

import peft
import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from moe_train.checkpoint.reader import Checkpoint
from moe_train.errors import TrainingError, UserError, first_line, first_that_holds
from moe_train.exporting.adapter_contents import PREFIX, Contents, adapter_contents, key_of
from moe_train.exporting.card import adapter_card
from moe_train.exporting.config_files import write_tokenizer
from moe_train.exporting.draft import drafted
from moe_train.exporting.logit_check import checkpoint_logits, compare_logits, streamed_logits
from moe_train.exporting.result import Exported
from moe_train.loading.transformers_source import Pretrained
from moe_train.models.architectures import architecture_of
from moe_train.models.builder import empty_model, own_tensors
from moe_train.models.finetune.lora import peft_names, to_peft
from moe_train.models.hf.layer import observe_layers
from moe_train.models.hf.parts import has_interface
from moe_train.models.hf.sizes import grow_vocabulary
from moe_train.models.hf.wrappers import is_text_only
from moe_train.models.rope import rope_theta

_WEIGHTS = "adapter_model.safetensors"


def export_adapter(checkpoint: Checkpoint, out: Path) -> Exported:
    ours = checkpoint.skeleton()
    base = _open_base(checkpoint, ours)
    contents = adapter_contents(checkpoint, base)
    with drafted(out) as draft:
        tensors = _tensors(checkpoint, ours, contents)
        stored = {str(key_of(base, name)): tensor for name, tensor in tensors.items()}
        save_file(stored, draft / _WEIGHTS, {"format": "pt"})
        _peft_config(checkpoint, base, contents).save_pretrained(str(draft))
        ours.generation_config.to_json_file(draft / "generation_config.json")
        write_tokenizer(draft, checkpoint.tokenizer(), checkpoint.original)
        observe_layers(ours)  # so that its idle experts can be counted
        card = adapter_card(checkpoint, draft.name, ours, base)
        (draft / "README.md").write_text(card, encoding="utf-8")
        difference = compare_logits(
            _peft_logits(checkpoint, base, draft, tensors), checkpoint_logits(checkpoint)
        )
    name = f"{base.name} at {base.revision}" if base.revision else base.name
    return Exported(
        out, "PeftModel", None, difference, None, {}, base=name, in_full=tuple(contents.in_full)
    )


def _open_base(checkpoint: Checkpoint, ours: PreTrainedModel) -> Pretrained:
    config = checkpoint.config()
    name = config.model.pretrained
    obstacles = {
        "was trained from scratch, so there is no published model to put an adapter on": not name,
        f"was upcycled, so {name} lacks the experts that an adapter would go on": (
            architecture_of(ours.config).is_ours
        ),
        "was trained without train.lora.rank, so it has no adapter": not config.train.lora.rank,
    }
    if obstacle := first_that_holds(obstacles):
        raise UserError(f"this model {obstacle}; export all of it, with --format hf")
    revision = config.model.pinned_revision
    try:
        base = Pretrained(str(name), revision, ours.is_remote_code(), is_text_only(ours.config))
        base.check()
    except UserError as error:
        raise UserError(
            f"an adapter is checked on its base model, so restore that, or use --format hf: {error}"
        ) from error
    if rope_theta(base.config) != rope_theta(ours.config):
        raise UserError(
            f"this model has another RoPE base than {name}, which no adapter can change; export "
            "all of it, with --format hf"
        )
    return base


def _tensors(
    checkpoint: Checkpoint, ours: PreTrainedModel, contents: Contents
) -> dict[str, Tensor]:
    factors = {}
    for weight, (a, b, is_transposed, *_) in contents.adapters.items():
        factors[a], factors[b] = checkpoint.unmerged(a), checkpoint.unmerged(b)
        holder = ours.get_submodule(weight.rpartition(".")[0])
        # peft takes a stack for [E, out, in] unless transformers' interface says otherwise.
        if is_transposed and factors[a].ndim == 3 and not has_interface(holder):
            factors[a], factors[b] = factors[b].mT.contiguous(), factors[a].mT
    tensors = {
        theirs.replace(".default.", "."): to_peft(name, factors[name])
        for name, theirs in peft_names(contents.adapters).items()
    }
    read, names = checkpoint.reader(), {id(t): name for name, t in own_tensors(ours).items()}
    for path in contents.in_full:
        for name, tensor in ours.get_submodule(path).state_dict(keep_vars=True).items():
            tensors[f"{path}.{name}"] = read(names[id(tensor)])
    for name, tokens in contents.token_rows.items():
        key = f"{name.removesuffix('.weight')}.token_adapter.trainable_tokens_delta"
        tensors[key] = read(name)[tokens].float()  # whole rows, despite the name
    return tensors


def _peft_config(checkpoint: Checkpoint, base: Pretrained, contents: Contents) -> peft.LoraConfig:
    """With whole names, since peft takes a short one for every module that it may have meant."""
    model, lora = base.skeleton, checkpoint.config().train.lora
    stacks = [name for name in contents.adapters if model.get_parameter(name).ndim == 3]
    modules = [name.removesuffix(".weight") for name in contents.adapters if name not in stacks]
    whole = [p for path in contents.in_full for p in model.get_submodule(path).parameters()]
    tokens = {name.removesuffix(".weight"): ids for name, ids in contents.token_rows.items()}
    return peft.LoraConfig(
        task_type="CAUSAL_LM",
        base_model_name_or_path=base.name,
        revision=base.revision,
        inference_mode=True,
        r=lora.rank,
        lora_alpha=int(lora.alpha) if lora.alpha.is_integer() else lora.alpha,
        lora_dropout=0.0 if stacks else lora.dropout,  # peft refuses it on stacks
        target_modules=modules,
        target_parameters=stacks or None,
        fan_in_fan_out=any(isinstance(model.get_submodule(path), Conv1D) for path in modules),
        modules_to_save=contents.in_full or None,
        trainable_token_indices=tokens or None,
        ensure_weight_tying=len(set(whole)) < len(whole),
    )


def _peft_logits(
    checkpoint: Checkpoint, base: Pretrained, folder: Path, names: Iterable[str]
) -> Tensor:
    """Of the folder, as peft loads it on the base model's own files, quantised if the run was."""
    resized = copy.deepcopy(base.config)
    grow_vocabulary(resized, checkpoint.backbone().get_text_config().vocab_size)
    model = empty_model(resized, trusted=base.trusted).eval()
    # peft puts an adapter on its weight's device. Memory that is never written is never taken.
    for parameter in model.parameters():
        torch.utils.swap_tensors(parameter, nn.Parameter(torch.empty(parameter.shape)))
    own = own_tensors(model)
    try:
        adapted = peft.PeftModel.from_pretrained(model, folder, torch_device="cpu")
    except (ValueError, TypeError, KeyError, RuntimeError) as error:
        raise TrainingError(
            f"peft does not load the adapter, so it was not kept; use --format hf: "
            f"{first_line(error)}"
        ) from error
    wanted = peft.get_peft_model_state_dict(adapted, save_embedding_layers=False)
    if unmatched := wanted.keys() ^ {PREFIX + name for name in names}:
        raise TrainingError(
            f"peft and the adapter disagree on {min(unmatched)}, so it was not kept; use "
            "--format hf"
        )

    def read(name: str) -> Tensor:
        published, shape = base.tensor(name), own[name].shape
        if published.shape == shape:
            return checkpoint.rounded(name, published)
        new_rows = published.new_zeros(shape[0] - len(published), *shape[1:])
        return torch.cat([published, new_rows])  # which the adapter must replace

    return streamed_logits(adapted.get_base_model(), read, own)
