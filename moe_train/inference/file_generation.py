"""`moe_train.generate_file`: from a file of prompts to a file of completions."""

import hashlib
import logging
import pickle
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import closing
from fnmatch import fnmatch
from itertools import islice
from pathlib import Path
from statistics import StatisticsError, fmean
from typing import IO, Any, NamedTuple

from transformers import PreTrainedTokenizerBase

from moe_train.arguments import PathName, type_checked
from moe_train.config.data import SourceConfig
from moe_train.config.fields import OffloadChoice, Precision
from moe_train.data.given_rows import GivenData, as_locations
from moe_train.data.locations import anchored_location
from moe_train.data.readers.formats import DATA_SUFFIXES
from moe_train.data.sources import find_source
from moe_train.errors import UserError
from moe_train.files import user_path, writing
from moe_train.inference.author import Author
from moe_train.inference.best_rows import already_there, write_best
from moe_train.inference.completions_file import (
    COMPLETIONS,
    CUT_OFF,
    REWARDS,
    CompletionsFile,
    check_record,
    json_line,
    open_completions,
)
from moe_train.inference.loaded_source import AnyModel, open_model
from moe_train.inference.options import FILE_KEYS, Drawing, check_samples, data_overrides
from moe_train.inference.steering import Ablations, Biases, Steering
from moe_train.progress import row_progress
from moe_train.sampling.rewards.reward import Reward, RewardFunction
from moe_train.sampling.rows import PromptRow
from moe_train.sampling.texts import Completed, complete

logger = logging.getLogger(__name__)

# Sequences that are sampled together. A matmul's last bits depend on its batch, so a job that goes
# on samples the block that it was in from its start, and so forms the batches that it would have.
_BLOCK_SEQUENCES = {"cpu": 512, "cuda": 4096}


class Generated(NamedTuple):
    out: Path
    rows: int
    mean_reward: float | None = None  # over the completions that the reward applies to
    kept: int | None = None  # rows in the file of the best


@type_checked
def generate_file(
    run: AnyModel,
    prompts: "GivenData",
    out: PathName,
    *overrides: str,
    samples: int = 1,
    max_new_tokens: int = 128,
    min_new_tokens: int = 0,
    temperature: float = 0.8,
    top_p: float = 0.95,
    seed: int = 0,
    chat: bool | None = None,
    system: str | None = None,
    reward: str | RewardFunction | None = None,
    best: PathName | None = None,
    min_reward: float | None = None,
    budget: float | None = None,
    experts_per_token: int | None = None,
    ablate: Ablations | None = None,
    steer: Biases | None = None,
    revision: str | None = None,
    dtype: Precision | None = None,
    offload: OffloadChoice = "auto",
    tokenizer: PreTrainedTokenizerBase | None = None,
) -> Generated:
    """Write each row back with its `completions`, as `moe-train generate --prompts` does.

    Called again, it goes on where it was. The arguments that are not listed are `generate`'s.

    Args:
        prompts: a file, folder, glob, hub dataset or `Dataset`, a list of them, or a list of rows.
        out: the JSON Lines to write.
        overrides: how to read the rows, such as `data.rename.query=prompt`.
        chat: whether a string is a user's turn. By default a `prompt` is one if the model has a
            chat template, and a `text` is not.
        system: the system prompt of each row that has none.
        reward: a reward function or its name, which adds `rewards` and `cut_off` to each row.
        best: a file for the best completion of each row, as data for `train`.
        min_reward: the least reward that `best` takes. By default, any above 0.
    """
    drawing = Drawing(max_new_tokens, min_new_tokens, temperature, top_p, seed).checked()
    check_samples(samples, temperature, reward, best, min_reward)
    data = data_overrides(overrides, FILE_KEYS)
    locations = as_locations(prompts, "prompts")
    if not locations:
        raise UserError("prompts is empty; give some rows")
    out_path = _output_path(out, locations)
    best_path = None if best is None else _output_path(best, locations)
    if best_path and best_path.resolve() == out_path.resolve():
        raise UserError("--out and --best are the same file; give each its own")
    scorer = None if reward is None else Reward(reward)
    added = (COMPLETIONS, REWARDS, CUT_OFF) if scorer else (COMPLETIONS,)

    steering = Steering(experts_per_token, ablate, steer)
    source = open_model(run, revision, tokenizer)
    author = Author(source, drawing, data, steering, budget, dtype, offload)
    encoder = author.encoder(chat, system)
    text_source = find_source(SourceConfig(path=locations), author.data)

    with writing(out_path):
        for path in filter(None, (out_path, best_path)):
            path.parent.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryFile(dir=out_path.parent)  # noqa: SIM115
    with scratch:
        encoded = encoder.rows(author.questions([text_source]))
        checked = _checked(encoded, added, scorer, best_path is not None)
        with writing(out_path):
            rows = _StoredRows(checked, scratch)
        if not rows.count:
            raise UserError(f"{text_source.label} holds no rows")
        encoder.warn_of_remarks(text_source.label)
        job = author.settings() | {
            "samples": int(samples),
            "system": system,
            "reward": scorer and scorer.name,
            "rows": rows.digest,
        }
        with open_completions(out_path, added) as file:
            done = file.begin(job, iter(rows))
            if done < rows.count:
                if best_path and best_path.exists():
                    raise already_there(best_path)
                _sample_rest(author, rows, done, int(samples), scorer, file)
            else:
                logger.info("%s has all its rows already", out_path)
            mean_reward = _mean_reward(file) if scorer else None
            completed = zip(rows, file.records(), strict=True)
            variables = author.data.chat_template_kwargs
            kept = write_best(best_path, completed, min_reward, variables) if best_path else None
    return Generated(out_path, rows.count, mean_reward, kept)


class _StoredRows:
    """All the rows, encoded, in a scratch file. So no later change to the input reaches the job."""

    def __init__(self, rows: Iterable[PromptRow], scratch: IO[bytes]) -> None:
        self._scratch = scratch
        self.count = 0
        digest = hashlib.sha256()
        with row_progress("reading prompts", None) as advance:
            for row in rows:
                pickle.dump(row, scratch)
                digest.update(json_line({"row": row.record, "ids": row.ids, "other": row.columns}))
                self.count += 1
                advance(1)
        scratch.flush()
        self.digest = digest.hexdigest()

    def __iter__(self) -> Iterator[PromptRow]:
        self._scratch.seek(0)
        for _ in range(self.count):
            yield pickle.load(self._scratch)


def _output_path(name: PathName, locations: list[str]) -> Path:
    path = user_path(name)
    if path.exists() and not path.is_file():
        raise UserError(f"{path} is a folder, a pipe or a device; give the name of a file")
    if path.suffix.lower() in {*DATA_SUFFIXES} - {".jsonl", ".ndjson"}:
        raise UserError(f"{path} would be written as JSON Lines; end its name with .jsonl")
    for location in locations:
        is_inside = path.resolve().is_relative_to(user_path(location).resolve())
        if is_inside or fnmatch(str(path.absolute()), anchored_location(location)):
            raise UserError(f"{path} would be among the prompts, {location}; write it elsewhere")
    return path


def _checked(
    rows: Iterable[PromptRow], added: tuple[str, ...], reward: Reward | None, keeps_best: bool
) -> Iterator[PromptRow]:
    for row in rows:
        check_record(row, added)
        if reward:
            reward.check([row.attempt()])
        if keeps_best and isinstance(row.asked, list):
            raise UserError(f"{row.place}: --best needs a prompt's text, not its input_ids")
        yield row


def _sample_rest(
    author: Author,
    rows: _StoredRows,
    done: int,
    samples: int,
    reward: Reward | None,
    file: CompletionsFile,
) -> None:
    """Add the rows from number `done` on to the file."""
    if done:
        logger.info("%s has %s of %s rows; going on", file.path, f"{done:,}", f"{rows.count:,}")
    cut_off = 0
    with (
        author.loaded() as (runner, sampling),
        runner.computing(),
        row_progress("generating", rows.count, done) as advance,
    ):
        block_rows = max(1, _BLOCK_SEQUENCES[runner.device.type] // samples)
        remaining = islice(rows, done - done % block_rows, None)
        while block := list(islice(remaining, block_rows)):
            texts = complete(
                runner.model,
                author.tokenizer,
                block,
                sampling,
                samples=samples,
                writer=author.writer,
            )
            with closing(texts):
                for completed in texts:
                    if completed.row.number >= done:
                        file.add(completed.row, _added_columns(completed, reward))
                        cut_off += sum(completed.cut_off) if completed.row.is_chat else 0
                        advance(1)
            file.flush_to_disk()
    if cut_off:
        logger.warning("%s answer(s) were cut off; --max-new-tokens allows more", f"{cut_off:,}")


def _added_columns(completed: Completed, reward: Reward | None) -> dict[str, Any]:
    if reward is None:
        return {COMPLETIONS: completed.texts}
    rewards = reward.score(completed.attempts()).rewards
    return {COMPLETIONS: completed.texts, REWARDS: rewards, CUT_OFF: completed.cut_off}


def _mean_reward(file: CompletionsFile) -> float | None:
    rewards = (x for record in file.records() for x in record[REWARDS] if x is not None)
    try:
        return fmean(rewards)
    except StatisticsError:  # the reward applied to no row
        return None
