"""`moe_train.generate`: a model's continuation of a prompt, or of several."""

from collections.abc import Sequence
from typing import Any, overload

from transformers import PreTrainedTokenizerBase

from moe_train.arguments import type_checked
from moe_train.config.fields import OffloadChoice, Precision
from moe_train.data.readers.questions import Question
from moe_train.inference.author import Author
from moe_train.inference.loaded_source import AnyModel, open_model
from moe_train.inference.options import ENCODING_KEYS, Drawing, check_unicode, data_overrides
from moe_train.inference.steering import Ablations, Biases, Steering
from moe_train.progress import progress
from moe_train.sampling.sampler import end_ids
from moe_train.sampling.texts import complete


@overload
def generate(run: AnyModel, prompt: str = "", *overrides: str, **options: Any) -> str: ...


@overload
def generate(
    run: AnyModel, prompt: list[str] | tuple[str, ...], *overrides: str, **options: Any
) -> list[str]: ...


@type_checked  # type: ignore[misc]  # the overloads leave the keywords to this signature
def generate(
    run: AnyModel,
    prompt: str | Sequence[str] = "",
    *overrides: str,
    max_new_tokens: int = 128,
    min_new_tokens: int = 0,
    temperature: float = 0.8,
    top_p: float = 0.95,
    seed: int = 0,
    chat: bool = False,
    system: str | None = None,
    budget: float | None = None,
    experts_per_token: int | None = None,
    ablate: Ablations | None = None,
    steer: Biases | None = None,
    revision: str | None = None,
    dtype: Precision | None = None,
    offload: OffloadChoice = "auto",
    tokenizer: PreTrainedTokenizerBase | None = None,
) -> str | list[str]:
    """Return the prompt and the model's continuation of it, as `moe-train generate` does.

    Args:
        run: a run, a checkpoint, a transformers or peft folder, a hub id at `revision`, or a
            loaded model.
        prompt: a text, or a list of them, which are sampled together and give a list.
        overrides: settings of the chat template, such as
            `data.chat_template_kwargs.enable_thinking=false`.
        min_new_tokens: no end token is drawn before that many others.
        temperature: 0 is greedy.
        chat: take the prompt for a user's turn, and return the assistant's answer alone.
        system: a system prompt, which implies `chat`.
        budget: for a model with paths, the mean cost to run at.
        experts_per_token, ablate, steer: as for `moe_train.steering`.
        dtype: what to compute in. By default a run's own precision, or else the fastest that
            suits the model.
        offload: where the weights live, as `model.offload` says for a run.
        tokenizer: that of a loaded model, unless it is from `load_model`.
    """
    drawing = Drawing(max_new_tokens, min_new_tokens, temperature, top_p, seed).checked()
    data = data_overrides(overrides, ENCODING_KEYS)
    if isinstance(prompt, str):
        prompts = {"the prompt": prompt}
    else:
        prompts = {f"prompt[{number}]": text for number, text in enumerate(prompt)}
    for place, text in prompts.items():
        check_unicode(text, place)

    steering = Steering(experts_per_token, ablate, steer)
    source = open_model(run, revision, tokenizer)
    author = Author(source, drawing, data, steering, budget, dtype, offload)
    encoder = author.encoder(chat or None, system)
    rows = list(encoder.rows(Question(text, place=place) for place, text in prompts.items()))

    with author.loaded() as (runner, sampling), runner.computing():
        is_chat = any(row.is_chat for row in rows)
        sampling = sampling._replace(stop_ids=end_ids(runner.model, author.tokenizer, is_chat))
        with progress("generating", len(rows) * max_new_tokens) as advance:
            completed = list(
                complete(
                    runner.model,
                    author.tokenizer,
                    rows,
                    sampling,
                    writer=author.writer,
                    on_token=lambda *_: advance(1),
                )
            )
    texts = [
        each.texts[0] if each.row.is_chat else text + each.texts[0]
        for text, each in zip(prompts.values(), completed, strict=True)
    ]
    return texts[0] if isinstance(prompt, str) else texts
