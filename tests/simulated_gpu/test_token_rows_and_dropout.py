"""LoRA's dropout and the rows of new tokens, in bf16 on the simulated GPU."""

import pytest

from tests.support.cuda.ranks import on_gpus
from tests.support.cuda.runs import GROUPED, recorded_run
from tests.support.families import saved
from tests.support.layouts import train_on
from tests.support.new_tokens import chat_tokenizer, write_chats
from tests.support.runs import series


@pytest.mark.matrix
@pytest.mark.parametrize("layout", ["fsdp", "zero3+ep2"])
def test_they_take_the_steps_of_one_fp32_process_within_rounding(layout, tuning):
    settings = (
        *tuning,
        f"model.pretrained={saved('qwen3_moe', wide=True)}",
        f"data={{train: {write_chats()}, tokenizer: {chat_tokenizer('larger', '<a>', '<b>')}}}",
        "train={batch_size: 8, micro_batch_size: 2, lora: {rank: 8, dropout: 0.2}}",
        "optim.lr=0.003",
    )
    exact = train_on("single", 1, None, *settings)
    run, _ = on_gpus(2, recorded_run, layout, None, *settings, GROUPED, "train.precision=bf16")
    for name, roundings in {"train/loss": 2, "grad/embedding": 8}.items():
        assert series(run.dir, name) == pytest.approx(series(exact, name), rel=roundings * 2**-8)
    assert not [wait for wait in run.step.waits.elements() if "finetune" in wait.place]
