"""A damaged or missing file of a run is repaired or named."""

import shutil
import subprocess
from itertools import product
from pathlib import Path

import pytest
import torch

import moe_train
from moe_train import UserError
from moe_train.checkpoint import slices
from moe_train.cli import main
from tests.checkpoint.test_format import edit_manifest
from tests.support.families import assert_same_logits, saved
from tests.support.layouts import assert_same_run, copy_until, train_on

LORA = "train.lora.rank=2", "optim.lr=0.01", "train.steps=2", "checkpoint.every=1"
RESUME = "train run train.steps=4"
OTHER_COMMANDS = (
    "train run.fork_from=run train.steps=4 run.dir=out",
    "eval run",
    "export run out",
    "average run run/checkpoints/step-000002 --out out",
    "analyze run",
    "report run",
    "runs .",
)


def flip(path, place):
    """Change one bit through the file's own inode, so that all its hard links have the damage."""
    content = bytearray(path.read_bytes())
    content[round(place * (len(content) - 1))] ^= 1
    path.write_bytes(content)


DAMAGES = {
    "deleted": Path.unlink,
    "overwritten": lambda path: path.write_bytes(b"\xff\x00 not what was written\n"),
    "emptied": lambda path: path.write_bytes(b""),
    "halved": lambda path: path.write_bytes(path.read_bytes()[: path.stat().st_size // 2]),
    "other JSON": lambda path: path.write_text("[1]\n"),
    "an empty object": lambda path: path.write_text("{}\n"),
    "flipped early": lambda path: flip(path, 0.02),
    "flipped late": lambda path: flip(path, 0.9),
}


@pytest.fixture(scope="module")
def full_run(tuning, tmp_path_factory):
    """A fork of a LoRA run that has been resumed, so it has every kind of file."""
    folder = tmp_path_factory.mktemp("damage")
    base = f"model.pretrained={saved('mixtral')}", "dynamics.enabled=true", "train.steps=1"
    parent = moe_train.train(None, *tuning, *LORA, *base, f"run.dir={folder}/parent").dir
    moe_train.train(None, f"run.fork_from={parent}", "train.steps=2", f"run.dir={folder}/run")
    return moe_train.train(folder / "run", "train.steps=3").dir


def files_of(run):
    """Those of the run itself, of its newest checkpoint and of its newest dynamics."""
    names = (path.relative_to(run).as_posix() for path in run.rglob("*") if path.is_file())
    names = (name for name in names if name != ".lock")
    return sorted(name for name in names if "step-" not in name or "step-000003" in name)


def unnamed_faults(run, names, damage, command, capsys):
    """Damage each file in a copy of its own, and list the failures that do not name it."""
    faults = []
    for name in names:
        for leftover in ("run", "out"):
            shutil.rmtree(leftover, ignore_errors=True)
        subprocess.run(["cp", "-a", run, "run"], check=True)  # which keeps the hard links
        DAMAGES[damage](Path("run", name))
        status = main(command.split())
        message = capsys.readouterr().err.rpartition("error:")[2]
        if status != 0 and not (status == 2 and Path(name).name in message):
            faults.append(f"{name}: {message}")
    return faults


def test_a_resume_repairs_or_names_any_record_that_was_overwritten(full_run, capsys):
    names = [name for name in files_of(full_run) if "step-" not in name]
    assert {"fork.json", "config-history.jsonl", "original/index.json"} < set(names)
    assert not unnamed_faults(full_run, names, "overwritten", RESUME, capsys)


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("damage", "command"),
    [*product(DAMAGES, [RESUME]), *product(["deleted", "flipped late"], OTHER_COMMANDS)],
)
def test_every_command_repairs_or_names_any_damaged_file(damage, command, full_run, capsys):
    assert not unnamed_faults(full_run, files_of(full_run), damage, command, capsys)


def frozen_files(checkpoint):
    return sorted([*checkpoint.glob("frozen-*"), *checkpoint.glob("original/*.safetensors")])


def frozen_file(run):
    return frozen_files(run / "checkpoints/step-000002")[-1]


@pytest.mark.parametrize(
    "start",
    [
        "as it is",
        "nf4",
        *(pytest.param(own, marks=pytest.mark.matrix) for own in ("upcycled", "a run", "scratch")),
    ],
)
def test_damaged_frozen_weights_are_made_again_from_the_start_of_the_run(
    start, quick, tuning, finished_run, monkeypatch
):
    monkeypatch.setattr(slices, "FILE_BYTES", 100_000)
    wide = f"model.pretrained={saved('qwen3_moe', torch.bfloat16, wide=True)}"
    overrides = {
        "as it is": (*tuning, *LORA, wide),
        "nf4": (*tuning, *LORA, wide, "model.quantize=nf4"),
        "upcycled": (*tuning, *LORA, f"model.pretrained={saved('qwen3')}", "model.moe.experts=4"),
        "a run": (*tuning, *LORA, f"run.init_from={finished_run.dir}"),
        "scratch": (*quick, *LORA[1:], "train.freeze=[attention]"),
    }
    run = moe_train.train(None, *overrides[start]).dir
    expected = moe_train.load_model(run)
    for path in frozen_files(run / "checkpoints/step-000002"):
        DAMAGES["overwritten"](path)
    assert_same_logits(moe_train.load_model(run), expected, 0)
    assert moe_train.load_model(run / "checkpoints/step-000001")
    assert frozen_file(run).stat().st_nlink == 2


@pytest.mark.matrix
@pytest.mark.parametrize(("layout", "quantize"), [*product(["zero2", "fsdp"], ["null", "int8"])])
def test_ranks_resume_exactly_after_damage_to_their_frozen_weights(layout, quantize, tuning):
    base = f"model.pretrained={saved('mixtral', torch.bfloat16)}", f"model.quantize={quantize}"
    run = train_on(layout, 2, None, *tuning, *LORA, *base, "train.steps=3")
    config = copy_until(run, 2)
    for folder in [config.parent, *config.parent.glob("checkpoints/*")]:
        for path in frozen_files(folder):
            path.unlink()
    assert_same_run(train_on(layout, 2, config), run, 0)


def test_a_manifest_without_dtypes_is_repaired_too(tuning):
    base = f"model.pretrained={saved('mixtral', wide=True)}", "model.quantize=nf4"
    run = moe_train.train(None, *tuning, *LORA, *base).dir
    checkpoint = shutil.copytree(run / "checkpoints/step-000002", Path("alone"))

    def as_released(manifest):
        for entry in manifest["tensors"].values():
            del entry["dtype"], entry["encoding"]

    edit_manifest(checkpoint, as_released)
    [path] = checkpoint.glob("frozen-*")
    flip(path, 0.9)
    moe_train.load_model(checkpoint)
    assert path.read_bytes() == frozen_file(run).read_bytes()


@pytest.mark.parametrize("quantize", ["null", "nf4"])
def test_a_base_that_has_changed_repairs_nothing(quantize, tuning):
    base = shutil.copytree(saved("mixtral", wide=True), Path("base"))
    settings = "model.pretrained=base", f"model.quantize={quantize}"
    run = moe_train.train(None, *tuning, *LORA, *settings).dir
    flip(frozen_file(run), 0.9)
    damaged = frozen_file(run).read_bytes()
    for path in base.glob("*.safetensors"):
        flip(path, 0.95)
    fault = f"{frozen_file(run).name} .* cannot be repaired: .*base does not give"
    with pytest.raises(UserError, match=fault):
        moe_train.load_model(run)
    assert frozen_file(run).read_bytes() == damaged


def test_a_repair_writes_nothing_outside_the_checkpoint(full_run):
    checkpoint = shutil.copytree(full_run / "checkpoints/step-000002", Path("alone"))
    shutil.rmtree(checkpoint / "original")
    Path("mine").mkdir()
    (checkpoint / "original").symlink_to(Path("mine").absolute())
    with pytest.raises(UserError, match="leads out of the checkpoint"):
        moe_train.load_model(checkpoint)
    assert not list(Path("mine").iterdir())


@pytest.mark.parametrize("name", ["config.yaml", "run.json", "fork.json"])
def test_a_run_resumes_as_it_was_without_a_record_that_its_checkpoints_replace(name, full_run):
    run = shutil.copytree(full_run, Path("run"))
    (run / name).unlink()
    shutil.rmtree(run / "checkpoints/step-000003")
    moe_train.train(run, "train.steps=3")
    assert_same_logits(moe_train.load_model(run), moe_train.load_model(full_run), 0)


def test_nothing_lasting_is_made_from_an_older_checkpoint_unasked(finished_run, capsys):
    run = shutil.copytree(finished_run.dir, Path("run"))
    flip(run / "checkpoints/step-000006/model-00000.safetensors", 0.9)
    init = "train run.init_from=run data.train=builtin run.dir=out"
    for command in ("export run out", "average run run --out out", init):
        assert main(command.split()) == 2
        assert capsys.readouterr().err.endswith("run/checkpoints/step-000003\n")
    assert not Path("out").exists()
    assert moe_train.evaluate(run)["step"] == 3
