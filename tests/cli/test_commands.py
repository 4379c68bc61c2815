import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from moe_train.cli import main
from tests.support.text import write_jsonl


@pytest.mark.parametrize(
    "arguments",
    [
        ["--help"],
        ["train", "--help"],
        ["train", "optim.lrr=1"],
        ["train", "--deepspeed", "none"],
        ["predict", "run", "--data", "a.csv", "--out", "a.bad"],
        ["generate", "run", "--prompts", "a", "--out", "b", "data.encoding=none-such"],
        ["chat", "run", "--top-p", "2"],
    ],
)
def test_help_and_config_errors_need_no_torch(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "moe_train", *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == (0 if "--help" in arguments else 2)
    assert "moe_train.cli" in imported
    assert not imported & {"torch", "transformers", "numpy", "mlflow"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "tiny", "model.moe.experts=2", "model.moe.top_k=3"], "top_k is 3"),
        (["train", "train.micro_batch_size=5"], "does not divide"),
        (["train", "huge"], "neither a file nor a preset (base, bits, "),
        (
            ["train", "data.train=rows.jsonl"],
            "line 1: no field 'text'; the fields found are 'body'",
        ),
        (["train", "data.train=~nobody-at-all/a.txt"], "no file, folder or glob matches"),
        (["train", f"data.train={'a' * 300}.txt"], "File name too long"),
        (["eval", "nowhere"], "nowhere is not a folder"),
        (["generate", ".", "--prompt", "a"], "holds no checkpoint"),
        (["average", "export", "export", "--out", "out"], "is a transformers model, not a run"),
        (["export", "export", "out"], "cannot use"),
        (["report", "sweep"], "sweep is a sweep"),
        (["report", "export"], "export is not a run folder"),
    ],
)
def test_a_users_mistake_exits_2_with_one_line(arguments, message, capsys):
    Path("rows.jsonl").write_text('{"body": "x"}')
    for path in (Path("export/config.json"), Path("sweep/sweep.json")):
        path.parent.mkdir()
        path.write_text("{}")
    assert main(arguments) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith("moe-train: error: ")
    assert message in line


def test_flags_may_stand_between_overrides(quick):
    assert (
        main(["train", "tiny", "--local_rank=0", *quick, "--local-rank", "0", "run.dir=a=b"]) == 0
    )
    assert main(["train", "a=b/config.yaml", "train.steps=6"]) == 0
    assert Path("a=b/checkpoints/step-000006").is_dir()


def test_eval_prints_json_or_a_table(finished_run, capsys):
    assert main(["eval", str(finished_run.dir), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["val/loss"] == finished_run.metrics["val/loss"]
    assert main(["eval", str(finished_run.dir), "--data", str(write_jsonl(Path("a"), ["x"]))]) == 0
    names = [line.split()[0] for line in capsys.readouterr().out.splitlines()]
    assert names == ["step", "val/loss", "val/perplexity", "val/bits_per_byte"]


def test_generate_prints_the_prompt_and_more(finished_run, capsys):
    assert main(["generate", str(finished_run.dir), "--prompt", "Our café"]) == 0
    out = capsys.readouterr().out
    assert out.startswith("Our café")
    assert len(out) > 20


def test_a_setting_written_as_a_flag_is_shown_its_form(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["train", "tiny", "--train.steps", "100"])
    assert "a setting is written train.steps=VALUE" in capsys.readouterr().err


@pytest.mark.parametrize("command", ["eval", "plan"])
def test_a_mistyped_run_is_not_looked_for_on_the_hub(command, capsys):
    Path("runs").mkdir()
    assert main([command, "runs/tiyn"]) == 2
    assert re.search("runs/tiyn is (not a folder|neither a file)", capsys.readouterr().err)
