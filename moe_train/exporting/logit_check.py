"""Reads an exported model back, and compares its logits with the checkpoint's."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from moe_train.checkpoint.reader import Checkpoint
from moe_train.engines.distributed.capacity import usable_memory
from moe_train.errors import TrainingError
from moe_train.exporting.config_files import needs_eager_experts
from moe_train.loading.original import Original
from moe_train.loading.transformers_source import Pretrained
from moe_train.models.architectures import architecture_of
from moe_train.models.builder import own_tensors
from moe_train.models.components import blocks_of
from moe_train.models.counts import size_of
from moe_train.models.hf.wrappers import causal_lm_of, is_text_only
from moe_train.models.transformer.routed_lm import register_auto_classes

logger = logging.getLogger(__name__)

_ROWS, _LENGTH = 16, 8
# Of the logits' spread. In 16 bits, a factor that was folded into a weight rounds it differently.
_TOLERANCES = {torch.float32: 1e-3, torch.float16: 2e-2, torch.bfloat16: 1e-1}
_SHARE_OF_MEMORY = 0.1


def checkpoint_logits(
    checkpoint: Checkpoint, rounded: Callable[[str, Tensor], Tensor] = lambda _, tensor: tensor
) -> Tensor:
    """Computed in fp32. `rounded` gets each weight with its name."""
    ours, read = checkpoint.skeleton(), checkpoint.reader()
    parameters = dict(ours.named_parameters()).keys()
    return streamed_logits(ours, lambda n: rounded(n, read(n)) if n in parameters else read(n))


@torch.no_grad()
def reloaded_logits(folder: Path, ours: PreTrainedModel, original: Original | None) -> Tensor:
    """In fp32, of a transformers folder that was exported from `ours`."""
    register_auto_classes()
    trusted = ours.is_remote_code()
    carried = original.carried_bytes() if original and original.carried else 0
    if 4 * size_of(ours) + 2 * carried >= _SHARE_OF_MEMORY * usable_memory():
        logger.info("the model is large, so it is checked a block at a time")
        files = Pretrained(str(folder), trusted=trusted, wrapped=is_text_only(ours.config))
        files.check()
        return streamed_logits(files.skeleton.eval(), files.tensor)
    reloaded, report = architecture_of(ours.config).auto_class.from_pretrained(
        folder,
        dtype=torch.float32,
        trust_remote_code=trusted,
        use_safetensors=True,
        output_loading_info=True,
    )
    if carried:  # the pretrained model's files had more than its class loads
        del report["unexpected_keys"]
    if is_text_only(ours.config):  # and they may have had less, outside the text model
        report["missing_keys"] &= ours.state_dict().keys()
    if faults := {kind: sorted(keys) for kind, keys in report.items() if keys}:
        raise TrainingError(f"transformers does not load the export whole: {faults}")
    logits: Tensor = causal_lm_of(reloaded)(**_random_inputs(ours), use_cache=False).logits
    return logits


def compare_logits(actual: Tensor, expected: Tensor, dtype: torch.dtype = torch.float32) -> float:
    """Of an export in `dtype`, and of its checkpoint. Returns the largest difference."""
    by_row = (actual - expected).abs().flatten(1).amax(1)
    # A near-tie in routing may flip, and spoil a row. A wrong weight spoils most.
    if not by_row.quantile(0.75) <= _TOLERANCES[dtype] * expected.std():
        raise TrainingError(
            f"the export's logits differ from the checkpoint's by up to {by_row.max():.2g}, so it "
            "was not kept"
        )
    return float(by_row.max())


def _random_inputs(model: PreTrainedModel) -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(0)
    return architecture_of(model.config).random_inputs((_ROWS, _LENGTH), generator)


@torch.no_grad()
def streamed_logits(
    model: PreTrainedModel, read: Callable[[str], Tensor], own: dict[str, Tensor] | None = None
) -> Tensor:
    """On random inputs, of an empty model whose blocks have their weights only while they run.

    `own` has the tensors that are to be read, by name: by default, all of the model's.
    """
    if needs_eager_experts(model):
        model.set_experts_implementation("eager")
    names = {id(tensor): name for name, tensor in (own or own_tensors(model)).items()}

    def fill(parameters: list[nn.Parameter], load: bool, *_: object) -> None:
        for parameter in (parameter for parameter in parameters if id(parameter) in names):
            values = read(names[id(parameter)]).float() if load else parameter.to("meta")
            torch.utils.swap_tensors(parameter, nn.Parameter(values, requires_grad=False))

    for buffer in model.buffers():
        if id(buffer) in names:
            buffer.copy_(read(names[id(buffer)]))
    inside = set(blocks_of(model).parameters())
    fill([parameter for parameter in model.parameters() if parameter not in inside], load=True)
    for block in blocks_of(model):
        block.register_forward_pre_hook(partial(fill, list(block.parameters()), True))
        block.register_forward_hook(partial(fill, list(block.parameters()), False))
    logits: Tensor = causal_lm_of(model)(**_random_inputs(model), use_cache=False).logits
    return logits
