"""Every chat template that TRL ships: `make test` takes one of each design, and the matrix all."""

import json
import re

import pytest

from moe_train import UserError
from moe_train.data.chat.encoder import ChatEncoder
from moe_train.data.readers.conversation import Conversation
from tests.support.templates import (
    CONVERSATIONS,
    TRL_TEMPLATES,
    by_transformers,
    encodings,
    said,
    scored_runs,
    tokenizer_of,
    tools_for,
)

# With the conversations that each can render, and the tokens at which its model is to stop.
CHATS = {"one exchange", "system turn", "reasoning"}
SAMPLE = {
    "cohere2": (CHATS, ["<|END_OF_TURN_TOKEN|>"]),
    "gemma": (CHATS, ["<end_of_turn>"]),
    "gemma4_training": (set(CONVERSATIONS), ["<turn|>", "<|tool_response>"]),
    "glm4moe_training": (set(CONVERSATIONS), ["<|user|>", "<|observation|>"]),
    "gptoss_training": (set(CONVERSATIONS) - {"parallel calls"}, ["<|return|>", "<|call|>"]),
    "idefics3_training": (CHATS, ["<end_of_utterance>"]),
    "inkling": (set(CONVERSATIONS), ["<|content_model_end_sampling|>"]),
    "llama3_1_training": (set(CONVERSATIONS) - {"parallel calls"}, ["<|eot_id|>"]),
    "mistral_v3": (CHATS, ["<|endoftext|>"]),
    "olmo3_instruct": (set(CONVERSATIONS), ["<|endoftext|>", "<|im_end|>"]),
    "phi3_training": (CHATS, ["<|endoftext|>", "<|end|>"]),
    "qwen3": (set(CONVERSATIONS), ["<|im_end|>"]),
    "qwen3_6_training": (set(CONVERSATIONS), ["<|im_end|>"]),
}
NAMES = [pytest.param(n, marks=() if n in SAMPLE else pytest.mark.matrix) for n in TRL_TEMPLATES]


@pytest.mark.parametrize("name", NAMES)
def test_every_piece_is_rendered_and_only_what_follows_a_prompt_is_scored(name):
    tokenizer = tokenizer_of(name)
    encoded = dict(encodings(tokenizer))
    assert encoded.keys() >= CHATS
    for case, (ids, trained, _) in encoded.items():
        messages, runs = CONVERSATIONS[case], scored_runs(tokenizer, ids, trained)
        text, scored = tokenizer.decode(ids), "".join(runs)
        for word in re.findall(r"(?:Own|Other|Aside)[A-Z]\w+", json.dumps(messages)):
            assert word in text or word.startswith("Aside")
            assert (word in scored) == (word in text and not word.startswith("Other"))
        assert all(run.endswith(tuple(tokenizer.all_special_tokens)) for run in runs)
        for number in (n for n, turn in enumerate(messages) if turn["role"] == "assistant"):
            options = {"tools": tools_for(messages), "add_generation_prompt": True}
            prompt = by_transformers(tokenizer, messages[:number], ids, **options)
            if prompt and case != "words beside a call":  # which may come after the result
                length = len(prompt["input_ids"])
                assert trained[length - 1 : length + 1].tolist() == [False, True]


@pytest.mark.parametrize("name", NAMES)
def test_the_mask_is_that_of_the_generation_marks_but_where_a_prompt_says_otherwise(name):
    tokenizer = tokenizer_of(name)
    if not re.search(r"{%-?\s*generation\s*-?%}", tokenizer.chat_template):
        pytest.skip("it has no marks")
    compared = 0
    for case, (ids, trained, _) in encodings(tokenizer):
        messages = CONVERSATIONS[case]
        options = {"tools": tools_for(messages), "return_assistant_tokens_mask": True}
        if theirs := by_transformers(tokenizer, messages, ids, **options):
            compared += 1
            marked = theirs["assistant_masks"]
            pairs = list(zip(trained, marked, strict=False))
            ids = ids[: len(pairs)]
            only_theirs = scored_runs(tokenizer, ids, [b and not a for a, b in pairs])
            only_ours = scored_runs(tokenizer, ids, [a and not b for a, b in pairs])
            prompt = tokenizer.apply_chat_template(
                [said("user", "a")], add_generation_prompt=True, tokenize=False
            )
            # The prompt supplies these, so the model never writes them.
            assert all(run.strip() in prompt for run in only_theirs)
            # And these it must write, since the prompt ends before them.
            unsupplied = r"\s*(<\|turn>model|(<think>)?\s*(AsideThought\d)?\s*</think>)?\s*"
            assert all(re.fullmatch(unsupplied, run) for run in only_ours)
    assert compared


@pytest.mark.parametrize("name", SAMPLE)
def test_what_a_template_can_render_is_not_refused_and_its_model_stops(name):
    tokenizer, (renders, stops) = tokenizer_of(name), SAMPLE[name]
    assert dict(encodings(tokenizer)).keys() == renders
    assert tokenizer.convert_ids_to_tokens(ChatEncoder(tokenizer).stop_tokens()) == stops


def test_a_conversation_that_its_template_would_take_minutes_for_is_refused():
    long = Conversation(CONVERSATIONS["one exchange"] * 301)
    with pytest.raises(UserError, match="it has over 600 turns"):
        ChatEncoder(tokenizer_of("gemma4_training")).encode(long)
    assert ChatEncoder(tokenizer_of("gemma")).encode(long).trained.any()
