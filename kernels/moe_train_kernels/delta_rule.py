"""The gated delta rule: the linear attention of Qwen3-Next, Qwen3.5 and their kin.

Each value head has a state S [K, V], which starts at zero with each document. For each token, with
its key k at unit length and its query q at the length 1 / sqrt(K):

    S = exp(log_decay) S;    S = S + beta k (v - S' k)';    output = S' q
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from moe_train_kernels import delta_rule_torch, fla_core, native
from moe_train_kernels.availability import check_on_first_use, noise
from moe_train_kernels.documents import (
    as_one_sequence,
    check_bounds,
    native_documents,
    positions_in_documents,
)
from moe_train_kernels.precision import on_device_of, sum_dtype


class Heads(NamedTuple):
    """The sizes of a layer. Each key head serves an equal run of the value heads."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int

    @property
    def widths(self) -> list[int]:
        """Return how many numbers a token has for its queries, its keys and its values."""
        keys = self.key_heads * self.key_size
        return [keys, keys, self.value_heads * self.value_size]

    def split(self, mixed: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the queries, keys and values, each [R, L, its heads, its size]."""
        queries, keys, values = mixed.split(self.widths, -1)
        by_key_head = self.key_heads, self.key_size
        return (
            queries.unflatten(-1, by_key_head),
            keys.unflatten(-1, by_key_head),
            values.unflatten(-1, (self.value_heads, self.value_size)),
        )

    def state_shape(self, rows: int) -> tuple[int, int, int, int]:
        return rows, self.value_heads, self.key_size, self.value_size


def gated_delta_rule(
    mixed: Tensor, log_decays: Tensor, betas: Tensor, heads: Heads, bounds: Tensor | None = None
) -> Tensor:
    """Return the outputs [R, L, value heads, V], in the dtype of `mixed`.

    Args:
        mixed: [R, L, width], with each token's queries, keys and values side by side.
        log_decays: [R, L, value heads], at most 0.
        betas: [R, L, value heads], the strengths of the writes.
        bounds: of packed documents, as `documents` describes them.
    """
    _check_shapes(mixed, log_decays, betas, heads)
    check_bounds(bounds, mixed)
    kernel = delta_rule_kernel(mixed, heads)
    if kernel != "native":
        compute = _in_fla if kernel == "fla-core" else _in_torch
        return compute(mixed, log_decays, betas, heads, bounds)[0]
    inputs = _for_native(mixed, log_decays, betas)
    if not _needs_gradients(*inputs):
        return _in_native(*inputs, heads, bounds)
    output: Tensor = _NativeDeltaRule.apply(*inputs, heads, bounds)
    return output


def continue_delta_rule(
    mixed: Tensor, log_decays: Tensor, betas: Tensor, heads: Heads, states: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Read a prompt or one token for each sequence. Return the outputs and the new states.

    Args:
        states: [R, value heads, K, V] in fp32, or None for zeros. They are not changed.
    """
    _check_shapes(mixed, log_decays, betas, heads)
    shape = heads.state_shape(len(mixed))
    if states is None:
        states = mixed.new_zeros(shape, dtype=sum_dtype(mixed))
    if states.shape != shape or states.device != mixed.device:
        raise ValueError(
            f"the states must be {list(shape)} on {mixed.device}, not {list(states.shape)} on "
            f"{states.device}"
        )
    kernel = delta_rule_kernel(mixed, heads)
    # The faster kernels take no gradient through a state.
    if kernel == "torch" or _needs_gradients(mixed, log_decays, betas, states):
        return _in_torch(mixed, log_decays, betas, heads, None, states)
    if kernel == "fla-core":
        return _in_fla(mixed, log_decays, betas, heads, None, states)
    new_states = torch.empty(shape, dtype=torch.float32)
    inputs = _for_native(mixed, log_decays, betas)
    return _in_native(*inputs, heads, None, (states.float().contiguous(), new_states)), new_states


def delta_rule_kernel(like: Tensor, heads: Heads) -> str:
    """Name what computes the rule for inputs of this dtype and device."""
    if native.serves(like, dtypes=native.PRODUCT_DTYPES):
        return "native"
    if fla_core.may_serve(like) and not _check_fla(like.device, like.dtype, heads):
        return "fla-core"
    return "torch"


def _check_shapes(mixed: Tensor, log_decays: Tensor, betas: Tensor, heads: Heads) -> None:
    if min(heads) < 1 or heads.value_heads % heads.key_heads:
        raise ValueError(f"each key head needs as many value heads, and none may be empty: {heads}")
    gates = (*mixed.shape[:2], heads.value_heads)
    if mixed.shape[2:] != (sum(heads.widths),) or not log_decays.shape == betas.shape == gates:
        given = [list(tensor.shape) for tensor in (mixed, log_decays, betas)]
        raise ValueError(f"the shapes of mixed, log_decays and betas do not fit {heads}: {given}")
    if not mixed.device == log_decays.device == betas.device:
        raise ValueError("mixed, log_decays and betas must be on one device")


def _needs_gradients(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def _in_torch(
    mixed: Tensor,
    log_decays: Tensor,
    betas: Tensor,
    heads: Heads,
    bounds: Tensor | None,
    states: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    dtype = sum_dtype(mixed)
    log_decays = log_decays.to(dtype)
    if bounds is not None:  # a document's first token forgets everything
        is_first = positions_in_documents(bounds, mixed) == 0
        log_decays = log_decays.masked_fill(is_first[..., None], -torch.inf)
    if states is None:
        states = mixed.new_zeros(heads.state_shape(len(mixed)), dtype=dtype)
    inputs = *heads.split(mixed.to(dtype)), log_decays, betas.to(dtype), states.to(dtype)
    with torch.autocast(mixed.device.type, enabled=False):
        output, states = delta_rule_torch.scan(*inputs)
    return output.to(mixed.dtype), states


def _in_fla(
    mixed: Tensor,
    log_decays: Tensor,
    betas: Tensor,
    heads: Heads,
    bounds: Tensor | None,
    states: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The new states are None, unless it is given states."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule

    is_step = states is not None and mixed.shape[1] == 1
    kernel = fused_recurrent_gated_delta_rule if is_step else chunk_gated_delta_rule
    q, k, v, g, beta = as_one_sequence(bounds, *heads.split(mixed), log_decays.float(), betas)
    with on_device_of(mixed):
        output, new_states = kernel(
            q,
            k,
            v,
            g=g,
            beta=beta,
            initial_state=states,
            output_final_state=states is not None,
            use_qk_l2norm_in_kernel=True,
            cu_seqlens=bounds,
        )
    return output.view(*betas.shape, heads.value_size), new_states


@functools.cache
def _check_fla(device: torch.device, dtype: torch.dtype, heads: Heads) -> str | None:
    """Try packed documents with their gradients, and then a prompt and a step."""

    def run(compute: Callable[..., tuple[Tensor, Tensor]]) -> list[Tensor]:
        gates = 2, 80, heads.value_heads
        mixed, grad = noise(device, dtype, (2, 80, sum(heads.widths)), (*gates, heads.value_size))
        rates, strengths, states = noise(device, torch.float32, gates, gates, heads.state_shape(2))
        inputs = [x.requires_grad_() for x in (mixed, -0.1 * rates.abs(), strengths.sigmoid())]
        bounds = torch.tensor([0, 1, 80, 110, 160], dtype=torch.int32, device=device)
        output = compute(*inputs, heads, bounds)[0]
        results = [output, *torch.autograd.grad(output, inputs, grad)]
        for length in (80, 1):
            results += compute(*(x.detach()[:, :length] for x in inputs), heads, None, states)
        return results

    return check_on_first_use(
        "delta rule of fla-core", lambda: run(_in_fla), lambda: run(_in_torch), device, dtype
    )


def _for_native(mixed: Tensor, log_decays: Tensor, betas: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return mixed.contiguous(), log_decays.float().contiguous(), betas.float().contiguous()


def _native_sizes(mixed: Tensor, heads: Heads, bounds: Tensor | None) -> list[native.Argument]:
    return [*native_documents(bounds, mixed), *heads, mixed.dtype == torch.bfloat16]


def _in_native(
    mixed: Tensor,
    log_decays: Tensor,
    betas: Tensor,
    heads: Heads,
    bounds: Tensor | None,
    states: tuple[Tensor, Tensor] | None = None,
    residuals: Tensor | None = None,
) -> Tensor:
    """Return the outputs. It reads the first of any `states`, and fills the other two arguments."""
    first_states, last_states = states or (None, None)
    output = mixed.new_empty(*betas.shape, heads.value_size)
    inputs = *_native_sizes(mixed, heads, bounds), mixed, log_decays, betas, first_states
    native.call("delta_rule", *inputs, output, residuals, last_states)
    return output


class _NativeDeltaRule(torch.autograd.Function):
    """Keeps its inputs and each token's residual v - S' k, and no state."""

    @staticmethod
    def forward(
        ctx: Any,
        mixed: Tensor,
        log_decays: Tensor,
        betas: Tensor,
        heads: Heads,
        bounds: Tensor | None,
    ) -> Tensor:
        residuals = mixed.new_empty(*betas.shape, heads.value_size)
        output = _in_native(mixed, log_decays, betas, heads, bounds, residuals=residuals)
        ctx.sizes = _native_sizes(mixed, heads, bounds)
        ctx.save_for_backward(mixed, log_decays, betas, residuals)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, residuals = ctx.saved_tensors
        grads = [torch.empty_like(tensor) for tensor in inputs]
        tensors = *inputs, residuals, grad.contiguous(), *grads
        native.call("delta_rule_backward", *ctx.sizes, *tensors)
        return *grads, None, None
