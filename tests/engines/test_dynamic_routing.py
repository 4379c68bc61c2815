"""Every kind of routing, and Muon, on several ranks."""

import pytest

import moe_train
from tests.support.layouts import assert_same_run, copy_until, sampled, train_on
from tests.support.routing import KINDS

LAYOUTS = ["zero2", "zero3", "zero2+ep2", "zero3+ep2+sp2"]
MUON = "optim.name=muon", "model.moe={dense_layers: 1, expert_size: 11}"
QUANTILE = "balance={bias_rule: quantile, bias_rate: 1}", "model.moe.router=sigmoid"
CASES = {**KINDS, "muon": MUON, "fast": (*MUON, "optim.muon_cubic_rounds=4", *QUANTILE)}


@pytest.mark.parametrize(
    ("kind", "layout"),
    sampled(
        [(kind, layout) for kind in CASES for layout in LAYOUTS]
        + [
            (kind, layout)
            for kind in ("everything", "muon")
            for layout in ("ddp", "fsdp", "zero0+ep2", "zero3_offload", "fsdp+ep2")
        ],
        [("everything", "zero3+ep2+sp2"), ("groups", "zero2+ep2"), ("fast", "zero2+ep2")],
    ),
)
def test_verify_passes(kind, layout, quick):
    found = moe_train.verify(None, *quick, "balance.bias_rate=0.01", *CASES[kind], layouts=[layout])
    assert [step.mismatches for step in found.layouts[layout]] == [[], [], []]


@pytest.mark.parametrize(
    ("kind", "layout"),
    sampled(
        [(kind, layout) for kind in CASES for layout in ("single", *LAYOUTS)],
        [*((kind, "single") for kind in CASES), ("muon", "zero3")],
    ),
)
def test_a_resume_is_exact_with_the_controllers_state(kind, layout, quick):
    own = "checkpoint.every=3", "balance={bias_rate: 0.01, scope: global}", "log.diag_steps=1"
    unbroken = train_on(layout, 2, None, *quick, *own, *CASES[kind])
    assert_same_run(train_on(layout, 2, copy_until(unbroken, 3)), unbroken, 0)


@pytest.mark.parametrize(
    ("layout", "ranks"),
    sampled(
        [("fsdp", 4), ("zero1", 4), ("zero2+ep2", 4), ("zero3+ep2", 4), ("zero3", 3)],
        [("zero3", 3)],
    ),
)
def test_muon_matches_one_process_wherever_the_ranks_cut_its_matrices(layout, ranks, quick):
    overrides = *quick, *MUON, "train={batch_size: 12, steps: 3}", "optim.eps=1e-3"
    expected = train_on("single", 1, None, *overrides)
    assert_same_run(train_on(layout, ranks, None, *overrides), expected, 1e-4)
