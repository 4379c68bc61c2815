"""Every objective on an event table. The loss has a part for each target column."""

import logging
import math
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, linear
from transformers import PreTrainedModel

from moe_train.data.events.schema import Schema
from moe_train.data.sampler import spaced_batches
from moe_train.data.store import Store
from moe_train.models.readout import hidden_states
from moe_train.models.transformer.embedding import event_ids
from moe_train.objectives.events import targets as event_targets
from moe_train.objectives.events.baselines import baseline_metrics
from moe_train.objectives.events.columns import Target, class_metrics, code_of, targets_of
from moe_train.objectives.objective import Objective, Outcome, Tallies
from moe_train.objectives.spans import cover
from moe_train.records import IGNORE, Batch

logger = logging.getLogger(__name__)

_FITTING_POSITIONS = 2**22


class Events(Objective):
    has_perplexity = False

    @property
    def chance(self) -> float:
        return math.inf  # a real's squared error has no bound

    @property
    def cannot_write(self) -> str | None:
        return "a model of events writes no text; use moe-train predict"

    @cached_property
    def schema(self) -> Schema:
        return Schema.model_validate(self.backbone.events)

    @cached_property
    def targets(self) -> list[Target]:
        return targets_of(self.schema, self.config.data.events)

    def check(self, part: str, stores: Collection[Store]) -> None:
        super().check(part, stores)
        if (
            part == "training"
            and self.config.objective.name == "final_value"
            and self.config.data.events.split == "time"
            and not self.config.data.val
        ):
            logger.warning(
                "split by time, final_value never trains on a sequence's true end, and can look "
                "up a label that holds for a whole sequence; set data.events.split=sequence"
            )

    def _why_unscored(self, part: int) -> str:
        return (
            f"no {self.targets[part].column.name} to predict. Its sequences may be too short; see "
            "data.events.sequence and split, data.val_fraction and the objective's settings"
        )

    def prepare(self, batch: Batch) -> Batch:
        values, counted = batch.answers["values"], batch.valid & (batch.targets != IGNORE)
        features = {"events": values[..., : self.schema.inputs]}
        if self.config.objective.name == "masked":
            covered, masked, randomised = cover(
                batch.valid, self.generators(batch, "spans"), self.config.objective
            )
            shown = self._random_events(batch).where(randomised[..., None], features["events"])
            features = {"events": shown.where(~masked[..., None], 0), "masked": masked}
            # In validation, not where a kept value shows: the baseline would not see it.
            counted &= covered if self.step else masked
        wanted, weights = [], []
        for target in self.targets:
            source, scored = self._aim(target, values, counted)
            own = values[..., target.place].gather(1, source)
            weight = (scored & ~own.isnan()).float()
            wanted.append(own.where(weight > 0, 0))
            weights.append(
                weight
                if target.class_weights is None
                else weight * target.class_weights.to(own.device)[own.long()]
            )
        answers = {"wanted": torch.stack(wanted, 2), "weights": torch.stack(weights, 2)}
        return batch._replace(
            input_ids=event_ids(self.schema, features["events"]),
            targets=torch.where(answers["weights"].any(2), 0, IGNORE),
            features=features,
            answers=answers,
        )

    def count(self, batch: Batch) -> Tensor:
        return batch.answers["weights"].double().sum((0, 1))

    def run(self, model: PreTrainedModel, batch: Batch) -> Outcome:
        hidden = hidden_states(model, batch).flatten(0, 1)
        matrix = model.get_output_embeddings().weight
        wanted, weights = (
            batch.answers[key].flatten(0, 1).unbind(1) for key in ("wanted", "weights")
        )
        losses, tallies = [], {"counts": self.count(batch)}
        for number, (target, own, weight) in enumerate(
            zip(self.targets, wanted, weights, strict=True)
        ):
            outputs = linear(hidden, matrix[self.schema.outputs(target.place)]).float()
            if target.column.kind == "real":
                losses.append(((outputs[:, 0] - own).square() * weight).sum())
                continue
            losses.append((cross_entropy(outputs, own.long(), reduction="none") * weight).sum())
            if not self.step:
                guesses, scored = outputs.argmax(1), weight > 0
                tallies[f"predicted {number}"] = guesses[scored].bincount(
                    minlength=outputs.shape[1]
                )
                tallies[f"right {number}"] = (guesses == own)[scored].sum()
        sums = torch.stack(losses)
        return Outcome(
            sums * sums.new_tensor([t.weight for t in self.targets]),
            tallies | {"sums": sums.detach()},
        )

    def metrics(self, prefix: str, tallies: Tallies) -> dict[str, float]:
        metrics = {}
        for number, (column, *_) in enumerate(self.targets):
            if count := tallies["counts"][number]:
                metrics[f"{prefix}/loss_{column.name}"] = (tallies["sums"][number] / count).item()
            if count and (predicted := tallies.get(f"predicted {number}")) is not None:
                metrics |= class_metrics(column, predicted, tallies[f"right {number}"])
        return metrics

    def baselines(self, train: Iterable[Store], val: Iterable[Store]) -> dict[str, float]:
        if not (stores := list(train)):
            return {}
        fitting, held = self._windows(stores, _FITTING_POSITIONS), self._windows(list(val), 2**62)
        return baseline_metrics(self.targets, fitting, held)

    def _windows(self, stores: list[Store], most: int) -> Iterator[Batch]:
        length = self.config.data.seq_len
        return map(self.prepare, spaced_batches(stores, length, most // length))

    def _aim(self, target: Target, values: Tensor, counted: Tensor) -> event_targets.Aim:
        settings = self.config.objective
        if settings.name == "final_value":
            return event_targets.last_event(counted, visible=target.place < self.schema.inputs)
        if settings.name == "next_occurrence":
            place = self.schema.place(str(settings.trigger_column))
            code = code_of(
                self.schema.columns[place], str(settings.trigger_value), "objective.trigger_value"
            )
            return event_targets.next_occurrence(counted, values[..., place] == code)
        if settings.name == "masked":
            return event_targets.same_event(counted)
        return event_targets.next_event(counted)

    def _random_events(self, batch: Batch) -> Tensor:
        length, columns = batch.valid.shape[1], self.schema.columns[: self.schema.inputs]
        drawn = [
            [
                rng.normal(size=length)
                if c.kind == "real"
                else rng.integers(len(c.spellings), size=length)
                for c in columns
            ]
            for rng in self.generators(batch, "events")
        ]
        return torch.from_numpy(np.array(drawn, np.float32)).mT.to(batch.valid.device)
