"""From rows to completed texts. Every command, and the trainer, samples through `complete`."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from typing import NamedTuple

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from moe_train.engines.distributed.ranks import Ranks
from moe_train.models.generation import Sampling
from moe_train.objectives.writer import WindowWriter, Writer
from moe_train.sampling.records import Completion, Prompt
from moe_train.sampling.rows import Attempt, PromptRow
from moe_train.sampling.sampler import OnToken, end_ids, sample
from moe_train.seeds import derive_seed


class Completed(NamedTuple):
    """A row with its samples, in the order of their numbers."""

    row: PromptRow
    texts: list[str]  # without special tokens
    completions: list[Completion]

    @property
    def cut_off(self) -> list[bool]:
        """Whether each sample ran out of tokens."""
        return [completion.end == "length" for completion in self.completions]

    def attempts(self) -> list[Attempt]:
        ids = (completion.ids for completion in self.completions)
        return list(map(self.row.attempt, self.texts, ids, self.cut_off))


def complete(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    rows: Iterable[PromptRow],
    sampling: Sampling,
    *,
    samples: int = 1,
    writer: Writer | None = None,
    stop: Callable[[list[int]], bool] | None = None,
    slots: int | None = None,
    on_token: OnToken | None = None,
    ranks: Ranks | None = None,
) -> Generator[Completed, None, None]:
    """Yield each row with its completions, in the rows' order, reading only a little ahead.

    The rows' numbers must differ. A text ends at the model's and the chat template's end tokens,
    unless `sampling` has its own, and once `stop` holds for its tokens. `slots`, `on_token`
    and `ranks` are as for `sample`.
    """
    writer = writer or Writer()
    waiting: deque[PromptRow] = deque()
    ended: dict[int, list[Completion]] = {}

    def prompts() -> Iterator[Prompt]:
        for row in rows:
            waiting.append(row)
            ended[row.number] = []
            yield Prompt(row.number, row.ids, samples, stop=stop)

    if isinstance(writer, WindowWriter):
        completions = _in_windows(writer, model, prompts(), sampling)
    else:
        stop_ids = sampling.stop_ids or end_ids(model, tokenizer, bool(tokenizer.chat_template))
        sampling = sampling._replace(stop_ids=stop_ids)
        completions = sample(
            model, prompts(), sampling, slots=slots, on_token=on_token, ranks=ranks
        )
    with closing(completions):
        for completion in completions:
            ended[completion.row].append(completion)
            while waiting and len(ended[waiting[0].number]) == samples:
                row = waiting.popleft()
                in_order = sorted(ended.pop(row.number), key=lambda each: each.number)
                texts = [_text_of(each, row, tokenizer, writer) for each in in_order]
                yield Completed(row, texts, in_order)


def _in_windows(
    writer: WindowWriter, model: PreTrainedModel, prompts: Iterable[Prompt], sampling: Sampling
) -> Generator[Completion, None, None]:
    for prompt in prompts:
        for number in range(prompt.samples):
            seeded = sampling._replace(seed=derive_seed(sampling.seed, prompt.row, number))
            ids = writer.write(model, prompt.ids, seeded)
            yield Completion(prompt.row, number, ids, "length")


def _text_of(
    completion: Completion, row: PromptRow, tokenizer: PreTrainedTokenizerBase, writer: Writer
) -> str:
    ids = completion.ids[:-1] if completion.end == "token" else completion.ids
    if row.is_chat:
        return writer.text_of(tokenizer, ids)
    # Decoded together, since a tokenizer may drop the space that begins a text.
    whole = writer.text_of(tokenizer, [*row.ids, *ids])
    return whole[len(writer.text_of(tokenizer, row.ids)) :]
