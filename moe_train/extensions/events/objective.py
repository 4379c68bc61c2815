"""What the objectives on an event table share. The loss has a part for each target column."""

from collections.abc import Collection, Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, linear
from transformers import PreTrainedModel

from moe_train.data.sampler import spaced_batches
from moe_train.data.store import Store
from moe_train.errors import UserError
from moe_train.extensions.events.baselines import baseline_metrics
from moe_train.extensions.events.embedding import EventEmbedder
from moe_train.extensions.events.schema import Schema
from moe_train.extensions.events.targets import Target, class_metrics, spelt, targets_of
from moe_train.models.readout import hidden_states
from moe_train.objectives.data_check import unscored_part
from moe_train.objectives.objective import Objective, Outcome, Tallies
from moe_train.records import IGNORE, Batch

_FITTING_POSITIONS = 2**22


class Aim(NamedTuple):
    """[R, L] the place of the event whose value a position is to predict, and whether it is."""

    source: Tensor
    scored: Tensor


class Events(Objective):
    cannot_write = "a model of events writes no text; use moe-train predict"

    @cached_property
    def embedder(self) -> EventEmbedder:
        return EventEmbedder(self.backbone)

    @property
    def schema(self) -> Schema:
        return self.embedder.schema

    @cached_property
    def targets(self) -> list[Target]:
        return targets_of(self.schema, self.config.data.events)

    def check_data(self, part: str, stores: Collection[Store]) -> None:
        if (number := unscored_part(self, stores)) is not None:
            raise UserError(
                f"the {part} data gives objective.name={self.config.objective.name} no "
                f"{self.targets[number].column.name} to predict. Its sequences may be too short; "
                "see data.events.sequence and split, data.val_fraction and the objective's settings"
            )

    def shown(self, batch: Batch, events: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        """Return the model's arguments, and [R, L] the events that may be scored."""
        return {"events": events}, batch.valid

    def aim(self, target: Target, values: Tensor, counted: Tensor) -> Aim:
        """Aim each position.

        `values` is [R, L, columns]; `counted` is False for padding and context.
        """
        raise NotImplementedError

    def prepare(self, batch: Batch) -> Batch:
        values = batch.answers["values"]
        features, eligible = self.shown(batch, values[..., : self.schema.inputs])
        counted = eligible & batch.valid & (batch.targets != IGNORE)
        wanted = []
        weights = []
        for target in self.targets:
            source, scored = self.aim(target, values, counted)
            answer = values[..., target.place].gather(1, source)
            weight = (scored & ~answer.isnan()).float()
            wanted.append(answer.where(weight > 0, 0))
            if target.class_weights is not None:
                weight = weight * target.class_weights.to(answer.device)[answer.long()]
            weights.append(weight)
        answers = {"wanted": torch.stack(wanted, 2), "weights": torch.stack(weights, 2)}
        return batch._replace(
            input_ids=self.embedder.ids(features["events"]),
            targets=torch.where(answers["weights"].any(2), 0, IGNORE),
            features=features,
            answers=answers,
        )

    def count(self, batch: Batch) -> Tensor:
        return batch.answers["weights"].double().sum((0, 1))

    def loss(self, model: PreTrainedModel, batch: Batch) -> Outcome:
        hidden = hidden_states(model, batch).flatten(0, 1)
        matrix = model.get_output_embeddings().weight
        wanted, weights = (batch.answers[key].flatten(0, 1) for key in ("wanted", "weights"))
        losses = []
        tallies = {}
        for number, target in enumerate(self.targets):
            answer = wanted[:, number]
            weight = weights[:, number]
            outputs = linear(hidden, matrix[self.schema.outputs(target.place)]).float()
            if target.column.kind == "real":
                losses.append(((outputs[:, 0] - answer).square() * weight).sum())
                continue
            losses.append((cross_entropy(outputs, answer.long(), reduction="none") * weight).sum())
            if not self.step:
                guesses = outputs.argmax(1)
                scored = weight > 0
                classes = outputs.shape[1]
                tallies[f"predicted {number}"] = guesses[scored].bincount(minlength=classes)
                tallies[f"right {number}"] = (guesses == answer)[scored].sum()
        sums = torch.stack(losses)
        weighted = sums * sums.new_tensor([target.weight for target in self.targets])
        return Outcome(weighted, tallies | {"sums": sums.detach()})

    def metrics(self, prefix: str, tallies: Tallies, count: Tensor) -> dict[str, float]:
        metrics = {}
        for number, (column, *_) in enumerate(self.targets):
            if terms := count[number]:
                metrics[f"{prefix}/loss_{column.name}"] = (tallies["sums"][number] / terms).item()
            if terms and (predicted := tallies.get(f"predicted {number}")) is not None:
                metrics |= class_metrics(column, predicted, tallies[f"right {number}"])
        return metrics

    def baselines(self, train: Iterable[Store], val: Iterable[Store]) -> dict[str, float]:
        if not (stores := list(train)):
            return {}
        fitting = self._windows(stores, _FITTING_POSITIONS)
        held = self._windows(list(val), 2**62)
        return baseline_metrics(self.targets, fitting, held)

    def _windows(self, stores: list[Store], most: int) -> Iterator[Batch]:
        length = self.config.data.seq_len
        return map(self.prepare, spaced_batches(stores, length, most // length))

    def spell_out(self, batch: Batch) -> list[list[tuple[str, bool]]]:
        """Return a line for each event."""
        lines = []
        masked = batch.features.get("masked", ~batch.valid)
        for place in range(int(batch.valid.sum())):
            event = batch.features["events"][0, place].tolist()
            seen = zip(self.schema.columns, event, strict=False)
            text = "<mask>" if masked[0, place] else " ".join(spelt(*pair) for pair in seen)
            wanted, weights = (batch.answers[k][0, place].tolist() for k in ("wanted", "weights"))
            scored = zip(self.targets, wanted, weights, strict=True)
            cells = " ".join(spelt(target.column, value) for target, value, w in scored if w)
            lines.append([(text, False), *([(" -> ", False), (cells, True)] if cells else [])])
        return lines
