import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
import yaml
from safetensors.torch import load_file
from torch.nn.utils import parameters_to_vector

import moe_train
from moe_train.cli import main
from moe_train.exporting import logit_check as checking
from moe_train.models.hf.export_forms import ExportForm
from tests.support.families import MOE, assert_same_logits, logits_of, saved, stock

ELSEWHERE = """
import sys, torch
from transformers import AutoModelForCausalLM, AutoTokenizer
found, probe = {}, torch.arange(240).view(12, 20) * 7 % 251
for folder in sys.argv[1:]:
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    ids = AutoTokenizer.from_pretrained(folder)("A miller", return_tensors="pt")
    written = model.generate(**ids, max_new_tokens=2, min_new_tokens=2)
    assert written.shape[1] == ids.input_ids.shape[1] + 2
    found[folder] = type(model).__name__, model(probe).logits
assert not [name for name in sys.modules if name.startswith("moe_train")]
torch.save(found, "found.pt")
"""
# A base or none, settings of `model.moe`, and the class.
OURS = [
    (None, "experts: 0", "Qwen3"),
    (None, "scale: 1.5, layers: [0], noise: 1, capacity_factor: 1", "Qwen3Moe"),
    (None, "top_k: 1", "Qwen3Moe"),
    (
        None,
        "router: sigmoid, shared_experts: 2, dense_layers: 1, selection_groups: 2, scale: 2",
        "Glm4Moe",
    ),
    (None, "router: sigmoid, normalize: false", "Glm4Moe"),
    ("llama", "experts: 4, expert_size: 12", "Mixtral"),
    ("mistral", "experts: 4", "Mixtral"),
    ("llama", "experts: 4, shared_experts: 2, scale: 2", "GraniteMoeShared"),
    ("llama", "experts: 4, layers: [1]", "Qwen2Moe"),
    ("qwen2", "experts: 4, shared_experts: 1", "Qwen2Moe"),
    ("qwen2", "experts: 4, router: sigmoid", "Glm4Moe"),
]


def test_every_export_loads_without_moe_train_with_the_same_logits(quick, tuning):
    expected = {}
    jobs = [(family, "", type(stock(saved(family))).__name__) for family in [*MOE, "gpt2"]]
    jobs += [(base, moe, f"{name}ForCausalLM") for base, moe, name in OURS]
    for number, (base, moe, name) in enumerate(jobs):
        start = (
            (f"model.pretrained={saved(base)}", *tuning) if base else (*quick, "model.init_std=0.2")
        )
        biased = f"balance.bias_rate={0.05 * ('sigmoid' in moe)}"
        run = moe_train.train(
            None, *start, f"model.moe={{{moe}}}", "optim.lr=0.01", "train.steps=2", biased
        )
        assert moe_train.export(run.dir, f"out{number}", shard_gb=2e-5).architecture == name
        expected[f"out{number}"] = name, logits_of(moe_train.load_model(run.dir))
    subprocess.run([sys.executable, "-c", ELSEWHERE, *expected], check=True)
    for folder, (name, logits) in torch.load("found.pt").items():
        assert name == expected[folder][0]
        torch.testing.assert_close(logits, expected[folder][1], rtol=0, atol=1e-5)
    for number, family in enumerate(MOE):  # with the hub's names, which serving engines expect
        indices = (Path(f, "model.safetensors.index.json") for f in (saved(family), f"out{number}"))
        theirs, ours = (json.loads(index.read_text())["weight_map"].keys() for index in indices)
        assert ours == theirs


@pytest.mark.parametrize(
    ("override", "reason"),
    [
        ("model.paths.enabled=true", "paths"),
        ("model.moe.router=hash", "the hash router"),
        ("balance.bias_rate=0.1", "softmax routing with a selection bias"),
    ],
)
def test_a_model_with_no_stock_class_says_so_in_advance_and_stays_ours(
    override, reason, quick, capsys
):
    run = moe_train.train(None, *quick, override)
    said = capsys.readouterr().out
    assert f"needs `import moe_train.auto`: no class in transformers has {reason}" in said
    assert moe_train.export(run.dir, "out").needs_import == reason
    loaded = transformers.AutoModelForCausalLM.from_pretrained("out")
    assert_same_logits(loaded, moe_train.load_model(run.dir), 0)
    assert "import moe_train.auto" in Path("out/README.md").read_text()


def test_bf16_keeps_the_routers_state_in_fp32(quick):
    run = moe_train.train(None, *quick, "model.moe.router=sigmoid", "balance.bias_rate=0.001")
    Path("out").mkdir()
    assert main(["export", str(run.dir), "out", "--dtype", "bf16"]) == 0
    for name, tensor in load_file("out/model.safetensors").items():
        assert tensor.dtype == (torch.float32 if "correction_bias" in name else torch.bfloat16)
    assert not list(Path("out").glob(".*"))


def test_a_merged_export_in_16_bits_says_what_rounding_cost(tuning, capsys):
    shutil.copytree(saved("granitemoe"), "base", ignore=shutil.ignore_patterns("model*"))
    stock(saved("granitemoe")).bfloat16().save_pretrained("base")
    settings = "model.pretrained=base", "train.lora.rank=2", "optim.lr=1e-4", "train.steps=2"
    run = moe_train.train(None, *tuning, *settings, "train.precision=fp32").dir
    cost = moe_train.export(run, "rounded", dtype="original").rounding
    assert moe_train.export(run, "exact", dtype="fp32").rounding is None
    folders = "base", "rounded", "exact"
    models = [transformers.AutoModelForCausalLM.from_pretrained(folder) for folder in folders]
    assert [model.dtype for model in models] == [torch.bfloat16, torch.bfloat16, torch.float32]

    base, rounded, exact = (parameters_to_vector(m.float().parameters()).detach() for m in models)
    change, exported = exact - base, rounded - base
    assert 0.01 < cost.lora_kept < 0.9  # such a small change is mostly lost
    assert cost.lora_kept == pytest.approx(float(exported @ change / (change @ change)), rel=1e-3)
    assert cost.lora_error == pytest.approx(
        float((rounded - exact).norm() / change.norm()), rel=1e-3
    )
    rounded, exact = map(checking.sample_logits, models[1:])
    error = (rounded - exact).square().mean().sqrt()
    assert cost.logit_error == pytest.approx(float(error), rel=0.01)
    assert main(["export", str(run), "printed", "--dtype", "bf16"]) == 0
    assert f"{cost.lora_kept:.1%} survives" in capsys.readouterr().out


def test_a_model_from_scratch_exports_in_fp32(finished_run):
    assert stock(moe_train.export(finished_run.dir, "out").dir).dtype == torch.float32


@pytest.mark.parametrize("memory", [0.4, 0], ids=["whole", "by block"])
def test_an_export_with_other_logits_is_not_kept(memory, quick, monkeypatch, capsys):
    run, tensor = moe_train.train(None, *quick, "model.init_std=0.2"), ExportForm.tensor
    monkeypatch.setattr(checking, "_SHARE_OF_MEMORY", memory)
    assert moe_train.export(run.dir, "good").difference < 1e-5

    def swapping(self, read, name, shape):
        return tensor(self, read, name, shape).roll(
            int(name.endswith("1.mlp.experts.down_proj")), 0
        )

    monkeypatch.setattr(ExportForm, "tensor", swapping)
    assert main(["export", str(run.dir), "bad"]) == 1
    assert "logits differ" in capsys.readouterr().err
    assert not [*Path().glob("bad"), *Path().glob(".export*")]


def test_a_folder_that_is_not_empty_is_left_alone(finished_run, capsys):
    Path("out").mkdir()
    Path("out/notes").write_text("mine")
    for out in ("out", "out/notes"):
        assert main(["export", str(finished_run.dir), out]) == 2
        assert "is not an empty folder" in capsys.readouterr().err
    assert [path.read_text() for path in Path("out").iterdir()] == ["mine"]


def test_the_card_has_the_figures_and_keeps_names_as_text(quick, corpus_file):
    Path("acme.jsonl").write_bytes(corpus_file.read_bytes())
    run = moe_train.train(None, *quick, "data.train=acme.jsonl")
    card = (moe_train.export(run.dir, "<b>|x").dir / "README.md").read_text()
    assert yaml.safe_load(card.split("---")[1])["pipeline_tag"] == "text-generation"
    assert f"| val/loss | {run.metrics['val/loss']:.6g} |" in card
    assert r"# \<b\>\|x" in card
    assert "| Data | 1 local source(s) |" in card
    assert "acme" not in card
    assert str(Path.cwd()) not in card


def test_the_model_can_be_logged_to_the_run_in_mlflow(quick):
    import mlflow

    run = moe_train.train(None, *quick)
    exported = moe_train.export(run.dir, "out", mlflow=True)
    client = mlflow.MlflowClient("sqlite:///" + str(run.dir.parent / "mlflow.db"))
    logged = client.get_logged_model(exported.mlflow_uri.rpartition("/")[2])
    assert client.get_run(logged.source_run_id).data.metrics["val/loss"] == run.metrics["val/loss"]
    model = mlflow.transformers.load_model(logged.artifact_location, return_type="components")[
        "model"
    ]
    assert_same_logits(model, moe_train.load_model(run.dir))


def test_a_transformers_folder_comes_back_as_it_was_or_in_another_dtype():
    base = saved("mixtral", torch.bfloat16)
    stored = {}
    for path in base.glob("*.safetensors"):
        stored |= load_file(path)
    assert moe_train.export(base, "same").kept is None
    torch.testing.assert_close(load_file("same/model.safetensors"), stored, rtol=0, atol=0)
    moe_train.export(base, "wide", dtype="fp32")
    widened = {key: tensor.float() for key, tensor in stored.items()}
    torch.testing.assert_close(load_file("wide/model.safetensors"), widened, rtol=0, atol=0)
    assert str(base) not in Path("same/README.md").read_text()
    with pytest.raises(moe_train.UserError, match="is not a run, so it has none in MLflow"):
        moe_train.export(base, "logged", mlflow=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"run": torch.nn.Linear(1, 1)}, "run must be a string or a path, not this Linear"),
        ({"out": None}, "out must be a string or a path"),
        ({"dtype": torch.bfloat16}, "dtype must be a string"),
        ({"shard_gb": "2"}, "shard_gb must be a number"),
    ],
)
def test_an_argument_of_the_wrong_type_is_named(arguments, message):
    with pytest.raises(moe_train.UserError, match=message):
        moe_train.export(**{"run": "run", "out": "out"} | arguments)
