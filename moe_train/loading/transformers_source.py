"""A transformers model's folder or hub repository as a `ModelSource`."""

import copy
import hashlib
import logging
import operator
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.core_model_loading import revert_weight_conversion

from moe_train.checkpoint.shared_files import blob_checksum
from moe_train.checkpoint.tensor_files import TensorFile
from moe_train.config.fields import Precision
from moe_train.config.tree import without
from moe_train.data.tokenizer import keep_own_start, read_tokenizer
from moe_train.errors import UserError, first_line
from moe_train.files import anchored
from moe_train.loading.files.arrangement import Arrangement, arrangement_of
from moe_train.loading.files.conversions import Conversions
from moe_train.loading.files.lazy_tensors import lazy_tensor
from moe_train.loading.files.model_files import ModelFiles, read_json
from moe_train.loading.files.stated_encodings import stated_encodings
from moe_train.loading.files.weight_files import READABLE_FORMATS, open_weights
from moe_train.loading.original import write_original
from moe_train.loading.source import ModelSource
from moe_train.loading.tensor_rows import are_equal
from moe_train.models.architectures import Frozen
from moe_train.models.builder import config_from, own_tensors, without_memory
from moe_train.models.finetune.narrow_weights import narrowable
from moe_train.models.hf.families import SAME_MODEL_AS
from moe_train.models.hf.wrappers import is_text_only, mark_text_only
from moe_train.models.transformer.routed_lm import register_auto_classes
from moe_train.records import LazyTensor
from moe_train.trust import HOW_TO_TRUST, trusts_code
from moe_train_kernels.formats import Encoding
from moe_train_kernels.matrices import Scattered

logger = logging.getLogger(__name__)

_HASHING_THREADS = 8
_PLAIN_FLOATS = ("F16", "BF16", "F32", "F64")


class TransformersSource(ModelSource):
    """Reads the files as `from_pretrained` does, but one piece of a tensor at a time."""

    files: "TransformersSource"

    def __init__(
        self,
        name: str,
        revision: str | None = None,
        trusted: bool = False,
        wrapped: bool = True,
        *,
        dtype: Precision | None = None,
        fetch_weights: bool = True,
    ) -> None:
        """Read the config. All files come from one commit, even if the branch moves meanwhile.

        Args:
            wrapped: if not, a multimodal model is what `AutoModelForCausalLM` makes of it.
            dtype: in which to hold its frozen matrices, in place of the one that they have.
            fetch_weights: if not, and they are not in a folder here, take the config's word on
                their dtype, on their encodings and on whether they are tied.
        """
        self.name = anchored(name)
        self.trusted = trusted or trusts_code()
        self.model_files = ModelFiles(self.name, revision).pinned()
        self.revision = self.model_files.revision
        self.files = self
        self._dtype = dtype
        self.has_local_weights = any(Path(self.name).glob("*.safetensors"))
        self.may_read_weights = fetch_weights or self.has_local_weights
        self._is_checked = False
        if (path := self.model_files.find("config.json")) is None:
            raise UserError(
                f"{name} has no config.json; give a transformers model or a peft adapter. To train "
                "on from a run, use run.init_from"
            )
        self._config_json = read_json(path)
        self._stated_config = self._read_config(path)
        self.weights = open_weights(self.model_files, self._stated_config)
        if wrapped:
            mark_text_only(self._stated_config)
        if self.trusted and self.revision:
            self._pin_code()

    def __reduce__(self) -> tuple[Any, ...]:
        """Have another process open the files anew."""
        reopen = partial(type(self), dtype=self._dtype, fetch_weights=self.may_read_weights)
        return reopen, (self.name, self.revision, self.trusted, is_text_only(self._stated_config))

    def _read_config(self, path: Path) -> PreTrainedConfig:
        register_auto_classes()
        try:
            if model_type := SAME_MODEL_AS.get(self._config_json.get("model_type", "")):
                settings = without(self._config_json, ("auto_map",))
                settings |= {"model_type": model_type, "_name_or_path": self.name}
                return config_from(CONFIG_MAPPING[model_type], settings)
            return AutoConfig.from_pretrained(
                self.name,
                revision=self.revision,
                trust_remote_code=self.trusted,
                attn_implementation=None,
            )
        except UserError:
            raise
        except Exception as error:  # its checks of the fields share no narrower base class
            if "trust_remote_code" in str(error):
                fault = f"{self.name} comes with Python code of its own. {HOW_TO_TRUST}"
                raise UserError(fault) from error
            raise UserError(f"cannot use {path}: {first_line(error)}") from error

    def _pin_code(self) -> None:
        """Load the model's own code at its commit. transformers would take it from `main`."""
        config = self._stated_config
        code = getattr(config, "auto_map", {}).get("AutoModelForCausalLM", "")
        is_its_own = code and "--" not in code  # that would name another repository
        if is_its_own and type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
            with self._building(), without_memory():
                AutoModelForCausalLM.from_config(
                    copy.deepcopy(config), trust_remote_code=True, code_revision=self.revision
                )

    @cached_property
    def config(self) -> PreTrainedConfig:
        config = self._stated_config
        return untied(config) if self.may_read_weights and self._contradicts_tying() else config

    def _contradicts_tying(self) -> bool:
        """Return whether the files have two different tensors that the config says are one."""
        config = self._stated_config
        parts = config, config.get_text_config()
        if not any(getattr(part, "tie_word_embeddings", False) for part in parts):
            return False
        with self._building():
            model = self.build(config)
        embedding = model.get_input_embeddings().weight
        state = model.state_dict(keep_vars=True)
        names = [name for name, tensor in state.items() if tensor is embedding]
        conversions = Conversions(model, self.weights.stored)
        if len({tuple(conversions.keys_of(name)) for name in names}) < 2:
            return False
        first, *others = (lazy_tensor(self.weights, conversions, name) for name in names)
        return not all(are_equal(first, other) for other in others)

    def skeleton(self) -> PreTrainedModel:
        with self._building():
            return super().skeleton()

    @contextmanager
    def _building(self) -> Iterator[None]:
        try:
            yield
        except UserError:
            raise
        except Exception as error:  # the family's own code, on whatever the config holds
            if "Unrecognized configuration" in str(error):
                fault = "is not a causal LM"
            else:
                fault = f"cannot be built from its config.json: {type(error).__name__}"
            raise UserError(f"{self.name} {fault}: {first_line(error)}") from error

    @cached_property
    def conversions(self) -> Conversions:
        """How the model's tensors are made of those in the files."""
        return Conversions(self.skeleton(), self.weights.stored)

    def tensor(self, name: str) -> Tensor | LazyTensor:
        self.check()
        if not self.conversions.keys_of(name):
            raise UserError(f"{self.name} lacks {name}")
        if encoding := self.encoding(name):
            return self._arrangements[name].held(encoding)
        return lazy_tensor(self.weights, self.conversions, name)

    def encoding(self, name: str) -> Encoding | None:
        if not self.weights.method:
            return None
        has_files = self.may_read_weights or self._is_checked
        return (self._encodings if has_files else self._stated_encodings).get(name)

    def mapped(self, name: str) -> Tensor | Scattered | None:
        self.check()
        arrangement = self._arrangements.get(name)
        return arrangement.mapped() if arrangement else None

    @cached_property
    def _arrangements(self) -> dict[str, Arrangement]:
        """How each matrix or stack lies in the files, unless it must be converted."""
        names = self.conversions.model.state_dict()
        found = {name: arrangement_of(self.weights, self.conversions, name) for name in names}
        return {name: arrangement for name, arrangement in found.items() if arrangement}

    @cached_property
    def _encodings(self) -> dict[str, Encoding]:
        found = {name: arrangement.encoding() for name, arrangement in self._arrangements.items()}
        return {name: encoding for name, encoding in found.items() if encoding}

    @cached_property
    def _stated_encodings(self) -> dict[str, Encoding]:
        return stated_encodings(self.weights, self.outline)

    def dtype(self) -> Precision:
        """Return the narrowest dtype that holds all of its matrices exactly."""
        if self._dtype is None:
            self._dtype = self._dtype_in_files() if self.may_read_weights else self._stated_dtype()
        return self._dtype

    def _dtype_in_files(self) -> Precision:
        keys = [key for name in narrowable(self.outline) for key in self.conversions.keys_of(name)]
        dtypes = {self.weights.stored[key].dtype for key in keys}
        return "bf16" if dtypes == {"BF16"} else "fp16" if dtypes == {"F16"} else "fp32"

    def _stated_dtype(self) -> Precision:
        dtype = self.config.dtype or self.config.get_text_config().dtype
        return "bf16" if dtype == torch.bfloat16 else "fp16" if dtype == torch.float16 else "fp32"

    def tokenizer(self) -> PreTrainedTokenizerBase:
        return tokenizer_in(self.model_files, self.trusted)

    def has_tokenizer(self) -> bool:
        return self.model_files.has_vocabulary()

    def generation(self) -> dict[str, Any]:
        return self.model_files.generation()

    def identity(self) -> str:
        return self.deferred_identity()()

    def deferred_identity(self) -> Callable[[], str]:
        used = {header.path for header in self.weights.stored.values()}
        files = [file for file in self.weights.files if file.path in used]
        return partial(_joined_checksum, [self._deferred_checksum(file) for file in files])

    def checksum(self, file: TensorFile) -> str:
        """Return the sha256 of one of its files, which is read only if that is not known yet."""
        return self._deferred_checksum(file)()

    def _deferred_checksum(self, file: TensorFile) -> Callable[[], str]:
        with file.opened():  # which refuses one that has changed since its header was read
            known = self.fixed_checksum(file.path)
        return partial(str, known) if known else file.deferred_checksum()

    def fixed_checksum(self, path: Path) -> str | None:
        """Return the sha256 of one of its files, without reading it, if nothing overwrites it."""
        return blob_checksum(path)

    def origin_of(self, name: str) -> "TransformersSource | None":
        return self if self.conversions.keys_of(name) else None

    def frozen(self) -> Frozen:
        """Return a record by which this very model can be found again and recognised."""
        return Frozen(name=self.name, revision=self.revision, sha256=self.identity())

    def stated_settings(self) -> dict[str, Any]:
        return self._config_json

    def keep_original(self, folder: Path) -> None:
        write_original(folder, self)

    def check(self) -> None:
        if self._is_checked:
            return
        tensors = own_tensors(self.conversions.model)
        for name, needed in tensors.items():
            if needed.is_floating_point():
                self._refuse_codes(name)
            shape = needed.shape if name in self._arrangements else self._assembled_shape(name)
            if shape != needed.shape:
                raise self._misfit(name, f"has {name} as {list(shape)}, not {list(needed.shape)}")
        if decoded := [name for name in tensors if self._must_be_decoded(name)]:
            logger.info(
                "%s: dequantising %d weights, such as %s, whose layout the ops cannot read",
                *(self.name, len(decoded), decoded[0]),
            )
        self._is_checked = True

    def _must_be_decoded(self, name: str) -> bool:
        keys = self.conversions.keys_of(name)
        return name not in self._encodings and any(map(self.weights.is_quantized, keys))

    def _refuse_codes(self, name: str) -> None:
        """Refuse quantised values that no format has claimed, which would be taken for weights."""
        for key in self.conversions.keys_of(name):
            dtype = self.weights.stored[key].dtype
            if dtype not in _PLAIN_FLOATS:
                raise UserError(
                    f"{self.name} has {key} quantised as {dtype}, but no quantization_config in "
                    f"its config.json says how to read that; give {READABLE_FORMATS}"
                )

    def _assembled_shape(self, name: str) -> torch.Size:
        if not self.conversions.keys_of(name):
            raise self._misfit(name, f"lacks {name}")
        shape = self.conversions.assembled_shape(name, self.weights.stored)
        if shape is None:
            raise self._misfit(name, f"has parts of {name} that do not fit together")
        return shape

    def _misfit(self, name: str, fault: str) -> UserError:
        """Return the error for a tensor, which names a missing part of it if only some are."""
        model = self.conversions.model
        keys = revert_weight_conversion(model, {name: model.state_dict()[name]})
        missing = [key for key in keys if key not in self.weights.stored]
        if 0 < len(missing) < len(keys):
            fault = f"lacks {missing[0]}"
        return UserError(f"{self.name} {fault}, so it does not fit its config.json")


def _joined_checksum(checksums: list[Callable[[], str]]) -> str:
    with ThreadPoolExecutor(_HASHING_THREADS) as pool:
        joined = "".join(pool.map(operator.call, checksums))
    return hashlib.sha256(joined.encode()).hexdigest()


def untied(config: PreTrainedConfig) -> PreTrainedConfig:
    """Return a copy of a config, in which the output matrix is not the embedding."""
    config = copy.deepcopy(config)
    config.tie_word_embeddings = False
    config.get_text_config().tie_word_embeddings = False
    return config


def tokenizer_in(files: ModelFiles, trusted: bool) -> PreTrainedTokenizerBase:
    """Return the tokenizer among a model's files, which starts a document as it always did."""
    tokenizer = read_tokenizer(files.name, trusted, files.revision)
    keep_own_start(tokenizer)
    return tokenizer
