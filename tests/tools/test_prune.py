"""A pruned model in stock transformers, against the whole one with those experts barred."""

import json
import math
import re
import shutil
from pathlib import Path

import pytest
import torch
import transformers

import moe_train
from moe_train.analysis.survey import LayerSurvey
from moe_train.cli import main
from moe_train.errors import UserError
from moe_train.loading.opening import open_source
from moe_train.tools.prune.ranking import best, merits
from tests.families.tiny import saved as saved_family
from tests.support.families import assert_same_logits, saved, stock
from tests.support.layouts import sampled
from tests.support.published import COMPRESSED, dequantized, published
from tests.support.quantized import decompressed


def test_each_method_ranks_by_its_own_measure_and_groups_keep_equally_many():
    indices = torch.tensor([0, 1, 1, 2, 2, 2])[:, None]
    layer = LayerSurvey(indices, indices * 0.0, torch.zeros(6), torch.tensor([3.0, 4, 1, 0]))
    kept = {
        name: best(merits(layer, name, 0, 0), 1, 1).item()
        for name in ("reap", "total", "frequency")
    }
    assert kept == {"reap": 0, "total": 1, "frequency": 2}
    assert best(layer.saliency, 2, groups=2).tolist() == [1, 2]


def test_it_computes_what_the_whole_model_would_without_those_experts(corpus_file):
    folder = saved("mixtral")
    done = moe_train.prune(folder, "out", corpus_file, tokens=512, seq_len=32)
    whole = stock(folder)
    for layer, kept in done.kept.items():

        def route(gate, given, _, kept=kept):
            barred = torch.full((4,), -math.inf).index_fill(0, torch.tensor(kept), 0)
            logits = given[0].flatten(0, -2) @ gate.weight.T + barred
            top = logits.topk(2)
            return logits, top.values.softmax(1), top.indices

        whole.model.layers[layer].mlp.gate.register_forward_hook(route)
    assert [len(kept) for kept in done.kept.values()] == [3, 3]
    assert_same_logits(stock("out"), whole)
    assert done.loss_after != done.loss_before
    expected = moe_train.evaluate("out", corpus_file, seq_len=32)["val/loss"]
    assert done.loss_after["corpus"] == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize(
    "family",
    sampled(
        [
            (name,)
            for name in (
                "gpt_oss",
                "glm4_moe",
                "qwen3_5_moe",
                "granitemoe",
                "llama4",
                "nemotron_h",
                "gemma4",
            )
        ],
        [("gpt_oss",), ("glm4_moe",), ("qwen3_5_moe",)],
    ),
)
def test_a_family_keeps_its_class_and_every_tensor_of_the_experts_that_stay(family, corpus_file):
    folder = saved_family(family)
    if family == "glm4_moe":
        config = transformers.AutoConfig.from_pretrained(folder, n_routed_experts=8, n_group=2)
        model = transformers.AutoModelForCausalLM.from_config(config)
        for name, bias in model.named_buffers():
            bias.normal_(std=0.1) if "bias" in name else None
        transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(folder := "grouped")
        model.save_pretrained(folder)
    done = moe_train.prune(folder, "out", corpus_file, tokens=128, seq_len=32)
    kind = getattr(transformers, transformers.AutoConfig.from_pretrained(folder).architectures[0])
    smaller, problems = kind.from_pretrained("out", output_loading_info=True)
    assert not problems["missing_keys"]
    assert not problems["mismatched_keys"]
    whole, cut = kind.from_pretrained(folder).state_dict(), 0
    for name, tensor in smaller.state_dict().items():
        expected = whole[name]
        if tensor.shape != expected.shape:
            expected, cut = expected[done.kept[int(re.search(r"\.(\d+)\.", name)[1])]], cut + 1
        assert torch.equal(tensor, expected), name
    assert cut >= 3 * len(done.kept)
    if family == "glm4_moe":
        assert all(sum(n < 4 for n in kept) == 3 for kept in done.kept.values())


def test_the_command_prunes_a_run_and_prints_the_losses(quick, corpus_file, capsys):
    run = moe_train.train(None, *quick).dir
    assert main(["prune", str(run), "out", "--data", str(corpus_file), "--tokens", "256"]) == 0
    assert "has 3 of 4 experts" in (out := capsys.readouterr().out)
    assert "held-out loss  before  after" in out
    assert stock("out").config.num_experts == 3


@pytest.mark.parametrize(
    ("family", "keep", "message"),
    [
        ("mixtral", 0.3, "leaves 1 of 4 experts, and a token needs 2"),
        ("mixtral", 0.95, "leaves 4 of 4 experts; keep fewer"),
        ("mixtral", 1.5, "between 0 and 1"),
        ("llama", 0.5, "is a dense model"),
    ],
)
def test_what_cannot_be_pruned_is_refused_and_nothing_is_left(
    family, keep, message, corpus_file, tmp_path
):
    with pytest.raises(UserError, match=message):
        moe_train.prune(saved(family), "out", corpus_file, keep=keep)
    assert not any(tmp_path.iterdir())


FORMS = [(form,) for form in ("mxfp4", "fp8", "int4_zeros", "nvfp4", "int4_stacks", "nvfp4_stacks")]


@pytest.mark.parametrize("form", sampled(FORMS, [("mxfp4",)]))
def test_a_quantised_model_may_stay_in_its_format(form, corpus_file):
    options = {"tokens": 128, "seq_len": 32}
    plain = moe_train.prune(published(form), "plain", corpus_file, **options)
    kept = moe_train.prune(published(form), "kept", corpus_file, dtype="quantized", **options)
    assert kept.kept == plain.kept
    theirs = dequantized(decompressed("kept", Path("again")) if form in COMPRESSED else "kept")
    assert_same_logits(theirs, stock("plain"), 0)
    assert open_source("kept").is_quantized
    assert not open_source("plain").is_quantized


@pytest.mark.matrix
def test_a_format_that_cannot_stay_is_refused(corpus_file):
    for folder, cause in {saved("mixtral"): "not quantised", published("int3"): "layout"}.items():
        with pytest.raises(UserError, match=f"{cause}.*leave --dtype out"):
            moe_train.prune(folder, "out", corpus_file, dtype="quantized", seq_len=32)


@pytest.mark.matrix
@pytest.mark.parametrize("dtype", [None, "quantized"])
def test_the_config_does_not_name_the_files_of_the_whole_model(dtype, corpus_file):
    whole = shutil.copytree(published("fp8"), Path("whole"))
    index = (whole / "model.safetensors.index.json").rename(whole / "own.safetensors.index.json")
    settings = json.loads((whole / "config.json").read_text())
    (whole / "config.json").write_text(json.dumps(settings | {"transformers_weights": index.name}))
    moe_train.prune(whole, "out", corpus_file, tokens=64, dtype=dtype)
    pruned = moe_train.load_model("out", dtype="fp32")
    assert_same_logits(pruned, dequantized("out") if dtype else stock("out"))
