"""Reads an exported model back, and compares its logits with the checkpoint's."""

import logging
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, PreTrainedModel

from moe_train.checkpoint.pretrained import Pretrained
from moe_train.checkpoint.reader import Checkpoint
from moe_train.data.events.schema import FIRST_LABEL
from moe_train.errors import TrainingError
from moe_train.models.builder import own_tensors
from moe_train.models.components import blocks_of
from moe_train.models.counts import size_of
from moe_train.models.transformer.routed_lm import register_auto_classes
from moe_train.tools.export.config_files import needs_eager_experts

logger = logging.getLogger(__name__)

_ROWS, _LENGTH = 16, 8
# Of the logits' spread. In 16 bits, a factor that was folded into a weight rounds it differently.
_TOLERANCES = {torch.float32: 1e-3, torch.float16: 2e-2, torch.bfloat16: 1e-1}
_SHARE_OF_MEMORY = 0.4


@torch.no_grad()
def compare_logits(checkpoint: Checkpoint, folder: Path, dtype: torch.dtype) -> float:
    """Both compute in fp32, from weights rounded to `dtype`. Returns the largest difference."""
    ours, read = checkpoint.skeleton(), checkpoint.reader()
    trusted, inputs = ours.is_custom_code(), _random_inputs(ours)
    parameters = dict(ours.named_parameters()).keys()
    expected = _streamed_logits(
        ours, lambda n: read(n).to(dtype) if n in parameters else read(n), inputs
    )
    register_auto_classes()
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if 4 * size_of(ours) < _SHARE_OF_MEMORY * memory:
        reloaded, report = AutoModelForCausalLM.from_pretrained(
            folder,
            dtype=torch.float32,
            trust_remote_code=trusted,
            use_safetensors=True,
            output_loading_info=True,
        )
        if faults := {kind: sorted(keys) for kind, keys in report.items() if keys}:
            raise TrainingError(f"transformers does not load the export whole: {faults}")
        actual = reloaded(**inputs, use_cache=False).logits
    else:
        logger.info("the model is too large to load whole, so it is checked a block at a time")
        files = Pretrained(str(folder), trusted=trusted)
        files.check()
        actual = _streamed_logits(files.skeleton.eval(), files.tensor, inputs)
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
    if events := getattr(model.config, "events", None):  # every column has these codes
        shape = _ROWS, _LENGTH, events["inputs"]
        return {"events": torch.randint(FIRST_LABEL, shape, generator=generator).float()}
    vocabulary = len(model.get_input_embeddings().weight)
    return {"input_ids": torch.randint(vocabulary, (_ROWS, _LENGTH), generator=generator)}


def _streamed_logits(
    model: PreTrainedModel, read: Callable[[str], Tensor], inputs: dict[str, Tensor]
) -> Tensor:
    """Of an empty model, whose blocks have their weights only while they run."""
    if needs_eager_experts(model):
        model.set_experts_implementation("eager")
    names = {id(tensor): name for name, tensor in own_tensors(model).items()}

    def fill(parameters: list[nn.Parameter], load: bool, *_: object) -> None:
        for parameter in parameters:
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
    logits: Tensor = model(**inputs, use_cache=False).logits
    return logits
