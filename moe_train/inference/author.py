"""A model that is opened to write text, for `generate` and `chat`."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice

import torch

from moe_train.config.fields import OffloadChoice, Precision
from moe_train.config.tree import Tree
from moe_train.data.chat.template import with_template
from moe_train.data.corpus import check_renaming, unmatched_name
from moe_train.data.readers.questions import Question
from moe_train.data.sources import TextSource
from moe_train.inference.data import RunData
from moe_train.inference.interventions import Scorer, apply_budget, check_budget
from moe_train.inference.loaded_source import LoadedSource
from moe_train.inference.options import Drawing, check_unicode, reading_settings
from moe_train.inference.runner import Runner, running
from moe_train.inference.settings import batching_for, settings_for, with_plain_loss
from moe_train.inference.steering import Steering
from moe_train.loading.source import ModelSource
from moe_train.models.generation import Sampling
from moe_train.objectives.factory import make_objective
from moe_train.objectives.writer import writer_of
from moe_train.sampling.rows import RowEncoder, read_questions


class Author:
    """Everything but the weights, so that a mistake is refused before those are read."""

    def __init__(
        self,
        source: ModelSource,
        drawing: Drawing,
        data: Tree,
        steering: Steering,
        budget: float | None,
        dtype: Precision | None,
        offload: OffloadChoice,
    ) -> None:
        """`data` has the keys of the `data` section that the user has set."""
        self.source = source
        self.drawing = drawing
        self.steering = steering
        self.budget = budget
        tokenizer = source.tokenizer()
        self.config = with_plain_loss(settings_for(source, dtype, offload))
        self._objective = make_objective(self.config, source.config)
        self.writer = writer_of(self._objective)
        self.data = reading_settings(self.config.data, data)
        self._given_renaming = data.get("rename") or {}  # a run's own was for other files
        self.tokenizer = with_template(tokenizer, self.data)
        self._run_data = RunData(source)
        if budget is not None:
            check_budget(budget, self.config, self._run_data)
        steering.check(source)

    def questions(
        self, sources: Sequence[TextSource], limit: int | None = None
    ) -> Iterator[Question]:
        """Yield the sources' first rows, and then refuse a renaming that none of theirs has."""
        renaming = self._given_renaming
        renamed: set[str] = set()
        questions = chain.from_iterable(read_questions(source, renamed) for source in sources)
        yield from islice(questions, limit)
        while unmatched_name(renaming, renamed) and next(questions, None):
            pass  # a row beyond the limit may have that name
        check_renaming((source._replace(renaming=renaming) for source in sources), renamed)

    def encoder(self, chat: bool | None, system: str | None) -> RowEncoder:
        check_unicode(system or "", "the system prompt")
        return RowEncoder(
            self.tokenizer,
            self.source.config,
            self.writer,
            keep_special_tokens=self.data.keep_special_tokens,
            chat=chat,
            system=system,
        )

    def settings(self) -> Tree:
        """Return what decides the samples of a given row, as JSON. `model` is a digest."""
        return {
            **self.drawing._asdict(),
            **self.steering.settings(),
            "budget": None if self.budget is None else float(self.budget),
            "dtype": self.config.train.precision,
            "model": _model_digest(self.source),
        }

    @contextmanager
    def loaded(self) -> Iterator[tuple[Runner, Sampling]]:
        """Read the weights, and route as was asked."""
        with (
            running(self.source, self.config, packed=self.budget is not None) as runner,
            self.steering.applied(runner.model),
        ):
            if self.budget is not None:
                batching = batching_for(self.source, self.config, runner.device)
                apply_budget(self.budget, Scorer(runner, self._objective, batching), self._run_data)
            yield runner, Sampling(device=runner.device, **self.drawing._asdict())


def _model_digest(source: ModelSource) -> str:
    stated = [source.stated_settings(), source.generation().get("eos_token_id")]
    digest = hashlib.sha256(json.dumps(stated, sort_keys=True, default=str).encode())
    if not isinstance(source, LoadedSource):
        digest.update(source.identity().encode())
        return digest.hexdigest()
    digest.update(source.name.encode())  # which stands for any offloaded weights
    for tensor in source.model.state_dict().values():
        digest.update(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()
