"""Sampling inside a run, where each rank has other prompts and a pass may need them all."""

import json

import pytest

import moe_train
from moe_train.models.generation import Sampling
from moe_train.sampling import sampler
from moe_train.sampling.records import Prompt
from tests.families import tiny
from tests.support import families
from tests.support.layouts import assert_same_run, sampled, train_on
from tests.support.sampling import ids_by_key, mixed_prompts


class Writing(moe_train.Callback):
    """Before step 1 the last rank has no prompts, and before step 2 the first has a bad one."""

    def before_step(self, run):
        prompts = mixed_prompts((21, 1, 5, 9, 5))
        if run.ranks > 1:
            shares = [prompts, []] if run.step == 1 else [prompts[:2], prompts[2:]]
            prompts = shares[run.rank]
        sampling = Sampling(8, run.device, temperature=1)
        with run.model() as model, pytest.MonkeyPatch.context() as patch:
            patch.setattr(sampler, "_CPU_PREFILL_TOKENS", 16)
            written = ids_by_key(model, prompts, sampling, slots=3, ranks=run.lockstep)
            if run.step == 2 and run.rank == 0:
                with pytest.raises(moe_train.UserError, match="no tokens"):
                    ids_by_key(model, [Prompt(0, [])], sampling, ranks=run.lockstep)
            elif run.step == 2:
                assert ids_by_key(model, prompts[:1], sampling, ranks=run.lockstep)
        rows = [[run.step, *key, ids] for key, ids in written.items()]
        (run.dir / f"written-{run.step}-{run.rank}.json").write_text(json.dumps(rows))


def written_in(folder):
    files = folder.glob("written-*.json")
    return sorted(row for path in files for row in json.loads(path.read_text()))


LAYOUTS = "ddp", "fsdp", "zero1", "zero2", "zero3", "zero2+ep2", "fsdp+ep2", "ddp+sp2"
UNUSUAL = "nemotron_h", "qwen3_5_moe", "deepseek_v4", "deepseek_v32"


@pytest.mark.parametrize(
    ("family", "layout"),
    sampled(
        [("granitemoe", layout) for layout in LAYOUTS]
        + [(family, "zero3") for family in UNUSUAL]
        + [("paths", "zero3"), ("paths", "fsdp+ep2")],
        [("granitemoe", "zero3")],
    ),
)
def test_ranks_write_what_one_process_does_and_train_on_alike(family, layout, quick, tuning):
    if family == "paths":
        start = *quick, "model.paths.enabled=true"
    else:
        saved = tiny.saved if family in UNUSUAL else families.saved
        start = *tuning, f"model.pretrained={saved(family)}"
    overrides = (
        *start,
        "optim={name: sgd, lr: 0.05}",
        "train={steps: 2, batch_size: 2, micro_batch_size: 1}",
        f"train.callbacks={__name__}:Writing",
    )
    expected, actual = (train_on(name, 2, None, *overrides) for name in ("single", layout))
    assert len(written_in(expected)) == 12
    assert written_in(actual) == written_in(expected)
    assert_same_run(actual, expected)
