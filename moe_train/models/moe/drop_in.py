"""`moe_train.MoE`, the layer for a model of the user's own."""

from typing import Any

import torch
from torch import Tensor

from moe_train.arguments import type_checked
from moe_train.config.validation import validate
from moe_train.errors import UserError
from moe_train.models.held_weights import gathered_shape
from moe_train.models.moe.layer import Mixture
from moe_train.routing.context import Decision, Tokens


class MoE(Mixture):
    """A Mixture-of-Experts feed-forward layer, [..., d] -> [..., d], with the batch first.

    Args:
        expert_size: the inner width of an expert. By default `hidden_size`.
        init_std: the standard deviation of the routers' and the experts' initial weights.
        settings: other keys of the config's `model.moe`, such as `router` or `shared_experts`.
    """

    @type_checked
    def __init__(
        self,
        hidden_size: int,
        experts: int | None = None,
        top_k: int | None = None,
        expert_size: int | None = None,
        *,
        init_std: float = 0.02,
        **settings: Any,
    ) -> None:
        if experts == 0 or settings.keys() & {"layers", "dense_layers"}:
            raise UserError(
                "MoE is one layer, of at least one expert; your model says where it goes"
            )
        if experts is not None or not settings.get("groups"):  # which add up to it
            settings["experts"] = experts or 8
        settings |= {"top_k": top_k, "expert_size": expert_size}
        sizes = {"hidden_size": hidden_size, "head_size": 2, "init_std": init_std}
        super().__init__(hidden_size, validate({"model": {**sizes, "moe": settings}}).model.moe)
        self.init_std = init_std
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        if any(gathered_shape(p) != p.shape for p in self.parameters()):
            raise UserError("build MoE outside deepspeed.zero.Init; deepspeed.initialize shards it")
        for router in self.routers:
            if (weight := getattr(router, "weight", None)) is not None:
                weight.normal_(std=self.init_std)
        given = self.stack.initial_values()
        for name, stack in self.stack.stacks().items():
            if name in given:
                stack.copy_(given[name])
            else:
                stack.normal_(std=self.init_std)

    def forward(self, hidden: Tensor, input_ids: Tensor | None = None) -> Tensor:
        """Mix the experts. Only the `hash` router needs `input_ids`, outside `train_step`."""
        if hidden.shape[-1:] != (self.hidden_size,):
            raise ValueError(f"MoE takes [..., {self.hidden_size}]; got {list(hidden.shape)}")
        flat = hidden.reshape(-1, self.hidden_size)
        return self.mix(flat, self._tokens_of(hidden, input_ids)).view(hidden.shape)

    def note(self, group: int, decision: Decision) -> None:
        decision = decision.for_all_copies()
        for context in self.contexts:  # a model may call one layer several times
            context.note(group, decision, further=True)

    def _tokens_of(self, hidden: Tensor, ids: Tensor | None) -> Tokens:
        shape = hidden.shape[:-1]
        given = self.tokens
        batch = self.batch_shape
        if given is not None:
            if shape in (batch, (batch.numel(),)):
                return given
            if shape[:1] != batch[:1]:
                raise ValueError(
                    f"the batch is {list(batch)}, but MoE got {list(hidden.shape)}; give it "
                    "the sequences along the first dimension, or all their tokens in order"
                )
        rows = shape[0] if len(shape) > 1 or given is not None else 1
        tokens = Tokens.unknown(rows, shape.numel() // max(1, rows), hidden.device)
        if ids is not None:
            tokens = tokens._replace(ids=ids.flatten(), has_ids=True)
        return tokens._replace(first_row=None if given is None else given.first_row)
