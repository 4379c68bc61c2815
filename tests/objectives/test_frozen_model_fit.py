"""What a teacher or a reference must share with the model that it serves."""

import pytest
import torch

import moe_train
from moe_train.errors import UserError
from tests.support.families import saved, stock
from tests.support.new_tokens import chat_tokenizer, write_chats
from tests.support.pairs import dpo_settings, pairs
from tests.support.runs import series


def test_a_teachers_further_tokens_count_for_nothing(tuning):
    model = stock(saved("llama"))
    with torch.no_grad():
        model.model.norm.weight.mul_(2)
        model.save_pretrained("student")
        model.config.tie_word_embeddings = False
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
        model.lm_head.weight[259] *= 10
    model.save_pretrained("teacher")
    models = chat_tokenizer("student"), chat_tokenizer("teacher", "<think>")

    def distil(student, teacher):
        settings = f"model.pretrained={student}", f"objective={{name: distill, teacher: {teacher}}}"
        return moe_train.train(None, *tuning, *settings, "train.steps=1").dir

    assert series(distil(*models), "val/kl")[0] == pytest.approx(0, abs=1e-6)
    with pytest.raises(UserError, match="id 259 is not '<think>'"):
        distil(*reversed(models))


def test_a_teacher_serves_sequences_beyond_its_limit_if_each_document_is_within_it(quick):
    stock(saved("llama")).save_pretrained("teacher")
    data = f"train: {write_chats()}, tokenizer: {chat_tokenizer('teacher')}, seq_len: 80"
    settings = "objective={name: distill, teacher: teacher}", f"data={{{data}}}", "train.steps=1"
    others = (key for key in quick if not key.startswith("data.vocab_size"))
    assert moe_train.train(None, *others, *settings).metrics["train/kl"] > 0


def test_dpo_takes_longer_sequences_than_the_run_that_it_starts_from(finished_run, tuning):
    settings = dpo_settings(pairs(40), pairs(4, seed=1))
    run = moe_train.train(None, *tuning, f"run.init_from={finished_run.dir}", *settings).dir
    assert (
        moe_train.load_config(run).data.seq_len
        > moe_train.load_config(finished_run.dir).data.seq_len
    )
    assert series(run, "val/loss")[0] == pytest.approx(torch.tensor(2.0).log().item())
    assert moe_train.evaluate(run)["val/loss"] == pytest.approx(series(run, "val/loss")[5])
