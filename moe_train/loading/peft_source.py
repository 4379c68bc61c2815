"""A peft LoRA adapter on its base model, as a `ModelSource`.

peft itself loads the folder, on a model whose weights are never written. So its rules hold for
targets, patterns and older layouts of experts, and what its layers then hold is taken out of them.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import fields
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from moe_train.config.lora import LoraConfig, LoraOverride
from moe_train.data.cache import digest
from moe_train.errors import UserError, first_line
from moe_train.files import sha256
from moe_train.loading.files.model_files import (
    ADAPTER_CONFIG,
    ADAPTER_PREFIX,
    ADAPTER_WEIGHTS,
    ModelFiles,
)
from moe_train.loading.source import ModelSource, SourceView
from moe_train.loading.tensor_rows import are_equal, read_whole, rows_at
from moe_train.loading.transformers_source import tokenizer_in, untied
from moe_train.loading.views import with_vocabulary_size
from moe_train.models.finetune.lora import PEFT_NAME, find_adapters, import_peft
from moe_train.models.finetune.lora_targets import adaptable_weights
from moe_train.models.finetune.token_rows import row_names, token_matrices
from moe_train.records import LazyTensor
from moe_train_kernels.formats import Encoding

# Any other setting must have peft's default, so that a variant of LoRA is refused by its name.
_HONOURED = {
    *("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "lora_dropout", "bias"),
    *("target_modules", "target_parameters", "exclude_modules", "fan_in_fan_out"),
    *("layers_to_transform", "layers_pattern", "modules_to_save", "trainable_token_indices"),
    *("ensure_weight_tying", "init_lora_weights", "eva_config", "qalora_group_size"),
}
_DESCRIPTIVE = {
    *("peft_type", "peft_version", "task_type", "auto_mapping", "inference_mode"),
    *("base_model_name_or_path", "revision", "runtime_config"),
}
# Other initialisations, such as PiSSA's, change the base model's weights too.
_INITS_THAT_KEEP_THE_BASE = True, False, "gaussian", "eva", "orthogonal"


class _Update(NamedTuple):
    """What one of peft's layers adds to a weight as it is stored: `alpha / rank * left @ right`."""

    left: Tensor
    right: Tensor
    alpha: float

    @property
    def rank(self) -> int:
        return self.left.shape[-1]


class _Contents(NamedTuple):
    """What an adapter does to its base model, by the names of that model's tensors."""

    updates: dict[str, _Update]
    replacements: dict[str, Tensor]
    token_rows: dict[str, dict[int, Tensor]]  # whole rows that replace the matrix's, by token


class PeftSource(SourceView):
    """The adapter stays apart from the base model's weights, as a run's does.

    It may also replace whole tensors. An update to a weight that takes no adapter here, such as a
    router or the output matrix, becomes such a replacement, in fp32.
    """

    def __init__(self, files: ModelFiles, base: ModelSource) -> None:
        self._model_files = files
        self._path = _weights_path(files)
        settings = _peft_config(files.name, files.adapter_config() or {})
        saved = _read_tensors(self._path)
        super().__init__(with_vocabulary_size(base, _vocabulary_needed(base, settings, saved)))
        self.name = files.name
        self.revision = files.revision

        contents = _load_with_peft(self.name, self.base.skeleton(), settings, saved)
        adaptable = adaptable_weights(self.base.outline)
        adapted = {name: update for name, update in contents.updates.items() if name in adaptable}
        if not adapted:
            raise UserError(
                f"{self.name} adapts no matrix of attention, MLPs or experts; merge it with peft"
            )
        self._merged_updates = {
            name: update for name, update in contents.updates.items() if name not in adaptable
        }
        self._replacements = contents.replacements
        self._token_rows = contents.token_rows
        self._tokens = sorted({token for rows in self._token_rows.values() for token in rows})
        self.lora = _lora_settings(adapted, settings.lora_dropout)
        self._factors = dict(self._named_factors(adapted))
        matrices = token_matrices(self.outline) if self._tokens else []
        self._row_matrices = {row_names(matrix)[0]: matrix for matrix in matrices}
        self._token_names = {row_names(name)[1] for name in _aliases(self.outline, matrices)}
        self.added = frozenset([*self._factors, *self._row_matrices, *self._token_names])

    def _named_factors(self, updates: dict[str, _Update]) -> Iterator[tuple[str, Tensor]]:
        for name, adapter in find_adapters(self.base.outline, self.lora).items():
            if name in updates:
                left, right, _ = updates[name]
                yield adapter.a, (left.mT if adapter.is_transposed else right).contiguous()
                yield adapter.b, (right.mT if adapter.is_transposed else left).contiguous()

    @property
    def replaced(self) -> set[str]:
        """The names of the base model's tensors that the adapter has trained whole."""
        return self._replacements.keys() | self._merged_updates.keys()

    @cached_property
    def config(self) -> PreTrainedConfig:
        """The base model's config, untied if the adapter treats the two tied matrices apart."""
        model = self.base.outline
        first, *others = _aliases(model, token_matrices(model)[:1])
        is_tied = all(self._are_treated_alike(first, other) for other in others)
        return self.base.config if is_tied else untied(self.base.config)

    def _are_treated_alike(self, first: str, second: str) -> bool:
        first_rows, second_rows = (self._token_rows.get(name, {}) for name in (first, second))
        if first_rows.keys() != second_rows.keys():
            return False
        if not all(row.equal(second_rows[token]) for token, row in first_rows.items()):
            return False
        if self.replaced.isdisjoint((first, second)):
            return True
        return are_equal(self._weight(first), self._weight(second))

    def tensor(self, name: str) -> Tensor | LazyTensor:
        if name in self._factors:
            return self._factors[name]
        if name in self._token_names:
            return torch.tensor(self._tokens)
        if name in self._row_matrices:
            return self._added_rows(self._row_matrices[name])
        return self.base.stored(name) if self.leaves_alone(name) else self._weight(name)

    def encoding(self, name: str) -> Encoding | None:
        return self.base.encoding(name) if self.leaves_alone(name) else None

    def leaves_alone(self, name: str) -> bool:
        return name not in self.added and name not in self.replaced

    def _weight(self, name: str) -> Tensor | LazyTensor:
        """Return one of the plain model's weights, in floating-point numbers."""
        weight = self._replacements[name] if name in self._replacements else self.base.decoded(name)
        if update := self._merged_updates.get(name):
            change = update.alpha / update.rank * update.left @ update.right
            return read_whole(weight).float() + change
        return weight

    def _added_rows(self, matrix: str) -> Tensor:
        """Return what turns the tokens' rows of a matrix into those that peft has for them."""
        frozen_rows = rows_at(self._weight(matrix), self._tokens).float()
        trained = self._token_rows.get(matrix, {})
        pairs = zip(self._tokens, frozen_rows, strict=True)
        return torch.stack([trained.get(token, row) - row for token, row in pairs])

    def stored_dtype(self, name: str) -> torch.dtype:
        if name in self._merged_updates:
            return torch.float32
        if name in self._replacements:
            return self._replacements[name].dtype
        return self.base.stored_dtype(name)

    def tokenizer(self) -> PreTrainedTokenizerBase:
        if self._model_files.has_vocabulary():
            return tokenizer_in(self._model_files, self.trusted)
        return self.base.tokenizer()

    def has_tokenizer(self) -> bool:
        return self._model_files.has_vocabulary() or self.base.has_tokenizer()

    def generation(self) -> dict[str, Any]:
        return self._model_files.generation() or self.base.generation()

    def identity(self) -> str:
        return self.deferred_identity()()

    def deferred_identity(self) -> Callable[[], str]:
        base_identity = self.base.deferred_identity()
        checksum = sha256(self._path)
        return lambda: digest([base_identity(), checksum])

    def stated_settings(self) -> dict[str, Any]:
        scales = {name: adapter.scale for name, adapter in self.adapters.items()}
        return self.base.stated_settings() | {"lora_alpha": scales}


def _weights_path(files: ModelFiles) -> Path:
    if (path := files.find(ADAPTER_WEIGHTS)) is None:
        raise UserError(
            f"{files.name} has {ADAPTER_CONFIG}, but no {ADAPTER_WEIGHTS}. Pickled weights, such "
            "as adapter_model.bin, are never opened: save them as safetensors"
        )
    return path


def _read_tensors(path: Path) -> dict[str, Tensor]:
    try:
        return load_file(path)
    except (OSError, SafetensorError) as error:
        raise UserError(f"{path} is damaged ({error}); fetch it again") from error


def _peft_config(name: str, stated: dict[str, Any]) -> Any:
    """Return peft's config of a plain LoRA adapter, and refuse an adapter of any other kind."""
    peft = import_peft()
    remedy = "merge it into its base model with peft, and give that folder"
    if stated.get("peft_type") != "LORA":
        raise UserError(f"{name} is a {stated.get('peft_type')} adapter, and not LoRA; {remedy}")
    defaults = peft.LoraConfig()
    for key, value in stated.items():
        is_default = not value or value == getattr(defaults, key, None)
        changes_base = key == "init_lora_weights" and value not in _INITS_THAT_KEEP_THE_BASE
        if changes_base or not (is_default or key in _HONOURED | _DESCRIPTIVE):
            raise UserError(f"{name} has {key}={value}, which plain LoRA cannot follow; {remedy}")
    known = {field.name for field in fields(defaults)} & _HONOURED
    settings = {key: value for key, value in stated.items() if key in known}
    try:
        return peft.LoraConfig(**settings | {"init_lora_weights": False, "eva_config": None})
    except (ValueError, TypeError) as error:
        raise UserError(f"cannot use {ADAPTER_CONFIG} of {name}: {first_line(error)}") from error


def _vocabulary_needed(base: ModelSource, settings: Any, saved: dict[str, Tensor]) -> int:
    """Return the size that the embedding had when the adapter was trained, as far as it shows."""
    matrices = _aliases(base.outline, token_matrices(base.outline))
    sizes = [len(tensor) for key, tensor in saved.items() if _base_name(key) in matrices]
    tokens = settings.trainable_token_indices or []
    for ids in tokens.values() if isinstance(tokens, dict) else [tokens]:
        sizes += [id_ + 1 for id_ in ids]
    return max(sizes, default=0)


def _base_name(name: str) -> str:
    """Return a name from peft's model or files, without the wrappers that peft has put in it."""
    wrappers = "base_layer", "token_adapter"
    parts = name.removeprefix(ADAPTER_PREFIX).split(".")
    return ".".join(part for part in parts if part not in wrappers)


def _aliases(model: PreTrainedModel, names: list[str]) -> list[str]:
    """Return all names of those parameters. A tied one has several."""
    parameters = {model.get_parameter(name) for name in names}
    named = model.named_parameters(remove_duplicate=False)
    return [name for name, parameter in named if parameter in parameters]


@torch.no_grad()
def _load_with_peft(
    name: str, model: PreTrainedModel, settings: Any, saved: dict[str, Tensor]
) -> _Contents:
    """Have peft put the adapter on an empty model, and return what it has made of the files."""
    peft = import_peft()
    # peft puts an adapter on its weight's device. Memory that is never written is never taken.
    for parameter in model.parameters():
        torch.utils.swap_tensors(parameter, nn.Parameter(torch.empty(parameter.shape)))
    base_tensors = model.state_dict(keep_vars=True)
    try:
        with torch.random.fork_rng([]):
            adapted = peft.PeftModel(model, settings, PEFT_NAME)
        report = peft.set_peft_model_state_dict(adapted, dict(saved))
    except (ValueError, TypeError, KeyError, RuntimeError) as error:
        cause = " ".join(str(error).split())[:300]
        raise UserError(f"peft cannot put {name} on its base model: {cause}") from error
    missing = [key for key in report.missing_keys if ".lora_" in key]
    if missing or report.unexpected_keys:
        fault = f"lacks {missing[0]}" if missing else f"has {report.unexpected_keys[0]}"
        raise UserError(f"{name} {fault}, so it does not fit its {ADAPTER_CONFIG} and base model")

    contents = _Contents(updates={}, replacements={}, token_rows={})
    copied = set()  # the tensors of `modules_to_save`, which no longer share a tied one's values
    for path, module in model.named_modules():
        path = _base_name(path)
        if isinstance(module, peft.tuners.lora.LoraLayer):
            attribute, update = _update_of(name, module)
            contents.updates[f"{path}.{attribute}"] = update
        elif isinstance(module, peft.utils.other.TrainableTokensWrapper):
            layer = module.token_adapter
            rows = layer.trainable_tokens_delta[PEFT_NAME].detach()  # whole rows, despite the name
            tokens = layer.token_indices[PEFT_NAME]
            contents.token_rows[f"{path}.weight"] = dict(zip(tokens, rows, strict=True))
        elif isinstance(module, peft.utils.other.ModulesToSaveWrapper):
            for attribute, tensor in module.modules_to_save[PEFT_NAME].state_dict().items():
                key = f"{ADAPTER_PREFIX}{path}.{attribute}"
                contents.replacements[f"{path}.{attribute}"] = saved.get(key, tensor)
                copied.add(f"{path}.{attribute}")
    for key, tensor in saved.items():  # such as a resized embedding, or trained biases
        if (overwritten := _base_name(key)) in base_tensors and overwritten not in copied:
            for alias, original in base_tensors.items():
                if original is base_tensors[overwritten] and alias not in copied:
                    contents.replacements[alias] = tensor
    return contents


def _update_of(name: str, layer: Any) -> tuple[str, _Update]:
    """Return the attribute that one of peft's LoRA layers adapts, and what it adds to it."""
    lora = import_peft().tuners.lora
    alpha = float(layer.lora_alpha[PEFT_NAME])
    if layer.use_rslora[PEFT_NAME]:  # which divides by the rank's square root
        alpha *= math.sqrt(layer.r[PEFT_NAME])
    if isinstance(layer, lora.Embedding):
        a, b = layer.lora_embedding_A[PEFT_NAME], layer.lora_embedding_B[PEFT_NAME]
        return "weight", _Update(a.detach().T, b.detach().T, alpha)
    if not isinstance(layer, lora.Linear | lora.ParamWrapper):
        kind = type(layer.get_base_layer()).__name__
        raise UserError(f"{name} adapts a {kind}; merge it with peft, and give that folder")
    attribute = getattr(layer, "parameter_name", "weight")
    if getattr(layer.get_base_layer(), attribute).ndim == 3:
        left, right, _ = layer.get_delta_factors(PEFT_NAME)
        return attribute, _Update(left.detach(), right.detach(), alpha)
    a, b = layer.lora_A[PEFT_NAME].weight.detach(), layer.lora_B[PEFT_NAME].weight.detach()
    return attribute, _Update(a.T, b.T, alpha) if layer.fan_in_fan_out else _Update(b, a, alpha)


def _lora_settings(updates: dict[str, _Update], dropout: float) -> LoraConfig:
    """Return `train.lora` for those updates: their usual rank and alpha, and the exceptions."""
    weights_by_size = defaultdict(list)
    for name, update in updates.items():
        weights_by_size[update.rank, update.alpha].append(name.removesuffix(".weight"))
    targets = [path.rpartition(".")[2] for paths in weights_by_size.values() for path in paths]
    counts = Counter({size: len(paths) for size, paths in weights_by_size.items()})
    [((rank, alpha), _)] = counts.most_common(1)
    del weights_by_size[rank, alpha]
    return LoraConfig(
        rank=rank,
        alpha=alpha,
        targets=sorted(set(targets)),
        dropout=dropout,
        overrides=[
            LoraOverride(targets=paths, rank=other_rank, alpha=other_alpha)
            for (other_rank, other_alpha), paths in weights_by_size.items()
        ],
    )
