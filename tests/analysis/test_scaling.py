import html
import math
import re
import shlex
from pathlib import Path

import numpy as np
import pytest

import moe_train
from moe_train.analysis.report.forecast import Forecast
from moe_train.analysis.scaling import Scaling, Trial
from moe_train.cli import main
from moe_train.errors import UserError

BUDGETS = 1e12, 2e12, 4e12, 8e12, 16e12


def lowest_loss(flops):
    return 0.8 + 0.9 * (flops / 1e12) ** -0.2


def best_depth(flops):
    return 4 * (flops / 1e12) ** 0.25


def test_it_recovers_a_known_law_and_its_best_depth():
    trials = [
        Trial(flops, depth, [lowest_loss(flops) + 0.05 * math.log(depth / best_depth(flops)) ** 2])
        for flops in BUDGETS
        for depth in range(2, 12)
    ]
    scaling = Scaling(trials)
    prediction, _ = scaling.predict(81e12)
    assert all(curve.is_bracketed for curve in scaling.isoflops)
    assert prediction.depth == 12
    assert prediction.bits_per_byte == pytest.approx(lowest_loss(81e12), rel=0.003)
    assert prediction.low < lowest_loss(81e12) < prediction.high


def test_a_depth_that_has_only_just_taken_the_lead_is_followed_along_its_own_curve():
    laws = {1: lambda x: 1.5 + 0.2 * x**-0.5, 2: lambda x: 0.5 + 1.4 * x**-0.2, 3: lambda x: 3}
    trials = [Trial(x * 1e12, depth, [laws[depth](x)]) for x in (1, 2, 4, 8) for depth in laws]
    scaling = Scaling(trials)
    prediction, _ = scaling.predict(40e12)
    assert [curve.best.depth for curve in scaling.isoflops] == [1, 1, 2, 2]
    assert prediction.depth == 2
    assert prediction.bits_per_byte == pytest.approx(laws[2](40), rel=0.003)


def test_the_interval_covers_about_nine_runs_in_ten_and_widens_with_the_reach():
    random = np.random.default_rng(0)

    def runs(flops, seeds):
        return list(lowest_loss(flops) * (1 + 0.01 * random.normal(size=seeds)))

    covered = []
    for _ in range(40):
        scaling = Scaling([Trial(flops, 2, runs(flops, 3)) for flops in BUDGETS])
        near, _ = scaling.predict(80e12)
        covered += [near.low < loss < near.high for loss in runs(80e12, 10)]
    assert 0.8 < np.mean(covered) < 0.98
    far, _ = scaling.predict(8000e12)
    assert far.high - far.low > near.high - near.low


def test_a_far_prediction_has_a_depth_that_size_takes():
    scaling = Scaling(
        [Trial(flops, n + 1, [lowest_loss(flops)]) for n, flops in enumerate(BUDGETS)]
    )
    prediction, _ = scaling.predict(1e24)
    assert moe_train.load_config(None, f"size.depth={prediction.depth}").model.layers == 64


@pytest.mark.parametrize(("losses", "is_doubted"), [((3, 2, 1.5), False), ((3, 2, 2.1), True)])
def test_it_is_doubted_if_a_larger_budget_did_worse(losses, is_doubted):
    scaling = Scaling([Trial(BUDGETS[n], 2, [loss]) for n, loss in enumerate(losses)])
    prediction, law = scaling.predict(1e14)
    caveats = Forecast(
        isoflops=scaling.isoflops, law=law, prediction=prediction, command=""
    ).caveats
    assert any("did worse" in caveat for caveat in caveats) == is_doubted


@pytest.mark.matrix
def test_a_sweep_over_size_prints_a_command_that_trains_the_larger_run(corpus_file, capsys):
    job = (
        f"data={{train: {corpus_file}, tokenizer: bytes}}",
        "log={mlflow: false, sample_tokens: 0, diag_steps: 0, peak_tflops: 1}",
        "dynamics.enabled=false",
        "size.depth=1",
    )
    arguments = ["sweep", "fast", *job, "run.dir=laws", "--vary", "size.flops=2e9,4e9,8e9"]
    assert main([*arguments, "--predict", "2e10"]) == 0
    output = capsys.readouterr().out
    assert "At 2e10 FLOPs, expect" in output
    assert "the best depth is the first or the last" in output
    [command] = (shlex.split(line) for line in output.splitlines() if "moe-train train" in line)
    assert command[2:] == ["fast", *job[:3], "size.flops=2e10", "size.depth=1"]
    assert main(command[1:]) == 0
    assert "A chart: IsoFLOP curves" in Path("laws/report.html").read_text()

    trials = [str(config.parent) for config in Path("laws").glob("*/config.yaml")]
    assert main(["report", *trials, "--with-text"]) == 0
    page = html.unescape(Path("comparison.html").read_text())
    command = shlex.split(re.findall("<pre>(moe-train train .*?)</pre>", page)[0])
    config = moe_train.load_config(*command[2:])
    assert (config.size.flops, config.data.tokenizer, config.run.dir) == (4e10, "bytes", None)
    page = moe_train.report(*Path("laws").glob("*seed*")).read_text()
    assert "At 4e10 FLOPs, expect" in page


def test_a_prediction_from_too_few_budgets_is_refused_before_any_run():
    with pytest.raises(UserError, match="at least 3 budgets"):
        moe_train.sweep("fast", "data.train=builtin", vary={"size.flops": "1e9,2e9"}, predict=1e12)
    assert not Path("runs").exists()
