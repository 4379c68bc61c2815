"""`moe_train.train` in one process."""

import math
import re
from pathlib import Path

import pytest
import torch

import moe_train
from moe_train import TrainingError, UserError
from moe_train.objectives.causal import Causal
from moe_train.objectives.writer import Writer
from tests.support.runs import lines_of, repeatable_lines, series
from tests.support.text import documents, write_corpus, write_jsonl


def test_it_learns_well_past_the_unigram_entropy(quick):
    sizes = "model.hidden_size=32", "train.steps=120", "train.batch_size=8", "optim.lr=1e-2"
    result = moe_train.train(None, *quick, *sizes, "data={tokenizer: bytes, vocab_size: null}")
    counts = torch.tensor(list("".join(documents(200)).encode())).bincount()
    unigram = torch.distributions.Categorical(counts).entropy().item()
    assert result.metrics["val/loss"] < unigram / 3
    assert result.metrics["moe/dead_experts"] == 0


def test_the_metrics_have_their_documented_names_and_meanings(finished_run):
    first, last = lines_of(finished_run.dir)[0], finished_run.metrics
    routing = "entropy", "load_entropy", "max_load", "dead_experts", "dropped", "experts_per_token"
    routing += ("logit_size",)
    components = "total", "embedding", "attention", "router", "experts", "norm", "output"
    train = "loss", "perplexity", "lr", "tokens", "tokens_per_sec", "mfu", "skipped_steps"
    assert set(last) == {
        "alarms/active",
        *(f"train/{name}" for name in train),
        *(f"val/{name}" for name in ("loss", "perplexity", "bits_per_byte")),
        *(f"aux/{name}" for name in ("load", "z", "importance", "entropy", "total")),
        *(f"{kind}/{name}" for kind in ("grad", "grad_clipped") for name in components),
        *(f"moe/{layer}{name}" for layer in ("", "layer_0/", "layer_1/") for name in routing),
    }
    assert first["step"] == 1
    assert first["train/loss"] == pytest.approx(math.log(300), abs=0.05)
    assert last["train/perplexity"] == pytest.approx(math.exp(last["train/loss"]))
    assert last["aux/total"] == pytest.approx(0.01 * last["aux/load"] + 0.001 * last["aux/z"])
    assert (last["moe/experts_per_token"], last["moe/dropped"]) == (2, 0)


def test_training_from_the_resolved_config_repeats_the_run_bit_for_bit(finished_run):
    again = moe_train.train(finished_run.dir / "config.yaml", "run.dir=again")
    assert repeatable_lines(again.dir) == repeatable_lines(finished_run.dir)


def test_evaluating_and_diagnosing_change_nothing_in_training(quick):
    noisy = *quick, "model.dropout=0.2", "balance={bias_rate: 0.01, scope: global}"
    watched = moe_train.train(None, *noisy, "eval.every=1", "log.diag_steps=5")
    unwatched = moe_train.train(None, *noisy, "eval.every=0")
    assert len(series(watched.dir, "val/loss")) == 5
    assert series(watched.dir, "grad/total") == series(unwatched.dir, "grad/total")
    assert watched.metrics["val/loss"] == unwatched.metrics["val/loss"]


def test_losses_ignore_the_balance_weights(quick):
    frozen = *quick, "optim.lr=0", "train.steps=1"
    light = moe_train.train(None, *frozen, "balance={load: 0, z: 0}").metrics
    heavy = moe_train.train(None, *frozen, "balance={load: 9, z: 9, entropy: 9}").metrics
    assert (light["val/loss"], light["train/loss"]) == (heavy["val/loss"], heavy["train/loss"])
    assert light["aux/total"] == 0 < heavy["aux/total"]


def test_each_source_has_its_validation_loss(quick):
    write_corpus(Path("a.jsonl"))
    write_jsonl(Path("b.jsonl"), [text.upper() for text in documents(400, seed=1)])
    sources = "data.train={lower: {path: a.jsonl, weight: 9}, upper: {path: b.jsonl, weight: 1}}"
    metrics = moe_train.train(None, *quick, sources, "train.steps=30", "optim.lr=1e-2").metrics
    assert metrics["val/lower/loss"] < metrics["val/loss"] < metrics["val/upper/loss"]


def test_the_dense_baseline_logs_no_routing(quick):
    result = moe_train.train(None, *quick, "model.moe.experts=0", "log.diag_steps=1")
    assert result.metrics["grad/mlp"] > 0
    assert not [name for name in result.metrics if re.match("moe/|grad/(router|experts)", name)]


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_an_fp32_warm_up_is_exact_and_then_ends(quick, precision):
    exact = series(moe_train.train(None, *quick).dir, "train/loss")
    mixed = moe_train.train(None, *quick, f"train={{precision: {precision}, fp32_warmup_steps: 2}}")
    losses = series(mixed.dir, "train/loss")
    assert [losses[step] == exact[step] for step in (1, 2, 3)] == [True, True, False]
    assert losses == pytest.approx(exact, rel=2e-3)


def poison(monkeypatch, calls):
    """Make the loss NaN in these training steps."""
    run, done = Causal.loss, []

    def poisoned(self, model, batch):
        done.extend([1] * model.training)
        return run(self, model, batch) * (math.nan if len(done) in calls else 1)

    monkeypatch.setattr(Causal, "loss", poisoned)


def test_a_non_finite_step_is_skipped_counted_and_reported(quick, monkeypatch, capsys):
    poison(monkeypatch, {2})
    folder = moe_train.train(None, *quick, "checkpoint.every=2").dir
    assert series(folder, "train/skipped_steps") == {1: 0, 2: 1, 3: 1, 4: 1, 5: 1}
    assert [loss is None for loss in series(folder, "train/loss").values()] == [0, 1, 0, 0, 0]
    assert "[skip] 2" in capsys.readouterr().out
    assert sorted(path.name[-1] for path in folder.glob("checkpoints/*")) == ["3", "4", "5"]


def test_many_in_a_row_stop_the_run_and_name_the_last_good_checkpoint(quick, monkeypatch):
    poison(monkeypatch, range(3, 99))
    with pytest.raises(TrainingError, match=r"3 steps in a row .*step-000002"):
        moe_train.train(
            None, *quick, "train={steps: 9, max_skipped_steps: 3}", "checkpoint.every=1"
        )


@pytest.mark.parametrize(
    "mistake", ["data.train=broken.jsonl", "data.text_field=body", "train.batch_size=4096"]
)
def test_bad_data_stops_the_run_before_a_model_has_memory_or_a_folder_is_made(
    quick, mistake, monkeypatch
):
    Path("broken.jsonl").write_text('{"text": "a"}\n{"text"\n')
    monkeypatch.delattr("moe_train.training.build.build_engine")
    with pytest.raises(UserError):
        moe_train.train(None, *quick, mistake)
    assert not Path("runs").exists()


def test_the_console_tells_the_story_of_the_run(quick, capfd):
    moe_train.train(None, *quick, "log={every: 4, diag_steps: 2, sample_tokens: 5}")
    out, err = capfd.readouterr()
    for pattern in (
        r"engine +Accelerate, one process\n +ranks +1 .*\n +precision +fp32\n +kernels +fused",
        r"parameters +18,160 total, 15,088 active",
        r"\[step\] 4/5  loss \S+  ppl \S+  tok/s \S+  mfu \S+  lr \S+  "
        r"entropy \S+  busiest \S+  k \S+  grad \S+",
        r"\[diag\] 2  gradient norms: total \S+  embedding",
        r"\[diag\] 2  largest expert gradients: L\d.E\d",
        r"\[diag\] 2  router weight norms: L0 \S+  L1",
        r"\[diag\] 2  expert utilisation \(25.0% is even\)",
        r"\[diag\] 2  output logits: mean \S+  std \S+  range",
        r"gradient norm +median \S+  p90 \S+  p99 \S+  max",
        r"peak memory +\d",
        r"Sample\n0-\d+",
    ):
        assert re.search(pattern, out), out
    assert not re.search(r"\[diag\] 3|\[step\] 3|WARNING|\x1b", out)
    assert all(line.startswith("[info]") for line in err.splitlines())


@pytest.mark.parametrize(("objective", "length"), [("causal", 32), ("denoise", 10 + 40)])
def test_the_sample_ends_where_the_model_s_positions_do(objective, length, quick, monkeypatch):
    monkeypatch.setattr(Writer, "text_of", lambda self, tokenizer, ids: decoded.append(ids) or "")
    decoded = []
    moe_train.train(None, *quick, f"objective.name={objective}", "log.sample_tokens=40")
    assert max(map(len, decoded)) == length


def test_logits_that_look_wrong_get_a_warning(quick, capsys):
    moe_train.train(None, *quick, "model.init_std=5", "log.diag_steps=1", "train.steps=1")
    assert "WARNING: the output logits are so large" in capsys.readouterr().out
