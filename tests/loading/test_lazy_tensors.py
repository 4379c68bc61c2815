"""Loading holds a few rows or experts at a time."""

from unittest.mock import Mock

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import moe_train
from moe_train.checkpoint import tensor_files
from moe_train.loading.files.weight_files import WeightFiles
from moe_train.loading.transformers_source import TransformersSource
from moe_train.models import initial_weights
from moe_train.models.initial_weights import fill_from
from moe_train.records import LazyTensor, Shard
from tests.support.families import MOE, SIZES, assert_same_logits, saved, stock


def assert_runs_are_those_of(model, folder):
    files = TransformersSource(str(folder))
    for name, _ in files.skeleton().named_parameters():
        if (whole := model.get_parameter(name)).ndim > 1:
            assert isinstance(lazy := files.tensor(name), LazyTensor), name
            assert lazy.read(slice(1, 3)).equal(whole[1:3]), name


@pytest.mark.parametrize("family", ["mixtral", "granitemoe", "gpt_oss", "llama4_text"])
def test_a_run_of_rows_is_that_of_the_tensor_that_transformers_loads(family):
    assert_runs_are_those_of(stock(saved(family)), saved(family))


def test_expert_10_comes_after_expert_2():
    config = transformers.MixtralConfig(**SIZES, num_local_experts=12)
    (model := transformers.MixtralForCausalLM(config)).save_pretrained("base")
    assert_runs_are_those_of(model, "base")


@pytest.mark.parametrize("transposed", [False, True])
def test_stacks_that_are_published_either_way_round(transposed):
    text = SIZES | MOE["qwen3_moe"] | {"moe_intermediate_size": 12, "tie_word_embeddings": False}
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1}
    config = transformers.Qwen3VLMoeConfig(text_config=text, vision_config=vision)
    (model := transformers.Qwen3VLMoeForConditionalGeneration(config)).save_pretrained("base")
    tensors = load_file("base/model.safetensors")
    for name, stack in model.state_dict().items():
        if ".experts." in name:
            tensors[name] = stack.mT.contiguous() if transposed else stack
    save_file(tensors, "base/model.safetensors")
    assert_runs_are_those_of(model, "base")


@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8])
@pytest.mark.parametrize(("start", "stop"), [(0, 100), (7, 22), (45, 100), (50, 50)])
def test_a_shard_gets_its_part_and_reads_only_the_rows_around_it(dtype, start, stop, monkeypatch):
    """`start` and `stop` are percentages, and each of the ten rows is a tenth."""
    monkeypatch.setattr(initial_weights, "_READ_AT_ONCE", 3 * 2 * 64)
    held, asked = torch.randint(256, (10, 2, 64)).to(dtype), []
    first, last = (held.numel() * percent // 100 for percent in (start, stop))
    shard = Shard("stack", held.shape, first, torch.ones(last - first, dtype=dtype))
    fill_from(shard, LazyTensor(held.shape, lambda rows: asked.append(rows) or held[rows]))
    assert shard.values.equal(held.flatten()[first:last])
    runs = [range(10)[rows] for rows in asked]
    assert [row for run in runs for row in run] == list(range(start // 10, -(-stop // 10)))
    assert max(map(len, runs), default=0) <= 3


def test_a_run_never_reads_a_whole_stack_or_embedding(tuning, monkeypatch):
    read, sizes = WeightFiles.read, []

    def recording(*arguments, **options):
        sizes.append((tensor := read(*arguments, **options)).numel())
        return tensor

    monkeypatch.setattr(WeightFiles, "read", recording)
    monkeypatch.setattr(initial_weights, "_READ_AT_ONCE", 500)
    own = f"model.pretrained={saved('gpt_oss')}", "optim.lr=0", "train.steps=1"
    run = moe_train.train(None, *tuning, *own)
    assert max(sizes) == 16 * 2 * 24  # one expert's gate and up
    assert_same_logits(moe_train.load_model(run.dir), stock(saved("gpt_oss")))


def test_files_are_opened_no_more_often_for_more_tensors(quick, monkeypatch):
    """Each opening parses the whole header, which has an entry for every tensor."""
    monkeypatch.setattr(tensor_files, "safe_open", opening := Mock(wraps=tensor_files.safe_open))
    config = transformers.MixtralConfig(**SIZES, num_local_experts=40)
    transformers.MixtralForCausalLM(config).save_pretrained("base")
    assert_same_logits(moe_train.load_model("base", merge=True), stock("base"))
    assert opening.call_count == 1
    run = moe_train.train(None, *quick, "train.steps=1", "run.dir=run")
    opening.reset_mock()
    moe_train.load_model(run.dir)
    assert opening.call_count == 1
