"""The report, as a browser shows it."""

import base64
import io
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from matplotlib.image import imread

import moe_train
from moe_train.analysis.report.charts import thinned
from moe_train.analysis.report.comparison import ranked
from moe_train.analysis.report.history import read_history
from moe_train.analysis.report.measure import LOSS
from moe_train.analysis.report.single import single_page
from moe_train.cli import main
from moe_train.config.tree import to_yaml
from moe_train.tracking.loads import append_loads, read_loads, truncate_loads
from tests.support.browser import opened
from tests.support.rigging import collapsing
from tests.support.runs import REPOSITORY, series
from tests.support.text import documents, write_jsonl

MARKUP = "<img src=x onerror=alert(1)><script>alert(2)</script>$x^{$ {{ 7 * 7 }}"


@pytest.fixture(scope="module")
def runs(quick, tmp_path_factory):
    folder = tmp_path_factory.mktemp("reported")
    corpus = write_jsonl(folder / "marked.jsonl", [f"{MARKUP} {text}" for text in documents(100)])
    own = (
        "train={steps: 45, batch_size: 8}",
        "model.moe.experts=8",
        "dynamics.enabled=true",
        "eval.every=15",
    )

    def train(name, *overrides, source=None):
        return moe_train.train(source, *quick, *own, f"run.dir={folder}/{name}", *overrides).dir

    with collapsing(layer=1, from_step=10):
        found = {"collapsed": train("collapsed", "balance.load=0")}
    found |= {
        name: train(name, f"run.seed={seed}") for seed, name in enumerate(["healthy", "again"])
    }
    data = {"data": {"train": {MARKUP: str(corpus)}, "tokenizer": "bytes"}}
    marked = [o for o in quick if not o.startswith(("data.train", "data.vocab_size"))]
    named = (
        f"run.name={MARKUP}",
        "model.paths.enabled=true",
        "data.seq_len=96",
        f"run.dir={folder}/marked",
    )
    return found | {"marked": moe_train.train(data, *marked, "dynamics.enabled=true", *named).dir}


@pytest.mark.parametrize("width", [1200, 360])
def test_the_first_screen_tells_a_healthy_run_from_a_collapsed_one(browser, runs, width):
    healthy, collapsed = (
        opened(browser, moe_train.report(runs[n]), width) for n in ("healthy", "collapsed")
    )
    assert healthy.inner_text("h1") == "Healthy"
    assert collapsed.inner_text("h1") == "Unhealthy"
    assert collapsed.inner_text(".headline") == "Collapse in layer 1, from step 10."
    assert collapsed.locator(".alarms li").bounding_box()["y"] < 400
    assert collapsed.locator(".maps .bad").all_inner_texts() == ["Layer 1: alarm"]
    titles = ["Loss", "Gradient norm by component", "Busiest expert", "Router entropy"]
    assert healthy.locator("figcaption b").all_inner_texts() == titles


def test_the_heat_map_shows_the_collapse_where_and_when_it_was(browser, runs):
    source = opened(browser, moe_train.report(runs["collapsed"])).get_attribute(
        ".maps .bad img", "src"
    )
    pixels = imread(io.BytesIO(base64.b64decode(source.partition(",")[2])))
    redness = pixels[..., 0] - pixels[..., 2]
    assert pixels.shape[:2] == (8, 45)
    assert (redness[[1, 2], 9:] > 0.4).all()
    assert (np.delete(redness, [1, 2], 0)[:, 9:] < -0.3).all()
    assert not (redness[[1, 2], :9] > 0.6).any()


def test_text_from_data_and_names_stays_text(browser, runs):
    page = opened(browser, moe_train.report(runs["marked"]))
    assert (
        page.inner_text(".name")
        == page.locator(".passages figcaption").first.inner_text()
        == MARKUP
    )
    assert MARKUP in page.locator(".passages pre").first.inner_text()
    assert "Path shares" in page.locator("figcaption b").all_inner_texts()
    assert page.locator(".passages span[title=expert]").count() > 0
    compared = opened(browser, moe_train.report(runs["marked"], runs["healthy"]))
    assert MARKUP in compared.inner_text(".ranking")
    assert "are not ranked" in compared.inner_text("header")


@pytest.mark.parametrize("width", [1200, 360])
def test_a_comparison_ranks_configs_with_their_spread_over_seeds(browser, runs, width):
    names = "collapsed", "healthy", "again"
    assert main(["report", *(str(runs[name]) for name in names), "--out", "both.html"]) == 0
    page = opened(browser, "both.html", width)
    losses = [series(runs[name], "val/loss")[45] for name in names[1:]]
    [row] = [
        row for row in page.locator(".ranking tr").all_inner_texts() if "healthy, again" in row
    ]
    assert f"{np.mean(losses):.3f} ± {np.std(losses, ddof=1):.3f}" in row
    assert "(balance.load=0.01)" in row
    assert "collapsed: Collapse in layer 1" in page.inner_text(".alarms")
    against = [f"Validation loss against {unit}" for unit in ("tokens", "FLOPs", "training time")]
    assert page.locator("figcaption b").all_inner_texts()[:3] == against


def test_what_a_run_has_spent_follows_from_its_log(runs):
    run, steps = read_history(runs["healthy"]), np.array([45.0])
    tokens, speeds = (
        series(runs["healthy"], f"train/{name}") for name in ("tokens", "tokens_per_sec")
    )
    flops = moe_train.plan(runs["healthy"] / "config.yaml").flops_per_token
    assert run.spent("FLOPs", steps) == tokens[45] * flops
    seconds = sum((tokens[step] - tokens.get(step - 1, 0)) / speeds[step] for step in tokens)
    assert run.spent("seconds", steps) == pytest.approx(seconds)
    assert [len(entry.runs) for entry in ranked([run, read_history(runs["again"])], LOSS)] == [2]


def test_a_killed_run_and_one_from_before_alarms_have_reports_too(runs):
    killed = Path(shutil.copytree(runs["healthy"], "killed"))
    status = killed / "status.json"
    status.write_text(status.read_text().replace('"finished"', "null"))
    for name in ("metrics.jsonl", "loads.bin"):
        os.truncate(killed / name, (killed / name).stat().st_size // 2 + 3)
    shutil.rmtree(killed / "dynamics")
    assert "Still running, or killed. Last logged step 2" in moe_train.report(killed).read_text()
    (killed / "metrics.jsonl").write_text("")
    assert "Too early to say" in moe_train.report(killed).read_text()
    old = moe_train.report(REPOSITORY / "tests/fixtures/format-1/run", out="old.html")
    assert "Not watched" in old.read_text()


def test_a_report_overwrites_no_other_kind_of_file(runs, capsys):
    assert (
        main(["report", str(runs["healthy"]), "--out", str(runs["healthy"] / "config.yaml")]) == 2
    )
    assert main(["report", "nowhere"]) == 2
    assert "nowhere does not exist" in capsys.readouterr().err


def test_thinning_keeps_a_spike_of_one_step():
    values = np.ones(100_000)
    values[77_777], values[5] = 9, np.nan
    line = thinned("", "", np.arange(100_000.0), values)
    assert (len(line.x), line.band[1].max(), line.y[0]) == (400, 9, 1)


def test_the_loads_lose_only_what_came_after_a_resume_s_step():
    for step in (10, 20, 30):
        append_loads(Path("loads"), step, [0, 2], {}, np.full((2, 3), step / 8))
    os.truncate("loads", Path("loads").stat().st_size - 1)
    truncate_loads(Path("loads"), 15)
    append_loads(Path("loads"), 20, [0, 2], {}, np.ones((2, 3)))
    records = read_loads(Path("loads")).records
    assert (records["step"].tolist(), records["load"][:, 1, 2].tolist()) == ([10, 20], [1.25, 1])


def test_speed_is_over_the_whole_run_and_balance_over_its_last_tenth():
    Path("run").mkdir()
    Path("run/config.yaml").write_text(to_yaml(moe_train.load_config().model_dump(mode="json")))
    logged = {50: (10, 9.0), 90: (40, 9.0), 95: (5, 2.0), 100: (1000, 4.0)}
    Path("run/metrics.jsonl").write_text(
        "".join(
            json.dumps(
                {
                    "step": step,
                    "train/tokens": 2 * step,
                    "train/tokens_per_sec": speed,
                    "moe/max_load": load,
                }
            )
            + "\n"
            for step, (speed, load) in logged.items()
        )
    )
    [entry] = ranked([read_history(Path("run"))], LOSS)
    assert entry.tokens_per_sec == pytest.approx(200 / (10 + 2 + 2 + 0.01))
    assert entry.max_load == 3
    figures = single_page(entry.runs[0], None)["headlines"]
    assert (figures["tokens a second"], figures["busiest expert, of even"]) == ("14", "3.0\u00d7")
