"""What each objective asks of the positions in windows of events."""

import logging
from collections.abc import Collection

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from moe_train.data.store import Store
from moe_train.extensions.events.objective import Aim, Events
from moe_train.extensions.events.targets import Target, code_of
from moe_train.objectives.spans import cover
from moe_train.records import Batch

logger = logging.getLogger(__name__)


class NextEvent(Events):
    def aim(self, target: Target, values: Tensor, counted: Tensor) -> Aim:
        return Aim((_places(counted) + 1).clamp_max(counted.shape[1] - 1), _followed(counted))


class FinalValue(Events):
    def check_data(self, part: str, stores: Collection[Store]) -> None:
        super().check_data(part, stores)
        data = self.config.data
        if part == "training" and data.events.split == "time" and not data.val:
            logger.warning(
                "split by time, final_value never trains on a sequence's true end, and can look "
                "up a label that holds for a whole sequence; set data.events.split=sequence"
            )

    def aim(self, target: Target, values: Tensor, counted: Tensor) -> Aim:
        """Aim at the last event, which is not asked for a value that it can see."""
        last = _places(counted).where(counted, 0).amax(1, keepdim=True).expand_as(counted)
        return Aim(last, _followed(counted) if target.place < self.schema.inputs else counted)


class NextOccurrence(Events):
    def aim(self, target: Target, values: Tensor, counted: Tensor) -> Aim:
        settings = self.config.objective
        length = counted.shape[1]
        place = self.schema.place(str(settings.trigger_column))
        column = self.schema.columns[place]
        code = code_of(column, str(settings.trigger_value), "objective.trigger_value")
        triggers = _places(counted).where((values[..., place] == code) & counted, length)
        nearest = pad(triggers[:, 1:], (0, 1), value=length).flip(1).cummin(1).values.flip(1)
        return Aim(nearest.clamp_max(length - 1), _followed(counted) & (nearest < length))


class MaskedEvents(Events):
    def shown(self, batch: Batch, events: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        generators = self.generators(batch, "spans")
        covered, masked, randomised = cover(batch.valid, generators, self.config.objective)
        events = self._random_events(batch).where(randomised[..., None], events)
        features = {"events": events.where(~masked[..., None], 0), "masked": masked}
        # In validation, not where a kept value shows: the baseline would not see it.
        return features, covered if self.step else masked

    def aim(self, target: Target, values: Tensor, counted: Tensor) -> Aim:
        return Aim(_places(counted), counted)

    def _random_events(self, batch: Batch) -> Tensor:
        length = batch.valid.shape[1]
        columns = self.schema.input_columns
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


def _followed(counted: Tensor) -> Tensor:
    return pad(counted[:, 1:], (0, 1))


def _places(like: Tensor) -> Tensor:
    return torch.arange(like.shape[1], device=like.device).expand_as(like)
