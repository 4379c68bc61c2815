"""Each figure of `analyze`, against a hand calculation or NumPy."""

import json
import math
import statistics

import numpy as np
import pytest
import torch

import moe_train
from moe_train.analysis import routes
from moe_train.analysis.matrices import cka, matrix_metrics, pwcca
from moe_train.cli import main
from tests.support.text import write_corpus, write_jsonl


def noise(*shape, rank=None, seed=0):
    rng = np.random.default_rng(seed)
    rank = rank or min(shape)
    return (rng.normal(size=(shape[0], rank)) @ rng.normal(size=(rank, shape[1]))).astype(
        np.float32
    )


def test_matrix_metrics_match_a_hand_calculation():
    expected = {
        "effective_rank": 0.75**-0.75 * 0.25**-0.25,
        "condition_number": 3,
        "gini": (1 + 1 + 2 + 3 + 3) * 2 / (2 * 4 * 4),  # all pairs' gaps, over 2 n² times the mean
        "hoyer": 2 - 4 / math.sqrt(10),
        "frobenius": math.sqrt(10),
        "spectral": 3,
        "nuclear": 4,
    }
    assert matrix_metrics(torch.tensor([[0, -3.0], [1, 0]])) == pytest.approx(expected)


@pytest.mark.parametrize("rank", [1, 3, 7])
def test_matrix_metrics_match_numpy_at_any_rank(rank):
    matrix = noise(12, 7, rank=rank)
    singular = np.sqrt(np.linalg.eigvalsh((m := matrix.astype(float)).T @ m)[-rank:])
    sizes = abs(m).ravel()
    share = singular / singular.sum()
    expected = {
        "effective_rank": np.prod(share**-share),
        "condition_number": np.linalg.cond(m) if rank == 7 else math.inf,
        "gini": abs(sizes[:, None] - sizes).mean() / (2 * sizes.mean()),
        "hoyer": (84**0.5 - sizes.sum() / np.linalg.norm(m)) / (84**0.5 - 1),
        **{
            name: np.linalg.norm(m, kind)
            for name, kind in [("frobenius", "fro"), ("spectral", 2), ("nuclear", "nuc")]
        },
    }
    assert matrix_metrics(torch.tensor(matrix)) == pytest.approx(expected, rel=1e-6)


def test_an_idle_expert_s_zeros_and_a_diverged_matrix_give_no_made_up_figure():
    zeros = matrix_metrics(torch.zeros(3, 3))
    assert [name for name, value in zeros.items() if value != 0] == [
        "condition_number",
        "gini",
        "hoyer",
    ]
    assert all(map(math.isnan, matrix_metrics(torch.full((2, 2), math.inf)).values()))
    assert math.isnan(pwcca(torch.ones(5, 2), torch.rand(5, 2)))


@pytest.mark.parametrize("ranks", [(6, 6), (3, 6), (4, 2)])
def test_cka_and_pwcca_match_their_textbook_forms_at_any_rank(ranks):
    first, second = (noise(40, 6, rank=rank, seed=seed) + 3 for seed, rank in enumerate(ranks))
    centring = np.eye(40) - 1 / 40
    x, y = centring @ first, centring @ second
    k, m = x @ x.T, y @ y.T
    assert cka(torch.tensor(first), torch.tensor(second)) == pytest.approx(
        np.trace(k @ m) / np.sqrt(np.trace(k @ k) * np.trace(m @ m))
    )
    # The canonical variates are the eigenvectors of the two projections' product.
    onto_x, onto_y = (z @ np.linalg.pinv(z, rcond=1e-5) for z in (x, y))
    squares, variates = (
        part[..., -min(ranks) :] for part in np.linalg.eigh(onto_x @ onto_y @ onto_x)
    )
    weights = abs(variates.T @ x).sum(1)
    expected = weights @ np.sqrt(squares) / weights.sum()
    assert pwcca(torch.tensor(first), torch.tensor(second)) == pytest.approx(expected, rel=1e-5)
    turned = torch.tensor(first) @ torch.linalg.qr(torch.tensor(noise(6, 6)))[0] * 5
    assert [f(torch.tensor(first), turned) for f in (cka, pwcca)] == pytest.approx([1, 1])


def test_routing_metrics_match_a_hand_calculation():
    now = torch.tensor([[1, 1, 0], [1, 0, 1], [1, 1, 0], [0, 0, 1]]).bool()
    final = torch.tensor([[1, 1, 0], [0, 1, 1], [1, 0, 0], [0, 0, 1]]).bool()
    assert routes.saturation(now, final) == pytest.approx(5 / 6)
    assert routes.churn(now, final) == 0.5
    assert routes.coactivation(now).tolist() == [[1, 2 / 3, 1 / 3], [1, 1, 0], [0.5, 0, 1]]
    stacks = [torch.tensor([[[3.0]], [[0]], [[-3]]]), torch.tensor([[[4.0]], [[2]], [[-4]]])]
    assert routes.similarity(stacks)[0].tolist() == pytest.approx([1, 0.8, -1])
    counts = routes.counts_by_source(now, torch.tensor([0, 0, 1, 1]), 2)
    assert counts.tolist() == [[2, 1, 1], [1, 1, 1]]
    cases = {1: [[4, 0], [0, 4]], 0: [[3, 1], [6, 2]], 0.5: [[2, 2, 0], [0, 2, 2]]}
    assert [
        routes.specialisation(torch.tensor(c).double()) for c in cases.values()
    ] == pytest.approx(list(cases))
    assert math.isnan(routes.specialisation(counts[:1]))


def test_an_expert_s_typical_tokens_are_those_that_it_takes_above_chance():
    ids = torch.tensor([5] * 8 + [7] * 3 + [8] * 2 + [9])
    first = torch.tensor([1, 0] * 4 + [1] * 3 + [0] * 3).bool()
    assert routes.typical_tokens(torch.stack([first, ~first], 1), ids) == [[7], [8]]


@pytest.fixture(scope="module")
def run(quick, tmp_path_factory):
    folder = tmp_path_factory.mktemp("analysed")
    sums = write_jsonl(folder / "sums.jsonl", [f"{n}+{n * 7}={n * 8};" * 4 for n in range(300)])
    data = f"data.train={{prose: {write_corpus(folder / 'prose.jsonl')}, sums: {sums}}}"
    own = (
        "dynamics={enabled: true, rows: 8}",
        "checkpoint={every: 10, keep: 1}",
        "train.steps=30",
        "optim.lr=0.01",
    )
    return moe_train.train(None, *quick, data, *own, f"run.dir={folder}/run").dir


def test_a_run_s_metrics_end_at_the_last_checkpoint(run):
    found, weights = moe_train.analyze(run), moe_train.load_model(run, merge=True).state_dict()
    name = "model.layers.1.mlp.experts.down_proj"
    [*_, last] = [row for row in found.matrices if (row["kind"], row["name"]) == ("weights", name)]
    assert [own["spectral"] for own in last["experts"]] == pytest.approx(
        np.linalg.norm(weights[name], 2, (1, 2))
    )
    outputs = [row for row in found.matrices if row["name"] == "model.layers.1.mlp"]
    assert outputs[0]["cka"] < outputs[1]["cka"] < outputs[2]["cka"] == pytest.approx(1)
    first, _, final = (row for row in found.routing if row["layer"] == 1)
    assert first["saturation"] < final["saturation"] == 1
    assert math.isnan(first["churn"])
    flat = np.concatenate(
        [weights[name].flatten(1), weights[name.replace("down", "gate_up")].flatten(1)], 1
    )
    unit = flat / np.linalg.norm(flat, axis=1, keepdims=True)
    np.testing.assert_allclose(final["similarity_matrix"], unit @ unit.T, atol=1e-6)
    assert 0 < final["specialisation"] < 1
    assert sum(row["share_by_source"]["sums"] for row in found.experts) == pytest.approx(2)


def test_the_command_prints_tables_or_strict_json(run, finished_run, capsys):
    assert main(["analyze", str(run), "--json"]) == 0
    found = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
    assert found["routing"][0]["churn"] is None
    assert main(["analyze", str(run)]) == 0
    assert "effective_rank" in capsys.readouterr().out
    assert main(["analyze", str(finished_run.dir)]) == 2
    assert "has no saved dynamics" in capsys.readouterr().err


def test_idle_experts_are_left_out_of_a_median_and_one_probe_gets_a_warning(quick, caplog):
    own = "dynamics={enabled: true, rows: 1}", "data.seq_len=4", "model.moe.experts=32"
    found = moe_train.analyze(moe_train.train(None, *quick, *own).dir)
    row = next(r for r in found.matrices if r["kind"] == "gradients" and "experts" in r)
    norms = [own["frobenius"] for own in row["experts"]]
    assert norms.count(0) > 16
    assert row["frobenius"] == statistics.median_low(norm for norm in norms if norm)
    assert "has one probe" in caplog.text
