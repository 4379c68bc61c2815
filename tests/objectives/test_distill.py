"""Distillation against TRL's divergence on stock transformers models."""

import shutil

import pytest
import torch
from torch.nn.functional import cross_entropy
from trl.experimental.gkd import GKDTrainer

import moe_train
from moe_train.config.batching import Batching
from moe_train.data.corpus import prepare_corpus
from moe_train.data.packing import documents_in
from moe_train.data.sampler import Sampler
from moe_train.errors import UserError
from tests.families.tiny import saved as saved_family
from tests.support.families import saved, stock
from tests.support.models import assert_close
from tests.support.runs import series

ONE_STEP = (
    "optim={name: sgd, lr: 1, schedule: constant, warmup_steps: 0, weight_decay: 0}",
    "train={steps: 1, clip: 0, precision: fp32}",
    "balance={load: 0, z: 0}",
)


@pytest.mark.parametrize(
    ("student", "teacher", "temperature", "share"),
    [
        ("granitemoe", "llama", 2.0, 0.25),  # with scaled logits, from a dense model
        ("gemma2", "qwen2_moe", 1.0, 0.0),  # with capped logits, from an MoE
        ("mixtral", "lfm2_moe", 1.0, 0.0),  # from one that needs each document apart
    ],
)
def test_the_loss_and_the_gradients_are_trls(student, teacher, temperature, share, tuning):
    folder = saved_family(teacher) if teacher == "lfm2_moe" else saved(teacher)
    own = f"name: distill, teacher: {folder}, temperature: {temperature}, lm_share: {share}"
    settings = f"model.pretrained={saved(student)}", *tuning, *ONE_STEP, f"objective={{{own}}}"
    run = moe_train.train(None, *settings)

    data, model = moe_train.load_config(run.dir).data, stock(saved(student))
    stores = prepare_corpus(data, moe_train.load_tokenizer(run.dir)).train
    documents = list(documents_in(*Sampler(stores, data, Batching(1, 4, 1), 0).micro_batches(1, 0)))
    ours, theirs = (
        torch.cat([own(input_ids=x.input_ids, use_cache=False).logits for x in documents], 1)
        for own in (model, stock(folder))
    )
    targets, theirs = torch.cat([x.targets for x in documents], 1), theirs[..., :260].detach()
    kl = GKDTrainer.generalized_jsd_loss(ours, theirs, targets, beta=0, temperature=temperature)
    lm_loss = cross_entropy(ours[0], targets[0])
    (loss := (1 - share) * kl + share * lm_loss).backward()
    found = [series(run.dir, f"train/{name}")[1] for name in ("loss", "kl", "lm_loss")]
    assert found == pytest.approx([loss.item(), kl.item(), lm_loss.item()], rel=1e-5)
    stepped = {name: p.detach() - p.grad for name, p in model.named_parameters()}
    assert_close(dict(moe_train.load_model(run.dir, merge=True).named_parameters()), stepped)


def test_a_run_teaches_a_new_model_which_then_needs_it_no_more(quick, finished_run, corpus_file):
    teacher = shutil.copytree(finished_run.dir, "teacher")
    tokenizer = f"data={{tokenizer: {teacher}/checkpoints/step-000006/tokenizer, vocab_size: null}}"
    run = moe_train.train(
        None, *quick, tokenizer, "objective={name: distill, teacher: teacher}", "run.seed=1"
    )
    divergence = series(run.dir, "train/kl")
    assert divergence[5] < 0.8 * divergence[1]
    assert moe_train.evaluate(run.dir)["val/kl"] == pytest.approx(run.metrics["val/kl"], rel=1e-4)
    shutil.rmtree(teacher)
    assert "val/perplexity" in moe_train.evaluate(run.dir, corpus_file)


def test_a_teacher_with_another_tokenizer_is_refused(quick):
    with pytest.raises(UserError, match=r"objective.teacher: .* has another tokenizer"):
        moe_train.train(None, *quick, f"objective={{name: distill, teacher: {saved('llama')}}}")


def test_so_is_one_with_a_shorter_context(tuning):
    own = (
        f"objective={{name: distill, teacher: {saved('llama')}}}",
        "data={tokenizer: bytes, seq_len: 80}",
    )
    with pytest.raises(UserError, match="takes at most 64 tokens"):
        moe_train.train(None, *tuning, *own)
