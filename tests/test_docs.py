import re
import runpy
from pathlib import Path

import pytest

import moe_train
from tests.support.runs import REPOSITORY

PAGES = [*sorted(REPOSITORY.glob("*.md")), *sorted(REPOSITORY.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (REPOSITORY / page).read_text(), re.DOTALL)


def test_the_config_reference_is_that_of_the_schema():
    generator = runpy.run_path(str(REPOSITORY / "docs/config_reference.py"))
    assert generator["PAGE"].read_text() == generator["page"]()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        text = (page.parent / target if target else page).read_text(errors="replace")
        titles = re.findall(r"^#+ (.*)", text, re.MULTILINE)
        headings = [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
        assert not anchor or anchor in headings


@pytest.mark.parametrize(
    "page", ["docs/config.md", "docs/data.md", "docs/chat-data.md", "docs/events.md"]
)
def test_the_yaml_examples_are_valid_configs(page, tmp_path):
    [example] = blocks(page, "yaml")
    (tmp_path / "example.yaml").write_text(example)
    assert "code" not in moe_train.load_config(tmp_path / "example.yaml").data.train


def test_the_own_loop_examples_train():
    with_step, _, by_hand, *_ = blocks("docs/own-code.md", "python")
    exec(with_step + by_hand, names := {})
    assert names["result"].applied
    assert names["metrics"]["aux/total"] > 0


def test_the_classes_on_the_extending_page_train(finished_run, quick, tuning):
    Path("page.py").write_text("\n".join(blocks("docs/extending.md", "python")))
    parts = (
        "objective={name: page:Focal, args: {gamma: 1}}",
        "model.moe.expert=page:ReluExperts",
        "balance.extra.spread={class: page:Spread, weight: 0.01}",
        "optim.name=page:RowNormalised",
        "train={clip: 0.001, callbacks: [{class: page:Patience, args: {limit: 2}}]}",
    )
    run = moe_train.train(None, *quick, *parts)
    assert run.step == 3
    assert {"val/nll", "aux/spread", "train/clipped_steps"} <= run.metrics.keys()
    pairs = f"objective={{name: page:PreferForwards, args: {{reference: {finished_run.dir}}}}}"
    run = moe_train.train(None, *tuning, f"run.init_from={finished_run.dir}", pairs)
    assert run.metrics["val/margin"] > 0


def test_the_stock_transformers_example_takes_our_op():
    names = {}
    [example] = (code for code in blocks("docs/kernels.md", "python") if "transformers" in code)
    exec(example, names)
    assert names["model"].config._experts_implementation == "moe_train"


def test_the_python_page_lists_every_public_name():
    page = (REPOSITORY / "docs/python.md").read_text()
    assert [name for name in moe_train.__all__ if not re.search(f"`{name}[`(]", page)] == []
    assert all(getattr(moe_train, name).__name__ == name for name in moe_train.__all__)
