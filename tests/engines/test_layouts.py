"""`moe_train.train` on several ranks, against one process."""

import json
from itertools import pairwise

import pytest

import moe_train
from moe_train.config.named_layouts import WITH_EXPERT_PARALLEL, WITHOUT_EXPERT_PARALLEL
from moe_train.data.corpus import prepare_corpus
from tests.support.layouts import assert_same_run, copy_until, sampled, train_on
from tests.support.runs import repeatable_lines, series

SETTINGS = (
    "optim={name: sgd, lr: 0.5, momentum: 0.5}",
    "train={batch_size: 24, micro_batch_size: 3, clip: 0.2, component_clip: {attention: 0.05}}",
    "balance={load: 0.3, z: 0.05, importance: 0.2, entropy: 0.4, bias_rate: 0.01}",
    "model={init_std: 0.1, moe: {shared_experts: 1, expert_size: 11}}",
    "log={diag_steps: 1, sample_tokens: 3}",
    "data.val_fraction=0.05",
)
SPREAD = [f"{name}+ep2" for name in WITH_EXPERT_PARALLEL]
SPLIT = ["ddp+sp2", "zero2+sp2", "zero1+ep2+sp2", "zero3+ep2+sp2", "fsdp+ep2+sp2"]
TWO_RANKS = [*WITHOUT_EXPERT_PARALLEL, *SPREAD, *SPLIT]


def assert_same_losses_and_norms(actual, expected, steps, tolerance):
    norms = [name for name in repeatable_lines(expected)[0] if name.startswith("grad/")]
    for name in ["train/loss", *norms]:
        ours, theirs = series(actual, name), series(expected, name)
        assert [ours[s] for s in steps] == pytest.approx([theirs[s] for s in steps], rel=tolerance)


@pytest.fixture(scope="module")
def one_process(quick, tmp_path_factory):
    own = f"run.dir={tmp_path_factory.mktemp('one')}", "train.micro_batch_size=24"
    folder = train_on("single", 1, None, *quick, *SETTINGS, *own)
    assert list(series(folder, "grad_clipped/total").values()) == pytest.approx([0.2] * 5, rel=1e-4)
    assert min(series(folder, "grad/attention").values()) > 0.05
    # The validation rows divide neither over the ranks nor into micro-batches.
    rows = (
        prepare_corpus(moe_train.load_config(folder / "config.yaml").data).val["data"].row_count(32)
    )
    assert rows % 2
    assert rows % 3
    return folder


@pytest.mark.parametrize(
    ("layout", "ranks"),
    sampled(
        [(name, ranks) for name in TWO_RANKS for ranks in (2, 4)]
        + [("zero2+ep4", 4), ("zero3+ep4+sp2", 4)],
        [
            ("ddp", 2),
            ("fsdp+ep2", 2),
            ("zero1", 2),
            ("zero3_offload", 2),
            ("zero0+ep2", 2),
            ("zero2+ep2", 4),
            ("zero3+ep2+sp2", 4),
        ],
    ),
)
def test_every_metric_and_weight_matches_one_process(layout, ranks, quick, one_process):
    assert_same_run(train_on(layout, ranks, None, *quick, *SETTINGS), one_process)


@pytest.mark.parametrize("layout", sampled([(n,) for n in TWO_RANKS], [("zero0+ep2",)]))
def test_bf16_agrees_with_one_process_within_its_rounding(layout, quick):
    # With every expert in use, rounding can flip no route.
    overrides = *quick, *SETTINGS, "train.precision=bf16", "model.moe.top_k=4"
    expected = train_on("single", 1, None, *overrides)
    assert_same_losses_and_norms(train_on(layout, 2, None, *overrides), expected, range(1, 6), 2e-2)


@pytest.mark.parametrize(
    ("layout", "precision"),
    sampled(
        [(name, precision) for name in TWO_RANKS for precision in ("fp32", "bf16")]
        + [("zero3", "fp16")],
        [("zero2+ep2", "bf16"), ("fsdp", "fp32")],
    ),
)
def test_adamw_resumes_bit_for_bit_on_the_same_layout(layout, precision, quick):
    dropout = 0 if "+sp" in layout else 0.1
    overrides = "checkpoint.every=3", f"train.precision={precision}", f"model.dropout={dropout}"
    unbroken = train_on(layout, 2, None, *quick, *overrides, "train.activation_checkpointing=true")
    assert_same_run(train_on(layout, 2, copy_until(unbroken, 3)), unbroken, 0)


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("layout", "recompute"), [("ddp", True), ("fsdp", False), ("zero2+ep2", False)]
)
def test_compiled_blocks_match_one_process(layout, recompute, quick, one_process):
    own = "train.compile=true", f"train.activation_checkpointing={recompute}"
    assert_same_run(train_on(layout, 2, None, *quick, *SETTINGS, *own), one_process)


def test_a_checkpoint_resumes_on_another_layout(quick):
    """Each layout takes five steps from the previous one's checkpoint, and five more of its own."""
    settings = "optim.schedule=constant", "checkpoint.every=5", "balance.bias_rate=0.01"
    folders = [train_on("single", 1, None, *quick, *settings, "train.steps=10")]
    for leg, layout in enumerate(["zero3+ep2", "zero2+ep2", "fsdp", "single"], 1):
        source = copy_until(folders[-1], 5 * leg)
        folders.append(train_on(layout, 2, source, f"train.steps={5 * leg + 10}"))
    for leg, (before, after) in enumerate(pairwise(folders), 1):
        assert_same_losses_and_norms(after, before, range(5 * leg + 1, 5 * leg + 6), 1e-5)

    for folder, last in zip(folders[1:4], (15, 20, 25), strict=True):
        manifest = json.loads((folder / f"checkpoints/step-{last:06d}/manifest.json").read_text())
        sizes = [manifest["files"][f"model-0000{rank}.safetensors"]["size"] for rank in (0, 1)]
        assert sizes[0] == pytest.approx(sizes[1], rel=0.25)  # nothing was gathered
