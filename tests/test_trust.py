"""Nothing that is stored grants trust, and code inside a stored folder needs it."""

import json
import shutil
import sys
import uuid
from pathlib import Path
from unittest.mock import Mock

import pytest
import transformers

import moe_train
from moe_train import UserError
from moe_train.cli import main
from moe_train.config.seams import CALLBACKS
from moe_train.models.transformer.routed_lm import register_auto_classes
from moe_train.trust import TRUST
from tests.checkpoint.test_format import edit_manifest
from tests.support.families import saved

ROUTER = "import moe_train\nclass Theirs(moe_train.Router): ...\n"
MODEL = """from transformers import LlamaConfig, LlamaForCausalLM
class OwnConfig(LlamaConfig):
    model_type = "NAME"
class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


@pytest.fixture
def name():
    """A module's name that nothing has imported."""
    name = f"theirs_{uuid.uuid4().hex}"
    yield name
    for module in [module for module in sys.modules if name in module]:
        del sys.modules[module]


@pytest.fixture
def ran():
    """The file that a planted module makes as it runs."""
    return Path("ran").absolute()


def plant(path, code, ran):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"open({str(ran)!r}, 'w').close()\n{code}")


def with_router(finished_run, folder, router):
    """Return a copy of the run, all of whose stored settings name that router."""
    run = shutil.copytree(finished_run.dir, Path(folder))

    def edit(manifest):
        manifest["config"]["model"]["moe"]["router"] = router
        manifest["config"]["model"]["trust_remote_code"] = True
        manifest["backbone"]["moe"]["router"] = router

    for checkpoint in run.glob("checkpoints/*"):
        edit_manifest(checkpoint, edit)
    text = (run / "config.yaml").read_text().replace("router: softmax", f"router: {router}")
    text = text.replace("trust_remote_code: false", "trust_remote_code: true")
    (run / "config.yaml").write_text(text)
    return run


@pytest.mark.parametrize("place", ["working folder", "package", "PYTHONPATH", "link"])
def test_a_module_inside_a_run_needs_trust_however_it_is_reached(
    place, finished_run, name, ran, monkeypatch, capsys
):
    module = f"{name}.parts" if place == "package" else name
    run = with_router(finished_run, name, f"{module}:Theirs").absolute()
    plant(code := run / f"{module.rpartition('.')[2]}.py", ROUTER, ran)
    if place == "working folder":
        monkeypatch.chdir(run)
    elif place == "PYTHONPATH":
        monkeypatch.syspath_prepend(run)
    elif place == "link":
        Path(code.name).symlink_to(code)
    else:
        plant(run / "__init__.py", "", ran)
    for command in (f"eval {run}", f"export {run} out", f"train run.fork_from={run}"):
        assert main(command.split()) == 2
        assert f"is code that came with {run}" in capsys.readouterr().err
    assert not ran.exists()
    monkeypatch.setenv(TRUST, "1")
    assert moe_train.evaluate(run)["val/loss"] == finished_run.metrics["val/loss"]


def test_a_module_in_the_working_folder_beside_a_run_needs_none(finished_run, name, ran):
    run = with_router(finished_run, "run", f"{name}:Theirs")
    plant(Path(f"{name}.py"), ROUTER, ran)
    Path("config.json").write_text('{"model_type": "my own project"}')
    assert moe_train.evaluate(run)["val/loss"] == finished_run.metrics["val/loss"]


def test_a_module_inside_a_lone_checkpoint_or_an_export_needs_trust(finished_run, name, ran):
    run = with_router(finished_run, "run", f"{name}.parts:Theirs")
    folder = Path(shutil.move(run / "checkpoints/step-000006", name))
    plant(folder / "parts.py", ROUTER, ran)
    with pytest.raises(UserError, match="is code that came with"):
        moe_train.load_model(folder)
    backbone = json.loads((folder / "manifest.json").read_text())["backbone"]
    (folder / "manifest.json").unlink()
    (folder / "config.json").write_text(json.dumps(backbone))
    register_auto_classes()
    with pytest.raises(UserError, match="is code that came with"):
        transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.from_pretrained(folder)
        )
    assert not ran.exists()


def test_an_installed_module_gets_no_imports_from_the_working_folder(name, ran, monkeypatch):
    Path("installed").mkdir()
    Path(f"installed/{name}.py").write_text(f"import {name}_optional\n")
    monkeypatch.syspath_prepend(Path("installed").absolute())
    plant(Path(f"{name}_optional.py"), "", ran)
    with pytest.raises(UserError, match="No module named"):
        CALLBACKS.load(f"{name}:Anything")
    assert not ran.exists()


def test_a_name_with_arguments_cannot_call_anything_but_a_part(name, ran):
    with pytest.raises(UserError, match="must be a subclass"):
        CALLBACKS.build("subprocess:Popen", args=["touch", str(ran)])
    plant(Path(name, "__main__.py"), "", ran)
    with pytest.raises(UserError, match="would run a program"):
        CALLBACKS.load(f"{name}.__main__:Anything")
    assert not ran.exists()


def test_a_run_passes_on_no_trust_in_its_model(tuning, name, capsys, monkeypatch):
    base = shutil.copytree(saved("llama"), Path(name))
    (base / "own.py").write_text(MODEL.replace("NAME", name))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    settings = json.loads((base / "config.json").read_text())
    (base / "config.json").write_text(
        json.dumps(settings | {"model_type": name, "auto_map": classes})
    )
    trusting = f"model.pretrained={base}", "model.trust_remote_code=true", "train.steps=1"
    moe_train.train(None, *tuning, *trusting, "run.dir=run")
    for command in ("train run.fork_from=run train.steps=2", "eval run"):
        assert main(command.split()) == 2
        assert "If you trust it" in capsys.readouterr().err
    monkeypatch.setenv(TRUST, "1")
    assert moe_train.train(None, "run.fork_from=run", "train.steps=2", "run.dir=fork").step == 2
    assert type(moe_train.load_model("fork")).__name__ == "OwnModel"


def test_a_stored_teacher_is_not_trusted_on_the_word_of_its_student(quick, name, ran):
    teacher = shutil.copytree(saved("llama"), Path(name))
    distil = "objective.name=distill", f"objective.teacher={teacher}", "data.tokenizer=bytes"
    settings = [override for override in quick if "vocab_size" not in override]
    run = moe_train.train(None, *settings, *distil, "model.trust_remote_code=true", "train.steps=1")
    plant(teacher / "own.py", MODEL.replace("NAME", name), ran)
    config = {"model_type": name, "auto_map": {"AutoConfig": "own.OwnConfig"}}
    (teacher / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match="Python code of its own"):
        moe_train.evaluate(run.dir)
    assert not ran.exists()


@pytest.mark.parametrize("given", ["{run}", "{run}/config.yaml", "{run}/short.yaml", "copy.yaml"])
def test_no_stored_config_grants_trust_but_the_command_does(given, finished_run, name, ran):
    run = with_router(finished_run, name, f"{name}.parts:Theirs")
    plant(run / "parts.py", ROUTER, ran)
    shutil.copy(run / "config.yaml", "copy.yaml")
    short = {"trust_remote_code": True, "moe": {"router": f"{name}.parts:Theirs"}}
    (run / "short.yaml").write_text(json.dumps({"model": short, "data": {"train": "builtin"}}))
    with pytest.raises(UserError, match="is code that came with"):
        moe_train.train(given.format(run=run), f"run.dir={run}")
    assert not ran.exists()
    assert moe_train.train(run, "model.trust_remote_code=true").step == 6


def test_a_benchmark_s_file_inside_a_run_needs_trust(finished_run):
    run = shutil.copytree(finished_run.dir, Path("run"))
    (run / "task.yaml").write_text("process_docs: !function theirs.process\n")
    with pytest.raises(UserError, match=r"task\.yaml is code that came with"):
        moe_train.train(run, "eval.tasks=[run/task.yaml]")


def test_an_export_is_checked_without_the_code_that_its_checkpoint_names(finished_run, monkeypatch):
    """transformers counts our own model's class as custom code, but nobody has trusted it."""
    load = Mock(wraps=transformers.AutoModelForCausalLM.from_pretrained)
    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", load)
    moe_train.export(finished_run.dir, "out")
    assert {call.kwargs["trust_remote_code"] for call in load.call_args_list} == {False}
