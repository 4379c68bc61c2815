"""Keeps the best completion of each row, as data for supervised fine-tuning."""

import filecmp
import logging
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from moe_train.data.readers.chat_rows import OPTIONS
from moe_train.data.readers.conversation import Conversation
from moe_train.errors import UserError
from moe_train.files import drafted_file, writing
from moe_train.inference.completions_file import COMPLETIONS, CUT_OFF, REWARDS, json_line
from moe_train.sampling.rows import PromptRow

logger = logging.getLogger(__name__)


class _NoneToKeep(Exception):
    """A row without a completion to learn from. The message follows a count of such rows."""


def write_best(
    path: Path,
    completed: Iterable[tuple[PromptRow, dict[str, Any]]],
    min_reward: float | None,
    variables: dict[str, Any],
) -> int:
    """Write the file whole, from each row and its line of completions, and count its rows.

    `variables` are those that the chat template was given for every row.
    """
    kept = 0
    left_out: Counter[str] = Counter()
    with writing(path), drafted_file(path) as draft:
        with draft.open("wb") as file:
            for row, record in completed:
                try:
                    completion = _best(row, record, min_reward)
                except _NoneToKeep as reason:
                    left_out[str(reason)] += 1
                else:
                    file.write(json_line(_example(row, completion, variables)))
                    kept += 1
        if path.exists() and not filecmp.cmp(draft, path, shallow=False):
            raise already_there(path)
        if path.exists() or not kept:
            draft.unlink()
    for reason_text, count in left_out.items():
        logger.warning("%s leaves out %s row(s) %s", path, f"{count:,}", reason_text)
    return kept


def already_there(path: Path) -> UserError:
    return UserError(
        f"{path} exists, and is not this job's choice; give another --best, or delete it"
    )


def _best(row: PromptRow, record: dict[str, Any], min_reward: float | None) -> str:
    """Return the first of the completions with the highest reward, of those fit to be learnt."""
    samples = zip(record[COMPLETIONS], record[REWARDS], record[CUT_OFF], strict=True)
    # An answer that was cut off would teach the model to stop in mid-sentence.
    whole = [
        (text, reward)
        for text, reward, is_cut_off in samples
        if text.strip() and not (is_cut_off and row.is_chat)
    ]
    if not whole:
        raise _NoneToKeep("whose completions are all empty, or cut off by --max-new-tokens")
    scored = [(text, reward) for text, reward in whole if reward is not None]
    if not scored:
        raise _NoneToKeep("to which the reward does not apply")
    text, reward = max(scored, key=lambda sample: sample[1])
    if min_reward is None and reward <= 0:
        raise _NoneToKeep("with no reward above 0; --min-reward sets another bar")
    if min_reward is not None and reward < min_reward:
        raise _NoneToKeep(f"with no reward of {min_reward:g} or more")
    return str(text)


def _example(row: PromptRow, completion: str, variables: dict[str, Any]) -> dict[str, Any]:
    """Return a row that training encodes as this one was prompted."""
    asked = row.asked
    if not isinstance(asked, Conversation):
        return {"text": f"{asked}{completion}"}
    context = [
        turn | {"train": False} if turn["role"] == "assistant" else turn for turn in asked.messages
    ]
    example = {
        "messages": [*context, {"role": "assistant", "content": completion}],
        "tools": asked.tools,
        OPTIONS: variables | asked.options,
    }
    return {name: cell for name, cell in example.items() if cell}
