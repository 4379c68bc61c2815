"""Holds frozen weights in 16, 8 or 4 bits, and decodes each only while it is used."""

import functools
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers import PreTrainedModel

from moe_train.models.components import dissect, working_dtype
from moe_train.models.held_weights import learns, set_encoding, weight_of
from moe_train.models.moe.experts import Experts, is_adapter_tensor
from moe_train.patching import found_in_source
from moe_train_kernels.formats import Encoding
from moe_train_kernels.linear import frozen_linear
from moe_train_kernels.matrices import Quantized
from moe_train_kernels.precision import product_dtype


class NarrowLinear(nn.Linear):
    """A linear layer whose weight has fewer bits than its inputs may have."""

    def forward(self, inputs: Tensor) -> Tensor:
        inputs = inputs.to(product_dtype(inputs))
        weight = weight_of(self, "weight")
        if learns(weight):  # the user of a loaded model has unfrozen it
            output = linear(inputs, weight.to(inputs.dtype))
        else:
            output = frozen_linear(inputs, weight)
        return output if self.bias is None else output + self.bias.to(output.dtype)


class QuantizedEmbedding(nn.Embedding):
    """An embedding that decodes only the rows that it looks up."""

    def forward(self, ids: Tensor) -> Tensor:
        table = weight_of(self, "weight")
        assert isinstance(table, Quantized)
        found = Quantized(table.rows[ids.flatten()], table.encoding)
        return found.decode(torch.float32).view(*ids.shape, self.embedding_dim)


def narrowable(model: nn.Module) -> dict[str, Tensor]:
    """Return the weights that can be held in 16 bits if they are frozen, by name.

    Routers, norms and adapters cannot, nor can what a module of an unknown class holds.
    """
    components = dissect(model).components
    holders = {module.holder for module in model.modules() if isinstance(module, Experts)}
    barred = set()
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            is_matrix = parameter.ndim == 2 and type(module) in (nn.Linear, nn.Embedding)
            is_stack = parameter.ndim == 3 and module in holders
            if not (is_matrix or is_stack):
                barred.add(parameter)
    return {
        name: parameter
        for name, parameter in model.named_parameters()
        if parameter not in barred and components[name] != "router" and not is_adapter_tensor(name)
    }


def read_by_the_family(model: nn.Module) -> set[Tensor]:
    """Return the weights that the model's own code looks at, and that so must stay numbers.

    Mamba hands a projection's weight to its kernels, for one, and DeepSeek's indexer casts an input
    to a weight's dtype. transformers declares none of that, so its source is searched.
    """
    parts = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
    names = {name for part in parts for name in _children_read_in(type(part).__module__)}
    found: set[Tensor] = set()
    for path, module in model.named_modules():
        if path.removesuffix(".base_layer").rpartition(".")[2] in names:
            found.update(module.parameters(recurse=False))
        if isinstance(module, Experts) and not module.is_called:
            found.update(module.stacks().values())
    return found


@functools.cache
def _children_read_in(python_module: str) -> frozenset[str]:
    return frozenset(found_in_source(python_module, r"\bself\.(?:\w+\.)*(\w+)\.weight\b"))


def suppliable(model: nn.Module) -> list[str]:
    """Return the names of the frozen parameters in whose place the ops take any `Weight`."""
    accepted: set[Tensor] = set()
    barred = read_by_the_family(model)
    for module in model.modules():
        if isinstance(module, Experts):
            stacks = module.stacks().items()
            accepted.update(x for name, x in stacks if x.ndim == 3 and not is_adapter_tensor(name))
        elif isinstance(module, NarrowLinear):
            accepted.add(module.weight)
        elif isinstance(module, nn.Embedding):  # to which an output matrix may be tied
            barred.add(module.weight)
    accepted -= barred
    weights = model.named_parameters()
    return [name for name, weight in weights if weight in accepted and not weight.requires_grad]


def narrow(
    model: nn.Module, forms: Mapping[str, torch.dtype | Encoding], stream_dtype: torch.dtype | None
) -> None:
    """Give some `narrowable` weights of an empty model a 16-bit dtype, or an encoding.

    Args:
        stream_dtype: of the residual stream. None is for a run, whose engine decides it.
    """
    new_forms: dict[Tensor, torch.dtype | Encoding] = {
        model.get_parameter(name): form for name, form in forms.items()
    }
    replacements = {old: _empty_weight(old.shape, form) for old, form in new_forms.items()}
    for path, module in list(model.named_modules()):
        weights = module.named_parameters(recurse=False)
        narrowed = {name: old for name, old in weights if old in replacements}
        if narrowed and type(module) is nn.Linear:
            bias = module.bias
            module = NarrowLinear(module.in_features, module.out_features, device="meta")
            module.bias = bias
            model.set_submodule(path, module)
        if narrowed and type(module) is nn.Embedding:
            if isinstance(new_forms[module.weight], Encoding):
                sizes = module.num_embeddings, module.embedding_dim
                module = QuantizedEmbedding(*sizes, module.padding_idx, device="meta")
                model.set_submodule(path, module)
            module.register_forward_hook(functools.partial(_widen, model, stream_dtype))
        for name, old in narrowed.items():
            module.register_parameter(name, replacements[old])
            if isinstance(form := new_forms[old], Encoding):
                set_encoding(module, name, form)


def _empty_weight(shape: torch.Size, form: torch.dtype | Encoding) -> nn.Parameter:
    if isinstance(form, Encoding):
        empty = torch.empty(form.held_shape(shape), dtype=form.format.dtype, device="meta")
    else:
        empty = torch.empty(shape, dtype=form, device="meta")
    return nn.Parameter(empty, requires_grad=False)


def _widen(
    model: nn.Module, dtype: torch.dtype | None, _: nn.Module, __: object, embedded: Tensor
) -> Tensor:
    # A user may have cast the model since it was loaded.
    is_as_loaded = dtype and any(parameter.dtype == dtype for parameter in model.parameters())
    return embedded.to(dtype if is_as_loaded else working_dtype(model))
