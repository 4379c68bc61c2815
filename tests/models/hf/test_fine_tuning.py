"""transformers' own models, against transformers."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import moe_train
from moe_train.cli import main
from moe_train.config.batching import Batching
from moe_train.data.corpus import prepare_corpus
from moe_train.data.sampler import Sampler
from moe_train.models.components import dissect
from moe_train.models.hf.layer import observe_layers
from tests.support.families import MOE, OTHERS, assert_same_logits, saved, stock
from tests.support.models import NO_LOSSES, ragged_batch, step_gradients
from tests.support.runs import series

SGD = "optim={name: sgd, lr: 0.2, warmup_steps: 0, schedule: constant, weight_decay: 0}"
FAMILIES = [*MOE, "llama", "gpt2", "gemma2"]


def tune(family, *overrides):
    return moe_train.train(None, f"model.pretrained={saved(family)}", *overrides)


@pytest.mark.parametrize("family", FAMILIES)
def test_three_sgd_steps_are_those_of_stock_transformers(family, tuning, capsys):
    own = (
        "train={steps: 3, clip: 0}",
        "balance={load: 0, z: 0}",
        "log={diag_steps: 1, sample_tokens: 2}",
    )
    run = tune(family, *tuning, SGD, *own)
    assert "kept apart by their positions" in " ".join(capsys.readouterr().out.split())
    data = moe_train.load_config(run.dir / "config.yaml").data
    corpus = prepare_corpus(data, moe_train.load_tokenizer(run.dir))
    sampler = Sampler(corpus.train, data, Batching(1, 4, 1), seed=0)
    model, losses = stock(saved(family)).train(), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
    for step in (1, 2, 3):
        [(ids, targets, positions, valid, *_)] = sampler.micro_batches(step, 0)
        starts = (positions[valid] == 0).nonzero()[1:, 0]
        documents = (x[valid].tensor_split(starts) for x in (ids, targets))
        loss = (
            sum(  # each document alone
                torch.nn.functional.cross_entropy(model(x[None]).logits[0], y, reduction="sum")
                for x, y in zip(*documents, strict=True)
            )
            / valid.sum()
        )
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert list(series(run.dir, "train/loss").values()) == pytest.approx(losses, abs=1e-5)
    tuned = moe_train.load_model(run.dir, merge=True)
    assert type(tuned) is type(model)
    torch.testing.assert_close(tuned.state_dict(), model.state_dict(), rtol=0, atol=1e-5)
    assert ("moe/entropy" in run.metrics) == (family in MOE)
    assert run.metrics.get("grad/other", 0) == 0


@pytest.mark.parametrize("family", [*MOE, *OTHERS])
def test_loading_keeps_the_stock_logits(family, tuning):
    run = tune(family, *tuning, "optim.lr=0", "train.steps=1")
    assert_same_logits(moe_train.load_model(run.dir, merge=True), stock(saved(family)))


@pytest.mark.parametrize("family", MOE)
def test_the_balance_losses_come_from_the_model_s_own_choices(family):
    model, batch, seen = stock(saved(family)), ragged_batch(rows=1), []
    for layer in observe_layers(model):
        layer.router_modules[0].register_forward_hook(lambda _, __, output: seen.append(output))
    result, _ = step_gradients(model, batch, balance={**NO_LOSSES, "load": 1})
    length, expected = int(batch["attention_mask"].sum()), 0
    for logits, _, indices in seen:
        scores = logits.sigmoid() if family in ("deepseek_v3", "glm4_moe") else logits.exp()
        probability = (scores / scores.sum(1, keepdim=True))[:length].mean(0)
        share = indices[:length].flatten().bincount(minlength=4) / (2 * length)
        expected += 4 * (share @ probability).item() / len(seen)
    assert result.aux["load"] == pytest.approx(expected, rel=1e-5)
    assert (
        result.grad_norms["router"]
        != step_gradients(model, batch, balance=NO_LOSSES)[0].grad_norms["router"]
    )
    assert_same_logits(model.eval(), stock(saved(family)))
    assert model.state_dict().keys() == stock(saved(family)).state_dict().keys()


def test_components_follow_the_owning_module():
    expected = {
        "model.layers.0.mlp.gate.weight": "router",
        "model.layers.0.mlp.shared_expert.gate_proj.weight": "experts",
        "model.layers.0.mlp.shared_expert_gate.weight": "experts",
        "model.layers.0.self_attn.q_proj.bias": "attention",
        "model.layers.0.input_layernorm.weight": "norm",
    }
    observe_layers(model := stock(saved("qwen2_moe")))
    assert dissect(model).components.items() >= expected.items()


def test_bias_updates_move_the_model_s_own_bias(tuning):
    run = tune("deepseek_v3", *tuning, "balance={bias_rate: 0.25, scope: global}", "train.steps=1")
    before, after = (
        model.model.layers[1].mlp.gate.e_score_correction_bias
        for model in (stock(saved("deepseek_v3")), moe_train.load_model(run.dir, merge=True))
    )
    assert sorted({round(change, 5) for change in (after - before).tolist()}) == [-0.25, 0.25]


@pytest.mark.parametrize(("family", "router"), [("afmoe", "sigmoid"), ("ernie4_5_moe", "softmax")])
def test_a_selection_bias_that_is_a_frozen_parameter_is_updated_too(family, router, tuning):
    run = tune(family, *tuning, "balance.bias_rate=0.25", "train.steps=1", "optim.lr=0")
    assert moe_train.load_config(run.dir / "config.yaml").model.moe.router == router
    before, after = (
        stock(saved(family)).state_dict(),
        moe_train.load_model(run.dir, merge=True).state_dict(),
    )
    [change] = [
        after[name] - before[name] for name in before if (after[name] != before[name]).any()
    ]
    assert change.abs().max().item() == pytest.approx(0.25)


def test_the_summary_says_what_runs_what_trains_and_what_it_exports_as(tuning, capsys):
    tune("gpt_oss", *tuning, "train.steps=1", "train.freeze=[embedding, attention, norm, output]")
    summary = " ".join(capsys.readouterr().out.split())
    assert "fused experts (native)" in summary
    assert "trainable 9,864 (router 136, experts 9,728)" in summary
    assert "exports as transformers' gpt_oss" in summary


def test_a_run_resumes_and_loads_without_the_model_that_it_started_from(tuning):
    shutil.copytree(saved("mixtral"), "base")
    overrides = "model.pretrained=base", *tuning, "run.dir=run", "optim.schedule=constant"
    moe_train.train(None, *overrides, "train.steps=2")
    moe_train.train(None, *overrides, "train.steps=3")
    shutil.rmtree("base")
    resumed = moe_train.train("run/config.yaml", "train.steps=4")
    unbroken = tune("mixtral", *tuning, "optim.schedule=constant", "train.steps=4")
    assert resumed.metrics["val/loss"] == unbroken.metrics["val/loss"]
    assert moe_train.evaluate("run")["val/loss"] == pytest.approx(resumed.metrics["val/loss"])
    assert (
        moe_train.train(None, *tuning, "run.init_from=run").metrics["val/loss"]
        < resumed.metrics["val/loss"]
    )


def test_two_starting_points_are_refused(tuning, finished_run):
    with pytest.raises(moe_train.UserError, match="each give the weights"):
        tune("llama", *tuning, f"run.init_from={finished_run.dir}")


def test_a_pretrained_model_brings_its_sizes_and_a_gentler_learning_rate(tuning):
    config = moe_train.load_config(None, f"model.pretrained={saved('qwen3_moe')}", *tuning)
    run = moe_train.train(config, "train.expert_parallel=1")
    resolved = moe_train.load_config(run.dir / "config.yaml")
    assert (resolved.model.hidden_size, resolved.model.moe.experts, resolved.optim.lr) == (
        16,
        4,
        5e-5,
    )
    assert (run.dir.name, resolved.optim.schedule) == ("qwen3_moe", "cosine")
    plan = moe_train.plan(config)
    assert plan.total_parameters == stock(saved("qwen3_moe")).num_parameters()
    assert plan.total_parameters - plan.active_parameters == 2 * 2 * 3 * 16 * 8


def without(*keys):
    def edit(folder):
        for path in folder.glob("*.safetensors"):
            kept = {k: v.clone() for k, v in load_file(path).items() if not k.endswith(keys)}
            save_file(kept, path)

    return edit


def configured(**changes):
    def edit(folder):
        path = folder / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    return edit


def removing(pattern):
    return lambda folder: [path.unlink() for path in folder.glob(pattern)]


def pickled(folder):
    removing("model*")(folder)
    torch.save({}, folder / "pytorch_model.bin")


def truncated(folder):
    path = min(folder.glob("*.safetensors"))
    path.write_bytes(path.read_bytes()[:-9])


@pytest.mark.parametrize(
    ("edit", "override", "cause"),
    [
        (
            without("1.block_sparse_moe.experts.2.w3.weight"),
            "",
            "lacks model.layers.1.block_sparse_moe.experts.2.w3",
        ),
        (
            without("3.w1.weight", "3.w2.weight", "3.w3.weight"),
            "",
            "lacks model.layers.0.block_sparse_moe.experts.3",
        ),
        (without("lm_head.weight"), "", "lacks lm_head.weight"),
        (configured(intermediate_size=32), "", "does not fit its config.json"),
        (configured(quantization_config={"quant_method": "awq"}), "", "quantised with awq"),
        (configured(model_type="t5"), "", "is not a causal LM"),
        (configured(model_type="unheard_of"), "", "unheard_of"),
        (configured(hidden_act="SILU"), "", "from its config.json: KeyError: 'SILU'"),
        (configured(vocab_size="260"), "", "'vocab_size': TypeError"),
        (configured(vocab_size=100), "", "has 257 tokens, but the embedding"),
        (removing("config.json"), "", "has no config.json"),
        (removing("tokenizer*"), "", "without data.tokenizer, "),
        (removing("model-00001*"), "", "has no model-00001"),
        (pickled, "", "are never opened"),
        (truncated, "", "is damaged"),
        (None, "model.pretrained=nobody/nothing", "the hub did not give its config.json"),
        (None, "model.hidden_size=32", "model.hidden_size is 32, but"),
        (None, "model.moe.experts=8", "model.moe.experts is 8, but"),
        (None, "model.moe.noise=1", "keeps its own routers"),
        (None, "balance.bias_rate=0.1", "needs routers with a selection bias"),
        (None, "data.tokenizer=bpe", "a new vocabulary"),
        (None, "optim.lr_scale.mlp=2", "optim.lr_scale has mlp"),
        (None, "data.seq_len=65", "takes at most 64"),
    ],
)
def test_a_model_that_cannot_be_used_exits_2_with_the_cause(edit, override, cause, tuning, capsys):
    folder = Path(shutil.copytree(saved("mixtral"), "base"))
    if edit:
        edit(folder)
    assert main(["train", "model.pretrained=base", *tuning, *override.split()]) == 2
    assert cause in capsys.readouterr().err
    assert not Path("runs").exists()


def test_a_model_s_own_code_runs_only_when_asked_for(tuning, monkeypatch, capsys):
    folder, ran = Path(shutil.copytree(saved("llama"), "base")), Path("ran").absolute()
    (folder / "own.py").write_text(
        "from pathlib import Path\n"
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        f"Path({str(ran)!r}).touch()\n"
        "class OwnConfig(LlamaConfig):\n    model_type = 'own'\n"
        "class OwnModel(LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    configured(model_type="own", auto_map=classes)(folder)
    arguments = ["train", "model.pretrained=base", *tuning, "run.dir=run"]
    assert main(arguments) == 2
    assert "model.trust_remote_code=true" in capsys.readouterr().err
    assert not ran.exists()
    assert main([*arguments, "model.trust_remote_code=true"]) == 0
    assert ran.exists()
    assert main(["export", "run", "out"]) == 2
    assert "MOE_TRAIN_TRUST_REMOTE_CODE=1" in capsys.readouterr().err
    monkeypatch.setenv("MOE_TRAIN_TRUST_REMOTE_CODE", "1")
    assert main(["export", "run", "out"]) == 0
    assert Path("out/own.py").exists()
