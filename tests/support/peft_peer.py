"""A LoRA job of ours in stock transformers and peft, from the same adapters and on its batches."""

import time
from unittest.mock import patch

import peft
import torch
from torch.nn.functional import cross_entropy
from torch.optim.optimizer import register_optimizer_step_pre_hook
from transformers import AutoModelForCausalLM

import moe_train
from moe_train.data.sampler import validation_batches
from moe_train.engines.distributed.ranks import Ranks
from moe_train.models.finetune.lora import add_adapters, peft_names, to_peft
from moe_train.models.hf.layer import adopt_layers
from moe_train.models.initial_weights import initialize, whole_shards
from moe_train.optim.schedules import learning_rate
from moe_train.records import DTYPES
from moe_train.training.batches import CorpusBatches
from moe_train.training.build import build_parts
from moe_train.training.plan import resolve
from moe_train.training.request import read_request
from moe_train.training.trainer import Trainer


def watched_run(*overrides):
    """A run, its own model, and the trained weights and their gradients before the last update."""
    trainers, weights, gradients = [], {}, {}
    train = Trainer.train

    def note(*_):
        for name, parameter in trainers[0].engine.model.named_parameters() if trainers else ():
            if parameter.requires_grad:
                weights[name] = parameter.detach().clone()
                gradients[name] = parameter.grad.clone()

    with (
        patch.object(Trainer, "train", lambda own: trainers.append(own) or train(own)),
        register_optimizer_step_pre_hook(note),
    ):
        run = moe_train.train(None, *overrides)
    return run, trainers[0].engine.model, weights, gradients


class Peer:
    def __init__(self, *overrides, experts="eager", base=None):
        """`base` is the transformers model, if it is not to be loaded from `model.pretrained`."""
        self.plan = resolve(read_request(None, overrides))
        self.config = self.plan.config
        self.batches = CorpusBatches(self.plan.workload, self.plan.corpus.train)
        parts = build_parts(self.plan, Ranks(torch.device("cpu")))
        ours = parts.model
        start = {n: torch.empty(p.shape) for n, p in ours.named_parameters() if p.requires_grad}
        initialize(ours, whole_shards(start.items()), self.config, parts.weights.tensor)
        plain = self.plan.source.skeleton()
        adopt_layers(plain)
        adapters = add_adapters(plain, self.config.train.lora)
        self._names = peft_names(adapters)

        base = base or AutoModelForCausalLM.from_pretrained(
            self.config.model.pretrained,
            dtype=DTYPES[self.config.train.precision],
            experts_implementation=experts,
        )
        lora = self.config.train.lora
        settings = peft.LoraConfig(
            r=lora.rank,
            lora_alpha=lora.alpha,
            target_modules=[n.removesuffix(".weight") for n in adapters if n.endswith(".weight")],
            target_parameters=[n for n in adapters if not n.endswith(".weight")],
        )
        self.model = peft.get_peft_model(base, settings).base_model.model.train()
        self.trained = {n: p for n, p in self.model.named_parameters() if p.requires_grad}
        self.take(start)

    def take(self, weights):
        """Give the adapters the values of ours."""
        weights = self.as_peft(weights)
        assert self.trained.keys() == weights.keys()
        for name, parameter in self.trained.items():
            parameter.data.copy_(weights[name])

    def as_peft(self, tensors):
        """Ours, such as the adapters' gradients, under peft's names and in its shapes."""
        return {self._names[name]: to_peft(name, x) for name, x in tensors.items()}

    def summed_loss(self, batch):
        inputs = {"input_ids": batch.input_ids, "position_ids": batch.position_ids}
        logits = self.model(**inputs, use_cache=False).logits.flatten(0, 1).float()
        return cross_entropy(logits, batch.targets.flatten(), reduction="sum")

    def backward(self, step):
        """Add that step's gradients to the parameters', and return its loss."""
        batches = self.batches.read(step, 0)
        total = 0.0
        for batch in batches:
            loss = self.summed_loss(batch) / _labels(batches)
            loss.backward()
            total += loss.item()
        return total

    def steps(self):
        """Yields each one's loss and seconds, while the parameters have their gradients."""
        optim, weights = self.config.optim, list(self.trained.values())
        optimizer = torch.optim.AdamW(
            weights, betas=optim.betas, eps=optim.eps, weight_decay=optim.weight_decay, fused=True
        )
        for step in range(1, self.plan.steps + 1):
            began = time.perf_counter()
            optimizer.zero_grad()
            optimizer.param_groups[0]["lr"] = learning_rate(optim, step, self.plan.steps)
            total = self.backward(step)
            torch.nn.utils.clip_grad_norm_(weights, self.config.train.clip or torch.inf)
            optimizer.step()
            yield total, time.perf_counter() - began

    @torch.no_grad()
    def validation_loss(self):
        stores, length = self.plan.corpus.val.values(), self.config.data.seq_len
        batches = [
            b for s in stores for b in validation_batches(s, length, self.plan.workload.batching, 0)
        ]
        return sum(self.summed_loss(batch).item() for batch in batches) / _labels(batches)


def _labels(batches):
    return sum(int((batch.targets >= 0).sum()) for batch in batches)
