"""Users' classes, beside those of examples/my_parts.py."""

from functools import cached_property

import torch
from torch.nn.functional import cross_entropy, logsigmoid

import moe_train


class Preference(moe_train.Objective):
    """DPO's loss, preferring each sequence to its own reverse, against a frozen model."""

    def __init__(self, config, backbone, reference, beta=0.5):
        super().__init__(config, backbone)
        self.path, self.beta = reference, beta

    @cached_property
    def reference(self):
        return moe_train.load_model(self.path)

    def prepare(self, batch):
        pairs = batch.map(lambda tensor: tensor.repeat_interleave(2, 0))
        pairs.input_ids[1::2] = batch.input_ids.flip(1)
        return pairs

    def count(self, batch):
        return batch.valid[::2].any(1).sum()

    def loss(self, model, batch):
        with torch.no_grad():
            theirs = self.log_probabilities(self.reference, batch)
        chosen, rejected = (self.log_probabilities(model, batch) - theirs).view(-1, 2).T
        present = batch.valid[::2].any(1)
        margins = self.beta * (chosen - rejected)[present]
        return -logsigmoid(margins).sum(), {"margin": margins.sum()}

    def log_probabilities(self, model, batch):
        losses = cross_entropy(self.logits(model, batch).mT, batch.targets, reduction="none")
        return -losses.mean(1)


class RowNormalised(moe_train.MatrixOptimizer):
    state_keys = ("sum",)

    def direction(self, gradient, state):
        return state["sum"].add_(gradient)

    def transform(self, matrices):
        return matrices / (matrices.norm(dim=2, keepdim=True) + 0.1)


class Diary(moe_train.Callback):
    """Writes down what it is told, and stops the run from its last rank."""

    def __init__(self, stop_at=0):
        self.stop_at, self.steps_seen = stop_at, 0

    def note(self, run, event):
        with (run.dir / f"diary-{run.rank}").open("a") as file:
            print(event, run.step, file=file)

    def on_start(self, run):
        self.note(run, f"start({self.steps_seen})")

    def on_step(self, run, result):
        self.steps_seen += 1
        self.note(run, "step")
        with run.model() as model:
            run.log({"first_logit": model(torch.tensor([[1, 2]])).logits[0, 0, 0]})
        if run.step == self.stop_at and run.rank == run.ranks - 1:
            run.stop("enough")

    def on_evaluation(self, run, metrics):
        self.note(run, f"evaluation({metrics['val/loss'] == run.metrics['val/loss']})")

    def on_save(self, run, checkpoint):
        self.note(run, f"save({(checkpoint / 'manifest.json').exists()})")

    def on_end(self, run):
        self.note(run, "end")

    def state(self):
        return {"seen": self.steps_seen}

    def restore(self, state):
        self.steps_seen = state["seen"]


class Unsaveable(moe_train.Callback):
    def state(self):
        return {"weights": torch.ones(2)}


class LooseExperts(moe_train.Experts):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.shared = torch.nn.Linear(2, 2)


class PerToken(moe_train.BalanceLoss):
    def total(self, routing):
        return routing.logits.sum(1)


class Unreduced(moe_train.Objective):
    def loss(self, model, batch):
        return self.logits(model, batch).sum(2)


class Counting(torch.optim.SGD):
    def step(self):
        self.param_groups[0]["calls"] = self.param_groups[0].get("calls", 0) + 1
        super().step()


class Averaged(moe_train.Objective):
    def loss(self, model, batch):
        return self.logits(model, batch).square().mean()


class Uncounted(Averaged):
    def count(self, batch):
        return 1


class WithHead(moe_train.Objective):
    def __init__(self, config, backbone):
        super().__init__(config, backbone)
        self.head = torch.nn.Linear(backbone.vocab_size, 1)

    def loss(self, model, batch):
        return self.head(self.logits(model, batch)).square().sum()
