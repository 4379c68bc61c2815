"""Trains a few tokens' rows of a frozen embedding or output matrix.

The module gains the tokens' ids [S], and what has been added to their rows [S, d], which starts at
zero. To engines and checkpoints that is one more factor of an adapter.
"""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding
from transformers import PreTrainedModel

from moe_train.models.finetune.narrow_weights import QuantizedEmbedding
from moe_train.models.held_weights import weight_shapes
from moe_train.models.moe.experts import initial_factor
from moe_train.patching import altered_copy
from moe_train_kernels.cross_entropy import AddedRows

ROWS = "lora_rows"
TOKENS = "lora_tokens"


def add_token_rows(
    model: PreTrainedModel, tokens: Collection[int], matrices: Collection[str]
) -> None:
    """Add rows for the tokens to some of an empty model's `token_matrices`."""
    if not tokens:
        return
    hooks = {model.get_input_embeddings(): _embed, model.get_output_embeddings(): _predict}
    shapes = weight_shapes(model)
    for name in matrices:
        matrix = model.get_parameter(name)
        rows = nn.Parameter(torch.empty(len(tokens), shapes[matrix][1], device="meta"))
        for module, hook in hooks.items():
            if module.weight is matrix:  # both are, if they are tied
                module.register_parameter(ROWS, rows)
                module.register_buffer(TOKENS, torch.tensor(sorted(tokens)))
                module.is_rewound = False
                module.register_forward_hook(hook)


def token_matrices(model: PreTrainedModel) -> list[str]:
    """Return the names of the embedding and, unless it is tied to that, of the output matrix."""
    names = {parameter: name for name, parameter in model.named_parameters()}
    modules = model.get_input_embeddings(), model.get_output_embeddings()
    return list(dict.fromkeys(names[module.weight] for module in modules))


def added_rows(module: Any) -> AddedRows | None:
    """Return what the module adds to its matrix, if it adds anything."""
    if not hasattr(module, TOKENS):
        return None
    rows = initial_factor(module, ROWS) if module.is_rewound else getattr(module, ROWS)
    return AddedRows(getattr(module, TOKENS), rows)


def _embed(module: Any, inputs: tuple[Tensor], embedded: Tensor) -> Tensor:
    added = added_rows(module)
    assert added is not None
    ids = inputs[0].contiguous()
    places = torch.searchsorted(added.classes, ids).clamp_max(len(added.classes) - 1)
    if isinstance(module, QuantizedEmbedding):
        trained: Tensor = embedding(places, module.forward(added.classes) + added.rows)
    else:  # a family's class may scale or normalise what it looks up, so its own forward does that
        parameters = {**module._parameters, "weight": module.weight[added.classes] + added.rows}
        small_table = altered_copy(module, _parameters=parameters, padding_idx=None)
        trained = type(module).forward(small_table, places)
    return trained.to(embedded.dtype).where((added.classes[places] == ids)[..., None], embedded)


def _predict(module: Any, inputs: tuple[Tensor], logits: Tensor) -> Tensor:
    added = added_rows(module)
    assert added is not None
    changes = inputs[0] @ added.rows.to(inputs[0].dtype).T
    return logits.index_add(-1, added.classes, changes.to(logits.dtype))


def is_rows(name: str) -> bool:
    """Return whether a parameter, by its full name, is what has been added to tokens' rows."""
    return name.endswith(f".{ROWS}")


def row_names(weight: str) -> tuple[str, str]:
    """Return the names of a matrix's added rows and of their tokens."""
    path = weight.removesuffix(".weight")
    return f"{path}.{ROWS}", f"{path}.{TOKENS}"
