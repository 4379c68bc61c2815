"""The reward that a run validates with, and the held-out rows that it asks for that."""

from transformers import PreTrainedConfig

from moe_train.config.schema import Config
from moe_train.data.corpus import Corpus
from moe_train.data.validation_rows import validation_rows
from moe_train.objectives.objective import Objective
from moe_train.objectives.writer import writer_of
from moe_train.sampling.rewards.quiz import Quiz, rows_to_ask
from moe_train.sampling.rewards.weighted import WeightedReward
from moe_train.sampling.rows import PromptRow, RowEncoder
from moe_train.training.on_policy.prompts import first_prompts, prompt_stores


def build_quiz(
    config: Config, backbone: PreTrainedConfig, objective: Objective, corpus: Corpus
) -> Quiz | None:
    """Return what a run asks at each validation, if it has a reward."""
    reward = validation_reward(config, config.model.trust_remote_code)
    if reward is None:
        return None
    writer = writer_of(objective)
    keeps_special = config.data.keep_special_tokens
    encoder = RowEncoder(corpus.tokenizer, backbone, writer, keep_special_tokens=keeps_special)
    rows = validation_prompts(config, corpus, encoder, config.eval.reward_limit)
    return Quiz(rows, reward, corpus.tokenizer, writer, config.reward_max_new_tokens)


def validation_reward(config: Config, trusted: bool) -> WeightedReward | None:
    """Return `eval.reward`, or else any reward that the run learns from."""
    if config.eval.reward:
        return WeightedReward([config.eval.reward], trusted=trusted)
    settings = config.objective
    if settings.reward:
        return WeightedReward(settings.reward, settings.reward_weights, trusted)
    return None


def validation_prompts(
    config: Config, corpus: Corpus, encoder: RowEncoder, limit: int
) -> list[PromptRow]:
    """Return the held-out rows that a run asks for a reward."""
    if config.objective.samples_batches:
        return first_prompts(prompt_stores(corpus.val), limit, encoder)
    return rows_to_ask(validation_rows(config.data, corpus), encoder, limit)
