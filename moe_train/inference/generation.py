"""`moe_train.generate`: a model's continuation of a prompt."""

import math

from transformers import PreTrainedTokenizerBase

from moe_train.arguments import type_checked
from moe_train.config.fields import OffloadChoice, Precision
from moe_train.data.chat.encoder import ChatEncoder
from moe_train.data.readers.chat_rows import Conversation
from moe_train.errors import UserError, first_that_holds
from moe_train.inference.data import RunData
from moe_train.inference.interventions import Scorer, apply_budget, check_budget
from moe_train.inference.loaded_source import AnyModel, open_model
from moe_train.inference.runner import running
from moe_train.inference.settings import batching_for, settings_for, without_reference
from moe_train.models.generation import Sampling
from moe_train.objectives.factory import make_objective
from moe_train.objectives.writer import writer_of


@type_checked
def generate(
    run: AnyModel,
    prompt: str = "",
    *,
    max_new_tokens: int = 128,
    temperature: float = 0.8,
    top_p: float = 0.95,
    seed: int = 0,
    budget: float | None = None,
    chat: bool = False,
    revision: str | None = None,
    dtype: Precision | None = None,
    offload: OffloadChoice = "auto",
    tokenizer: PreTrainedTokenizerBase | None = None,
) -> str:
    """Return the prompt and the model's continuation of it, as `moe-train generate` does.

    Args:
        run: a run, a checkpoint, a transformers or peft folder, a hub id at `revision`, or a
            loaded model.
        temperature: 0 is greedy.
        budget: for a model with paths, the mean cost to run at.
        chat: take the prompt for a user's turn, and return the assistant's answer alone.
        dtype: what to compute in. By default a run's own precision, or else the fastest that
            suits the model.
        offload: where the weights live, as `model.offload` says for a run.
        tokenizer: that of a loaded model, unless it is from `load_model`.
    """
    faults = {
        "max_new_tokens must be at least 1": max_new_tokens < 1,
        "temperature must be 0, or at least 0.0001": (
            temperature != 0 and not 1e-4 <= temperature < math.inf
        ),
        "top_p must be above 0 and at most 1": not 0 < top_p <= 1,
        "seed must be from 0 to 2**63": not 0 <= seed <= 2**63,
        "the prompt must be valid Unicode": prompt.encode(errors="ignore").decode() != prompt,
    }
    if fault := first_that_holds(faults):
        raise UserError(fault)

    source = open_model(run, revision, tokenizer)
    tokenizer = source.tokenizer()
    config = without_reference(settings_for(source, dtype, offload))
    objective = make_objective(config, source.config)
    writer = writer_of(objective)
    ids = _question_ids(tokenizer, prompt) if chat else writer.ids_of(tokenizer, prompt)
    run_data = RunData(source)
    if budget is not None:
        check_budget(budget, config, run_data)

    with running(source, config, packed=budget is not None) as runner:
        if budget is not None:
            scorer = Scorer(runner, objective, batching_for(source, config, runner.device))
            apply_budget(budget, scorer, run_data)
        sampling = Sampling(
            max_new_tokens, runner.device, temperature=float(temperature), top_p=top_p, seed=seed
        )
        with runner.computing():
            continuation = writer.write(runner.model, tokenizer, ids, sampling)
    return continuation if chat else prompt + continuation


def _question_ids(tokenizer: PreTrainedTokenizerBase, prompt: str) -> list[int]:
    if not tokenizer.chat_template:
        raise UserError("this model's tokenizer has no chat template; leave --chat out")
    question = Conversation([{"role": "user", "content": prompt}])
    return ChatEncoder(tokenizer).encode(question, prompting=True).ids
