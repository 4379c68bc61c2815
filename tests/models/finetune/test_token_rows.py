"""Tokens that are new to a model, or that it never learnt."""

import json
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig

import moe_train
from moe_train.errors import UserError
from moe_train.loading.new_tokens import untrained_among
from tests.families import tiny
from tests.support.families import assert_same_logits, saved, stock
from tests.support.layouts import assert_same_run, copy_until, sampled, train_on
from tests.support.new_tokens import (
    ROLE,
    STOP,
    base_with_untrained_tokens,
    chat_tokenizer,
    write_chats,
)
from tests.support.runs import series

LORA = "train.lora.rank=2"
EXTRA = "<a>", "<b>", "<c>"  # the first has a spare row of the 260, and the others have none
PROBE = torch.arange(262).flip(0)[:64].view(2, 32)


@pytest.fixture
def settings(tuning):
    return *tuning, f"data.train={write_chats()}", "optim.lr=0.02", "train.steps=2"


def moved_rows(run, base):
    """Of the embedding and of the output matrix, among those that the base has."""
    models = moe_train.load_model(run, merge=True), stock(base)
    embeddings = [model.get_input_embeddings().weight[:260] for model in models]
    heads = [model.get_output_embeddings().weight[:260] for model in models]
    return [(a != b).any(1).nonzero().flatten().tolist() for a, b in (embeddings, heads)]


def assert_agree(actual, expected):
    with torch.no_grad():
        logits = [model(input_ids=PROBE, use_cache=False).logits for model in (actual, expected)]
    torch.testing.assert_close(*logits, rtol=0, atol=1e-4)


def test_lora_teaches_a_base_model_to_stop_with_a_token_that_it_never_saw(settings):
    base = base_with_untrained_tokens("mixtral")
    run = moe_train.train(
        None, *settings, f"model.pretrained={base}", LORA, "optim.lr=0.05", "train.steps=25"
    ).dir
    prompt = moe_train.load_tokenizer(run).encode("<role>u7?<stop><role>ayes")
    logits = moe_train.load_model(run, merge=True)(input_ids=torch.tensor([prompt])).logits
    assert logits[0, -1].softmax(0)[STOP] > 0.6  # among three equal rows, at most a third
    assert moved_rows(run, base) == [[ROLE, STOP]] * 2
    state = load_file(run / "checkpoints/step-000025/optimizer-00000.safetensors")
    assert state["optimizer/exp_avg/lm_head.lora_rows"].numel() == 2 * 16
    assert not [key for key in state if key.endswith(("lm_head.weight", "embed_tokens.weight"))]


def test_rows_stay_frozen_if_they_were_learnt_or_unused_or_the_user_says_so(settings, corpus_file):
    untrained = base_with_untrained_tokens("llama")
    stock(saved("llama")).save_pretrained("learnt")
    cases = [
        (chat_tokenizer("learnt"), "train.steps=1"),
        (untrained, f"data.train={corpus_file}"),
        (untrained, "train.lora.train_tokens=false"),
    ]
    for base, override in cases:
        run = moe_train.train(None, *settings, f"model.pretrained={base}", LORA, override).dir
        assert moved_rows(run, base) == [[], []]


def test_a_row_is_untrained_if_it_is_zero_the_mean_or_a_twin():
    matrix = 3 + torch.randn(500, 32, generator=torch.Generator().manual_seed(0))
    matrix[1] = 1e-20
    matrix[2] = matrix[499] + 0.01
    matrix[3] = matrix[498] + 0.1  # as near as the role tokens of Granite 3.1 are to each other
    matrix[4] = matrix.mean(0)
    assert untrained_among(range(6), matrix) == {1, 2, 4}


@pytest.mark.parametrize("family", ["mixtral", "gemma2"])  # the second ties, scales and caps
def test_the_rows_take_the_step_that_they_would_in_the_whole_matrices(family, settings):
    base = base_with_untrained_tokens(family)
    step = f"model.pretrained={base}", "optim={name: sgd, weight_decay: 0}", "train.clip=0"
    step += "train.steps=1", "optim.lr=1"
    runs = [moe_train.train(None, *settings, *step, *lora).dir for lora in ([LORA], [])]
    ours, whole = (moe_train.load_model(run, merge=True) for run in runs)
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        rows, expected = (model.get_parameter(name)[[ROLE, STOP]] for model in (ours, whole))
        torch.testing.assert_close(rows, expected)
    assert series(runs[0], "val/loss")[1] == pytest.approx(moe_train.evaluate(runs[0])["val/loss"])


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.matrix)


@pytest.mark.parametrize(
    ("family", "override"),
    [
        ("qwen3_moe", "train.unfreeze=[]"),  # which is tied
        ("mixtral", "model.quantize=int8"),
        slow("mixtral", "train.unfreeze=[output]"),
        slow("qwen3_moe", "train.unfreeze=[embedding]"),
        slow("granitemoe", "train.unfreeze=[]"),
        slow("gemma2", "train.unfreeze=[]"),
        slow("gpt2", "train.lora.train_tokens=false"),
    ],
)
def test_a_larger_tokenizers_rows_reach_resumes_and_both_exports(family, override, settings):
    base, larger = saved(family, torch.bfloat16), chat_tokenizer("larger", *EXTRA)
    given = f"model.pretrained={base}", f"data.tokenizer={larger}", "checkpoint.every=1"
    run = moe_train.train(None, *settings, *given, LORA, override).dir
    tuned = moe_train.load_model(run, merge=True)
    assert tuned.get_output_embeddings().weight.shape == (262, 16)
    assert series(run, "val/loss")[2] == pytest.approx(moe_train.evaluate(run)["val/loss"])
    assert_same_run(moe_train.train(copy_until(run, 1)).dir, run)
    moe_train.export(run, "merged", dtype="fp32")
    assert_agree(stock("merged"), tuned)
    in_full = moe_train.export(run, "out", format="adapter").in_full
    assert bool(in_full) == ("output" in override or "embedding" in override)
    assert "base.resize_token_embeddings(262)" in Path("out/README.md").read_text()
    if "quantize" not in override:  # or the run's base has other weights than the files
        options = {"dtype": torch.float32, "experts_implementation": "eager"}
        loaded = peft.AutoPeftModelForCausalLM.from_pretrained("out", **options)
        assert_agree(loaded, tuned)
        assert_agree(loaded.merge_and_unload(), tuned)


def test_an_adapter_with_untrained_tokens_loads_on_the_base_as_it_is(settings):
    base = base_with_untrained_tokens("mixtral")
    run = moe_train.train(None, *settings, f"model.pretrained={base}", LORA).dir
    moe_train.export(run, "out", format="adapter")
    config = json.loads(Path("out/adapter_config.json").read_text())
    assert config["trainable_token_indices"]["lm_head"] == [ROLE, STOP]
    loaded = peft.PeftModel.from_pretrained(stock(base), "out")
    assert_same_logits(loaded, moe_train.load_model(run, merge=True), 1e-4)


@pytest.mark.parametrize("kind", ["model.moe.experts=0", "model.moe.experts=2", "run.init_from"])
def test_new_rows_start_as_the_mean_row(kind, settings, tuning):
    start = f"model.pretrained={saved('qwen2')}", "optim.lr=0", "train.steps=1"
    if kind == "run.init_from":
        kind = f"run.init_from={moe_train.train(None, *tuning, *start).dir}"
        start = start[1:]
    larger = f"data.tokenizer={chat_tokenizer('larger', *EXTRA)}"
    grown = moe_train.load_model(
        moe_train.train(None, *settings, *start, kind, larger).dir, merge=True
    )
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        known = stock(saved("qwen2")).get_parameter(name)
        expected = torch.cat([known, known.mean(0).expand(2, -1)])
        torch.testing.assert_close(grown.get_parameter(name), expected)


@pytest.mark.parametrize("method", [LORA, "train.lora.rank=0"])
def test_dpos_reference_has_the_new_rows_as_they_began(method, settings):
    pairs = ({"prompt": f"{n}?", "chosen": "<c>", "rejected": "no"} for n in range(60))
    Path("pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    data = f"train: pairs.jsonl, tokenizer: {chat_tokenizer('larger', *EXTRA)}"
    given = f"model.pretrained={saved('mixtral')}", f"data={{{data}, keep_special_tokens: true}}"
    run = moe_train.train(None, *settings, *given, "objective.name=dpo", method).dir
    margins = series(run, "val/reward_margin")
    assert margins[0] == pytest.approx(0, abs=1e-6)
    assert margins[2] > 0.01
    assert margins[2] == pytest.approx(moe_train.evaluate(run)["val/reward_margin"], abs=1e-5)


def test_another_vocabulary_is_not_taken_for_new_tokens(settings, finished_run):
    other = f"data.tokenizer={finished_run.dir}/checkpoints/step-000006/tokenizer"
    with pytest.raises(UserError, match="is not the model's own with tokens added: id 0"):
        moe_train.train(None, *settings, f"model.pretrained={saved('llama')}", other)


@pytest.mark.parametrize(
    ("family", "layout"),
    sampled(
        [
            (family, layout)
            for family in ("qwen3_moe", "mixtral")
            for layout in ("ddp", "fsdp", "zero2+ep2", "zero3", "zero3+ep2+sp2")
        ],
        [("qwen3_moe", "zero3+ep2+sp2")],
    ),
)
def test_rows_dropout_and_half_a_stack_take_one_step_on_any_ranks(family, layout, settings):
    given = (
        f"model.pretrained={saved(family, torch.bfloat16)}",
        f"data.tokenizer={chat_tokenizer('larger', *EXTRA)}",
        "train.lora={rank: 2, dropout: 0.3, targets: [q_proj, up_proj, down_proj]}",
        "train={steps: 3, batch_size: 8, micro_batch_size: 2, activation_checkpointing: true}",
        "train.precision=fp32",  # where the processor has bf16, that would be the default
        "optim={name: sgd, lr: 0.3, momentum: 0.5}",
        "log={diag_steps: 1, sample_tokens: 2}",
        "checkpoint.every=2",
    )
    expected, actual = (train_on(name, 2, None, *settings, *given) for name in ("single", layout))
    assert_same_run(actual, expected)
    assert_same_run(train_on("single", 1, copy_until(actual, 2)), expected)


@pytest.mark.matrix
@pytest.mark.parametrize(
    "family", ["qwen3_vl_moe", "deepseek_v4", "inkling_mm_model", "gemma4", "jamba", "qwen3_next"]
)
def test_other_families_take_new_tokens_beside_all_linear(family, settings):
    rows = AutoConfig.from_pretrained(base := tiny.saved(family)).get_text_config().vocab_size
    larger = chat_tokenizer("larger", *(f"<{number}>" for number in range(259, rows + 2)))
    given = f"model.pretrained={base}", f"data.tokenizer={larger}", "train.lora.targets=all-linear"
    run = moe_train.train(None, *settings, *given, LORA).dir
    merged = moe_train.evaluate(run)["val/loss"]
    assert series(run, "val/loss")[2] == pytest.approx(merged, abs=1e-4)
    moe_train.export(run, "adapter", format="adapter")  # which checks its logits in peft
    moe_train.export(run, "out", dtype="fp32")
    assert_agree(tiny.stock(family, "out"), moe_train.load_model(run, merge=True))
