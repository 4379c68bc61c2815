"""The masked and denoising objectives, on text and on bits."""

import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import moe_train
from moe_train.cli import main
from moe_train.config.objective import ObjectiveConfig
from moe_train.data.packing import as_batch
from moe_train.extensions.bits.codec import COMPRESSED, RAW, SPELLINGS, in_view, to_bits
from moe_train.models.builder import backbone_config
from moe_train.models.generation import Sampling
from moe_train.models.readout import hidden_states
from moe_train.objectives.factory import make_objective
from moe_train.objectives.objective import Objective
from moe_train.objectives.spans import span_places
from tests.support.models import assert_close, tiny_model
from tests.support.rigging import Scripted
from tests.support.runs import lines_of, series


def objective_of(*overrides, step=1):
    config = moe_train.load_config(None, *overrides)
    bits = config.data.tokenizer == "bits"
    objective = make_objective(
        config, backbone_config(config, len(SPELLINGS) if bits else 50, bits=bits)
    )
    objective.step = step
    return objective


def test_a_hand_worked_masked_row(monkeypatch):
    # floor(0.45 x 9) = 4 positions: spans of 1 and 3, after 1 and after 4 positions that stay.
    script = Scripted(
        geometric=[3, 2, 5, 1],
        choice=[4, 1],
        permutation=[1, 3],
        random=[0.9, 0.05, 0.15, 0.5],
        integers=[40] * 10,
    )
    monkeypatch.setattr(Objective, "generators", lambda *_: [script])
    row = as_batch(
        {"input_ids": torch.arange(10, 20)[None], "attention_mask": (torch.arange(10) < 9)[None]}
    )
    batch = objective_of("objective={name: masked, mask_rate: 0.45}").prepare(row)
    assert batch.input_ids[0].tolist() == [10, 0, 12, 13, 14, 40, 16, 0, 18, 0]
    assert batch.features["masked"][0].nonzero()[:, 0].tolist() == [1, 7]
    assert batch.targets[0].tolist() == [-100, 11, -100, -100, -100, 15, 16, 17, -100, -100]


def test_a_hand_worked_noisy_row(monkeypatch):
    # Halfway through the curriculum the level is 0.5 x 0.8.
    script = Scripted(random=[0.8, 0.39, 0.41, 0.0, 0.0], integers=[40, 41, 42, 43])
    monkeypatch.setattr(Objective, "generators", lambda *_: [script])
    row = as_batch(
        {"input_ids": torch.tensor([[5, 6, 7, 8]]), "attention_mask": torch.tensor([[1, 1, 1, 0]])}
    )
    objective = objective_of("objective={name: denoise, curriculum_steps: 10}", step=5)
    batch = objective.prepare(row)
    assert (batch.input_ids.tolist(), batch.targets.tolist()) == (
        [[40, 6, 42, 0]],
        [[5, 6, 7, -100]],
    )
    assert batch.features["noise_level"].tolist() == pytest.approx([0.4])
    metrics = objective.metrics(
        "val", objective.tally(batch, torch.tensor([[5, 6, 9, 0]])), objective.count(batch)
    )
    assert (metrics["val/accuracy"], metrics["val/copy_accuracy"]) == pytest.approx((2 / 3, 1 / 3))


@given(
    st.integers(0, 200),
    st.integers(1, 100),
    st.sampled_from(["geometric", "poisson"]),
    st.integers(0, 99),
)
def test_spans_cover_exactly_the_floor_of_the_rate(length, percent, lengths, seed):
    settings = ObjectiveConfig(name="masked", mask_rate=percent / 100, span_lengths=lengths)
    places = span_places(length, np.random.default_rng(seed), settings).tolist()
    assert len({*places} & {*range(length)}) == len(places) == percent * length // 100


@pytest.mark.parametrize(("lengths", "variance"), [("geometric", 12), ("poisson", 3)])
def test_span_lengths_have_their_distribution(lengths, variance):
    settings = ObjectiveConfig(name="masked", span_mean=4, span_lengths=lengths)
    places = span_places(200_000, np.random.default_rng(0), settings)
    spans = [len(list(run)) for _, run in itertools.groupby(places - np.arange(len(places)))]
    assert (np.mean(spans), np.var(spans)) == pytest.approx((4, variance), rel=0.08)


def bit_rows(rows, data):
    return as_batch({"input_ids": torch.from_numpy(in_view(to_bits(data), RAW)).expand(rows, -1)})


def test_a_bit_flips_as_often_as_the_model_is_told_and_the_view_token_never():
    own = "objective.name=denoise", "data={tokenizer: bits, bits: {compress_prob: 0}}"
    batch = objective_of(*own).prepare(clean := bit_rows(20, bytes(range(256)) * 4))
    flipped = (batch.input_ids != clean.input_ids).float()
    assert flipped.mean(1).tolist() == pytest.approx(
        batch.features["noise_level"].tolist(), abs=0.02
    )
    assert 0.4 < batch.features["noise_level"].max() <= 0.5
    assert (flipped[:, 0].sum(), {*batch.targets[:, 0].tolist()}) == (0, {-100})


def test_the_compressed_view_ramps_up_by_a_cosine():
    own = "data={tokenizer: bits, bits: {compress_prob: 0.8, compress_warmup: 30}}"
    for step, share in {10: 0.2, 15: 0.4, 99: 0.8}.items():
        batch = objective_of(own, step=step).prepare(bit_rows(1000, b"C"))
        compressed = batch.input_ids[:, 0] == COMPRESSED
        assert compressed.float().mean() == pytest.approx(share, abs=0.04)
    targets = [SPELLINGS[id_] for id_ in batch.targets[compressed][0] if id_ >= 0]
    assert (targets, int(batch.valid[compressed][0].sum())) == (["0x1", "1x1", "0x4", "1x3"], 5)


@pytest.mark.parametrize("name", ["masked", "denoise"])
def test_noise_follows_the_row_and_the_step_but_validations_is_always_the_same(name):
    rows = as_batch({"input_ids": torch.arange(120).view(3, 40) % 50})

    def shown(step, seed=0, batch=rows):
        return (
            objective_of(f"objective.name={name}", f"run.seed={seed}", step=step)
            .prepare(batch)
            .input_ids
        )

    assert torch.equal(shown(1)[1:], shown(1, batch=rows.map(lambda tensor: tensor[1:])))
    assert not torch.equal(shown(1), shown(2))
    assert not torch.equal(shown(1), shown(1, seed=1))
    assert torch.equal(shown(0), shown(0, seed=1))


@pytest.mark.parametrize(
    "own",
    [
        "objective.name=masked",
        "objective.name=denoise model.attention=eager",
        "objective.name=masked model.connections.kind=layers",
    ],
)
def test_full_attention_sees_ahead_but_no_other_document_and_no_padding(own):
    model, ids = tiny_model(*own.split()), torch.arange(1, 11)[None]
    positions, mask = torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4, 5, 6]]), (ids < 9).long()
    packed = hidden_states(
        model, as_batch({"input_ids": ids, "position_ids": positions, "attention_mask": mask})
    )
    alone = [model.model(input_ids=part).last_hidden_state for part in (ids[:, :3], ids[:, 3:8])]
    assert_close(packed[:, :8], torch.cat(alone, 1), 1e-4)
    assert_close(
        model.model(input_ids=ids[:, 3:], attention_mask=mask[:, 3:]).last_hidden_state[:, :5],
        alone[1],
        1e-4,
    )
    assert not torch.allclose(
        model.model(input_ids=ids[:, :2]).last_hidden_state, alone[0][:, :2], atol=1e-3
    )


def test_a_masked_token_is_hidden_from_every_router_and_the_noise_level_is_heard():
    model = tiny_model("objective.name=masked", "model.moe.router=hash")
    hidden = torch.tensor([[False, True, False]])
    first, second = (
        model(input_ids=torch.tensor([[1, n, 3]]), masked=hidden).logits for n in (2, 9)
    )
    assert torch.equal(first, second)
    model, ids = tiny_model("objective.name=denoise"), torch.ones(2, 3).long()
    logits = model(input_ids=ids, noise_level=torch.tensor([0, 0.33])).logits
    assert_close(logits[0], model(input_ids=ids).logits[1])
    assert not torch.allclose(logits[0], logits[1], atol=1e-3)


def test_bits_per_byte_are_a_plain_loops_and_a_view_that_never_ran_says_nothing(quick, tmp_path):
    (tmp_path / "val.bin").write_bytes(b"aabc")  # rows of three bytes
    own = "data={tokenizer: bits, vocab_size: null, val: val.bin, bits: {compress_warmup: 10000}}"
    run = moe_train.train(None, *quick, own)
    model = moe_train.load_model(run.dir)
    for view, name in {RAW: "raw", COMPRESSED: "compressed"}.items():
        rows = [torch.from_numpy(in_view(to_bits(part), view)) for part in (b"aab", b"c")]
        nats = sum(
            torch.nn.functional.cross_entropy(
                model(row[None]).logits[0, :-1], row[1:], reduction="sum"
            )
            for row in rows
        )
        assert run.metrics[f"val/bits_per_byte_{name}"] == pytest.approx(
            nats.item() / math.log(2) / 4, rel=1e-5
        )
    assert run.metrics["val/compression_ratio"] == 36 / sum(len(row) - 1 for row in rows)
    assert run.metrics["val/baseline_bits_per_byte"] == pytest.approx(1.5)
    assert not [
        key
        for line in lines_of(run.dir)
        for key in line
        if key.startswith("train/") and "compressed" in key
    ]
    assert series(run.dir, "train/loss_raw") == pytest.approx(
        series(run.dir, "train/loss"), rel=1e-5
    )


@pytest.mark.parametrize(
    "own",
    [
        "data.tokenizer=bytes",
        "data.tokenizer=bits",
        "data={tokenizer: bits, bits: {compress_prob: 1}}",
    ],
)
def test_sampling_by_denoising_restores_what_the_model_knows(own):
    """The stand-in model is sure of a 1, or a run of one 1, at every position."""
    objective = objective_of("objective={name: denoise, rounds: 4}", "data.seq_len=19", own, step=0)
    levels = []
    bits = "bits" in own

    def model(input_ids, noise_level):
        levels.append(noise_level.item())
        assert input_ids.shape[1] <= 19
        logits = torch.zeros(*input_ids.shape, len(SPELLINGS))
        logits[..., [1, SPELLINGS.index("1x1")] if bits else 1] = 99
        return type("Output", (), {"logits": logits})

    prompt = [RAW if bits else 3, *[0] * 9]
    assert objective.extend(model, prompt, Sampling(30, torch.device("cpu"))) == prompt + [1] * 30
    assert levels[:4] == [level / (1 + bits) for level in (1, 0.75, 0.5, 0.25)]


def test_generating_bits_reports_parity_errors_and_goes_on(quick, caplog):
    run = moe_train.train(None, *quick, "data={tokenizer: bits, vocab_size: null}").dir
    text = moe_train.generate(run, "é", max_new_tokens=180)
    assert text.startswith("é")
    assert "of 22 bytes have a parity error" in caplog.text


def test_a_run_can_start_from_one_with_another_objective(finished_run, tuning):
    run = moe_train.train(
        None,
        *tuning,
        f"run.init_from={finished_run.dir}",
        "objective.name=masked",
        "optim.lr=1e-30",
    )
    theirs, ours = (
        moe_train.load_model(each.dir, merge=True).state_dict() for each in (finished_run, run)
    )
    assert ours.keys() - theirs.keys() == {"model.embed_mask.weight"}
    assert_close(ours["lm_head.weight"], theirs["lm_head.weight"])
    with pytest.raises(moe_train.UserError, match="continues no text"):
        moe_train.generate(run.dir)


@pytest.mark.parametrize(
    ("own", "cause"),
    [
        ("objective.name=final_value", "needs data.format=events"),
        ("objective.mask_rate=0.3", "no effect without objective.name=masked"),
        ("masked objective.mask_rate=0.01", "covers no position"),
        ("masked objective.kept=0.95", "at most 1"),
        ("denoise data.tokenizer=bits objective.max_noise=0.7", "up to 0.5"),
        ("bits data.seq_len=9", "at least 10"),
        ("data.bits.compress_prob=1", "no effect without data.tokenizer=bits"),
        ("events objective.name=denoise", "use masked"),
        ("events objective.name=next_occurrence", "needs objective.trigger_column"),
        ("events data.events.date_format=%d%d", "no format for strptime"),
        ("events data.events.stride=65", "from 1 to 64"),
        ("events data.events.weights.size=2", "not among the targets"),
        ("data.events.inputs=a", "no effect without data.format=events"),
        ("model.pretrained=any objective.name=masked", "train from scratch"),
    ],
)
def test_an_impossible_setting_exits_2(own, cause, capsys):
    assert main(["train", *own.split()]) == 2
    assert cause in capsys.readouterr().err
