"""Every kind of model through every function that reads one, against transformers and peft."""

import copy
import json
import shutil
from pathlib import Path

import datasets
import pytest
import torch
import transformers

import moe_train
from moe_train import UserError
from moe_train.cli import main
from moe_train.inference import settings
from moe_train.inference.loaded_source import open_model
from moe_train.inference.runner import running
from moe_train.models.finetune.lora import import_peft
from tests.support.families import assert_same_logits, logits_of, saved, stock
from tests.support.text import write_jsonl

TEXT = "The heron mends a net."
IDS = torch.tensor([[*TEXT.encode(), 256]])  # the families' tokenizer adds no start token
ROWS = [{"text": TEXT}]
LORA = "train.lora.rank=2", "optim.lr=0.02", "train.steps=3"


def base():
    return saved("granitemoe", torch.bfloat16, wide=True)


def train(tuning, folder, *overrides):
    return moe_train.train(
        None, *tuning, f"model.pretrained={base()}", f"run.dir={folder}", *overrides
    )


@pytest.fixture(scope="module")
def lora(tuning, tmp_path_factory):
    return train(tuning, tmp_path_factory.mktemp("lora") / "run", *LORA, "train.precision=fp32")


@pytest.fixture(scope="module")
def qlora(tuning, tmp_path_factory):
    overrides = *LORA, "model.quantize=nf4", "train.precision=fp32"
    return train(tuning, tmp_path_factory.mktemp("qlora") / "run", *overrides)


@pytest.fixture(scope="module")
def adapter(lora):
    return moe_train.export(lora.dir, lora.dir.with_name("adapter"), format="adapter").dir


@pytest.fixture
def in_peft(adapter):
    return import_peft().PeftModel.from_pretrained(stock(base()), adapter)


@pytest.fixture
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(base())


@pytest.fixture(autouse=True)
def _processor_without_bf16(monkeypatch):
    monkeypatch.setattr("moe_train.training.precision.multiplies_bf16", lambda: False)


@torch.no_grad()
def loss_of(model):
    return model(input_ids=IDS, labels=IDS).loss.item()


def test_a_run_its_adapter_and_their_loaded_models_score_and_write_as_peft_does(
    lora, adapter, in_peft, tokenizer
):
    assert loss_of(in_peft) != pytest.approx(loss_of(stock(base())), rel=1e-3)
    written = in_peft.generate(input_ids=IDS[:, :9], max_new_tokens=4, do_sample=False)
    expected = tokenizer.decode(written[0], skip_special_tokens=True)
    for model, given in [
        (lora.dir, {}),
        (adapter, {}),
        (moe_train.load_model(lora.dir), {}),
        (moe_train.load_model(adapter), {}),
        (in_peft, {"tokenizer": tokenizer}),
    ]:
        assert moe_train.evaluate(model, ROWS, **given)["val/loss"] == pytest.approx(
            loss_of(in_peft), rel=1e-5
        )
        text = moe_train.generate(model, TEXT[:9], max_new_tokens=4, temperature=0, **given)
        assert text == expected
    assert moe_train.load_tokenizer(adapter).get_vocab() == tokenizer.get_vocab()


def test_an_adapter_and_a_peft_model_are_inspected_and_pruned_as_their_merged_model_is(
    adapter, in_peft, tokenizer, corpus_file
):
    copy.deepcopy(in_peft).merge_and_unload().save_pretrained("merged")
    tokenizer.save_pretrained("merged")
    sample = {"tokens": 128, "seq_len": 32}
    expected = moe_train.inspect("merged", corpus_file, **sample).experts
    moe_train.prune("merged", "expected", corpus_file, **sample)
    for name, model, given in [("a", adapter, {}), ("b", in_peft, {"tokenizer": tokenizer})]:
        experts = moe_train.inspect(model, corpus_file, **sample, **given).experts
        for metric in ("share", "saliency"):
            values = [row[metric] for row in experts]
            assert values == pytest.approx([row[metric] for row in expected], rel=1e-4)
        moe_train.prune(model, name, corpus_file, **sample, **(given or {"dtype": "fp32"}))
        assert_same_logits(stock(name), stock("expected"), 1e-4)


def test_weights_stay_as_stored_and_only_what_was_trained_is_trainable(lora, qlora):
    for name, dtype in [(base(), torch.bfloat16), (qlora.dir, torch.uint8)]:
        model = moe_train.load_model(name)
        assert model.model.layers[0].block_sparse_moe.experts.down_proj.dtype == dtype
        assert model.lm_head.weight.dtype == torch.bfloat16
        assert logits_of(model).dtype == torch.float32
    assert_same_logits(moe_train.load_model(base()), stock(base()))
    parameters = dict(moe_train.load_model(lora.dir).named_parameters())
    trainable = {name for name, parameter in parameters.items() if parameter.requires_grad}
    assert trainable == {name for name in parameters if "lora_" in name} != set()


def test_a_merged_model_has_transformers_tensors_all_trainable(lora, in_peft):
    merged = moe_train.load_model(lora.dir, merge=True)
    expected = in_peft.merge_and_unload()
    torch.testing.assert_close(merged.state_dict(), expected.state_dict())
    assert all(parameter.requires_grad for parameter in merged.parameters())


def test_save_pretrained_keeps_the_run_s_training_and_any_since(qlora):
    model = copy.deepcopy(moe_train.load_model(qlora.dir))
    before = logits_of(model)
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=1.0)
    moe_train.train_step(model, {"input_ids": IDS}, optimizer)
    assert (logits_of(model.eval()) - before).abs().max() > 1e-2
    model.save_pretrained("saved")
    reloaded = transformers.AutoModelForCausalLM.from_pretrained("saved")
    assert_same_logits(reloaded, model, 1e-4)
    with pytest.raises(UserError, match="would add its adapters to them again"):
        model.load_state_dict(reloaded.state_dict(), strict=False)


def test_weights_trained_beside_frozen_16_bit_ones_are_not_saved_in_16_bits(tuning):
    run = train(tuning, "run", "train.freeze=[embedding]", "train.steps=1", "train.precision=fp32")
    model = moe_train.load_model(run.dir)
    model.save_pretrained("saved")
    assert_same_logits(transformers.AutoModelForCausalLM.from_pretrained("saved"), model)


def test_a_loaded_run_gives_router_logits_and_trains_under_transformers_trainer(finished_run, lora):
    output = moe_train.load_model(finished_run.dir)(IDS, output_router_logits=True)
    assert [logits.shape for logits in output.router_logits] == [(IDS.numel(), 4)] * 2
    model = moe_train.load_model(lora.dir)
    before = loss_of(model)
    arguments = transformers.TrainingArguments("out", max_steps=1, learning_rate=0.01, use_cpu=True)
    rows = [{"input_ids": IDS[0], "labels": IDS[0]}]
    transformers.Trainer(model, arguments, train_dataset=rows).train()
    assert loss_of(model.eval()) < before
    assert_same_logits(stock("out/checkpoint-1"), model, 1e-4)


def test_peft_can_adapt_the_experts_of_a_loaded_model():
    peft = import_peft()
    config = peft.LoraConfig(
        r=2, target_modules=[], target_parameters=["experts.down_proj"], init_lora_weights=False
    )
    adapted = []
    for model in (moe_train.load_model(saved("mixtral")), stock(saved("mixtral"))):
        torch.manual_seed(0)
        adapted.append(peft.get_peft_model(model, copy.deepcopy(config)))
    assert_same_logits(*adapted)


def test_a_run_is_evaluated_in_its_own_precision_unless_another_is_named(tuning, qlora, capsys):
    assert moe_train.evaluate(qlora.dir)["val/loss"] == pytest.approx(qlora.metrics["val/loss"])
    run = train(tuning, "run", *LORA, "train.precision=bf16")
    logged = pytest.approx(run.metrics["val/loss"], rel=1e-7)
    assert moe_train.evaluate(run.dir)["val/loss"] == logged
    assert moe_train.evaluate(moe_train.load_model(run.dir))["val/loss"] == pytest.approx(
        run.metrics["val/loss"], rel=1e-2
    )
    capsys.readouterr()
    assert main(["eval", "run", "--dtype", "fp32", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["val/loss"] != logged


def test_a_16_bit_folder_computes_in_bf16_where_that_is_fast_and_an_fp32_one_never(monkeypatch):
    monkeypatch.setattr(settings, "fastest_precision", lambda _: "bf16")
    assert logits_of(moe_train.load_model(base())).dtype == torch.bfloat16
    assert logits_of(moe_train.load_model(base(), dtype=torch.float32)).dtype == torch.float32
    assert logits_of(moe_train.load_model(saved("granitemoe"))).dtype == torch.float32
    exact = loss_of(stock(base()))
    assert moe_train.evaluate(base(), ROWS, dtype="fp32")["val/loss"] == pytest.approx(exact)
    rounded = moe_train.evaluate(base(), ROWS)["val/loss"]
    assert rounded == pytest.approx(exact, rel=2e-2)
    assert rounded != pytest.approx(exact)


def test_a_dataset_and_a_list_of_rows_score_as_their_file_does():
    expected = moe_train.evaluate(base(), write_jsonl(Path("a.jsonl"), [TEXT]))
    dataset = datasets.Dataset.from_list(ROWS)
    assert moe_train.evaluate(base(), dataset) == moe_train.evaluate(base(), ROWS) == expected
    assert moe_train.evaluate(base(), [dataset, "a.jsonl"])["val/rows/loss"] == expected["val/loss"]


def attributes_of(model):
    """Return each module's attributes, with the contents of its dicts of hooks and children."""
    return [
        {key: list(map(id, value.values())) if isinstance(value, dict) else id(value)}
        for module in model.modules()
        for key, value in vars(module).items()
    ]


def test_a_loaded_model_and_its_tokenizer_are_left_as_they_were(tokenizer, corpus_file):
    model = stock(saved("deepseek_v3")).train()
    model.model.layers[0].eval()

    def state():
        configs = model.config.to_dict(), model.generation_config.to_dict()
        generator = torch.get_rng_state().tolist()
        return attributes_of(model), configs, copy.deepcopy(tokenizer.init_kwargs), generator

    before, weights = state(), copy.deepcopy(model.state_dict())
    given = {"tokenizer": tokenizer, "seq_len": 32}
    moe_train.evaluate(model, ROWS, **given)
    moe_train.generate(model, "a", max_new_tokens=2, tokenizer=tokenizer)
    layers = moe_train.inspect(model, ROWS, against=model, **given).layers
    assert [row["same_choices"] for row in layers] == [1]
    with pytest.raises(UserError, match="keep more"):
        moe_train.prune(model, "out", corpus_file, keep=0.5, **given)
    assert state() == before
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)


def test_a_budget_leaves_a_loaded_model_s_prices_alone(quick, monkeypatch):
    monkeypatch.setattr("moe_train.inference.interventions._PRICING_TOKENS", 32)
    paths = "model.paths={enabled: true, warmup_steps: 0}", "train.steps=1"
    model = moe_train.load_model(moe_train.train(None, *quick, *paths).dir)
    before = moe_train.evaluate(model)
    assert moe_train.evaluate(model, budget=0.3)["val/path_cost"] < before["val/path_cost"]
    assert moe_train.evaluate(model) == before


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: moe_train.evaluate(None), "run must be a string or a path or a Module, not None"),
        (lambda: moe_train.evaluate("a", {"text": "b"}), "data is of the type dict"),
        (lambda: moe_train.evaluate("a", limit="3"), "limit must be a whole number or None"),
        (lambda: moe_train.evaluate("a", tasks=[1]), "tasks must be"),
        (lambda: moe_train.evaluate(base(), []), "the data is empty"),
        (lambda: moe_train.evaluate(torch.nn.Linear(1, 1), ROWS), "no transformers or peft"),
        (lambda: moe_train.evaluate(stock(base()), ROWS), "give its tokenizer="),
        (lambda: moe_train.generate("a", [1]), "prompt must be a string or a list, each item a"),
        (lambda: moe_train.generate("a", max_new_tokens=1.5), "must be a whole number, not 1.5"),
        (lambda: moe_train.generate("a", dtype="int8"), "dtype must be 'fp32' or 'bf16'"),
        (lambda: moe_train.generate("a", tokenizer="gpt2"), "tokenizer must be a PreTrained"),
        (lambda: moe_train.load_model("a", "gpu"), "cannot use the device gpu"),
        (lambda: moe_train.load_model("a", dtype=torch.int8), "dtype must be one of"),
        (lambda: moe_train.load_tokenizer(1), "run must be a string or a path"),
        (lambda: moe_train.inspect("a", 5), "data is of the type int"),
        (lambda: moe_train.prune("a", "b", "c", keep="half"), "keep must be a number"),
        (lambda: moe_train.average(["a", "b"], out="c"), "checkpoints must be a string or a path"),
        (lambda: moe_train.average(base(), base(), out="c"), "is a transformers model, not a run"),
        (lambda: moe_train.report("a", with_text="no"), "with_text must be a bool"),
        (lambda: moe_train.analyze(None), "run must be"),
        (lambda: moe_train.runs(None), "folder must be"),
        (lambda: moe_train.doctor("2"), "ranks must be a whole number"),
    ],
)
def test_a_wrong_argument_is_named(call, message):
    with pytest.raises(UserError, match=message):
        call()


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="it reads Linux's memory map")
def test_commands_use_weights_in_their_files_and_load_model_has_a_copy(qlora):
    def file_of(tensor):
        for line in Path("/proc/self/maps").read_text().splitlines():
            start, stop = (int(address, 16) for address in line.split()[0].split("-"))
            if start <= tensor.data_ptr() < stop:
                return line.split()[-1]
        return None

    for name in (base(), qlora.dir):
        source = open_model(name)
        with running(source, settings.settings_for(source)) as runner:
            experts = runner.model.model.layers[0].block_sparse_moe.experts
            assert file_of(experts.down_proj).endswith(".safetensors")
    assert not file_of(moe_train.load_model(base()).lm_head.weight).endswith(".safetensors")


def test_merged_weights_are_not_saved_beside_their_adapter(adapter):
    folder = shutil.copytree(adapter, Path("adapter"))
    before = sorted(folder.iterdir())
    with pytest.raises(UserError, match="holds an adapter, which every loader would add"):
        moe_train.load_model(folder).save_pretrained(folder)
    assert sorted(folder.iterdir()) == before


def test_token_rows_of_a_tied_model_are_saved():
    peft = import_peft()
    tied = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.from_pretrained(base(), tie_word_embeddings=True), dtype="float32"
    )
    tied.save_pretrained("tied")
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], trainable_token_indices=[84, 104])
    tuned = peft.get_peft_model(stock(Path("tied").absolute()), config)
    for parameter in (x for x in tuned.parameters() if x.requires_grad):
        parameter.data += 0.1
    tuned.save_pretrained("tuned")
    moe_train.load_model("tuned").save_pretrained("merged")
    assert loss_of(stock("merged")) == pytest.approx(loss_of(tuned), rel=1e-5)
    assert loss_of(tuned) != pytest.approx(loss_of(tied), rel=1e-3)


def test_a_loaded_model_needs_its_files_no_more(lora):
    model = moe_train.load_model(shutil.copytree(lora.dir, "run"))
    shutil.rmtree("run")
    with_its_files = moe_train.load_model(lora.dir)
    assert moe_train.evaluate(model, ROWS) == moe_train.evaluate(with_its_files, ROWS)


def test_only_weights_in_fp32_are_left_to_train(lora, adapter, monkeypatch):
    monkeypatch.setattr("moe_train.training.precision.multiplies_bf16", lambda: True)
    trainable = [x for x in moe_train.load_model(adapter).parameters() if x.requires_grad]
    assert {parameter.dtype for parameter in trainable} == {torch.float32}
    rounded = moe_train.load_model(lora.dir, dtype="bf16")
    assert not any(parameter.requires_grad for parameter in rounded.parameters())


def test_a_loaded_model_can_be_cast(lora, in_peft):
    model = moe_train.load_model(lora.dir).to(torch.bfloat16)
    assert loss_of(model) == pytest.approx(loss_of(in_peft), rel=2**-6)


def test_a_peft_model_is_not_pruned_while_its_adapters_are_off(in_peft, tokenizer):
    with in_peft.disable_adapter(), pytest.raises(UserError, match="adapters are disabled"):
        moe_train.prune(in_peft, "out", data=ROWS, tokenizer=tokenizer)


@pytest.mark.parametrize("name", ["build_model", "Monitor", "MoE"])
def test_a_string_is_refused_for_a_config_a_model_or_a_size(name):
    with pytest.raises(UserError, match=f"{name}: .* must be"):
        getattr(moe_train, name)("8")


def test_adapters_on_weights_in_fp32_are_merged_unless_that_is_declined(tuning):
    folder = saved("qwen3_moe")
    run = moe_train.train(None, *tuning, f"model.pretrained={folder}", *LORA).dir
    merged = moe_train.load_model(run)
    apart = moe_train.load_model(run, merge=False)
    stack = "model.layers.0.mlp.experts.gate_up_proj"
    assert apart.get_parameter(stack).equal(stock(folder).get_parameter(stack))
    assert not merged.get_parameter(stack).equal(apart.get_parameter(stack))
    assert loss_of(merged) == pytest.approx(loss_of(apart), rel=1e-5)
