"""A steered model computes what a model with other weights or another config does."""

import copy
import json
import re
from pathlib import Path

import peft
import pytest
import torch
import transformers

import moe_train
from moe_train.cli import main
from moe_train.models.moe.routed_layer import moe_layers
from tests.families.steering import check_steering
from tests.families.tiny import saved as saved_tiny
from tests.support.families import MOE, SIZES, assert_same_logits, logits_of, saved, stock
from tests.support.layouts import sampled
from tests.support.models import VOCABULARY, assert_close, tiny_model
from tests.support.routing import KINDS
from tests.support.runs import REPOSITORY
from tests.support.text import write_jsonl

IDS = torch.arange(48) * 7 % VOCABULARY
UNUSUAL = [(name,) for name in ("dbrx", "jetmoe", "deepseek_v4", "longcat_flash", "phimoe")]


@pytest.mark.parametrize("family", sampled(UNUSUAL, UNUSUAL[:3]))
def test_an_unusual_router_is_read_and_steered(family):
    check_steering(family)


def with_experts(model, kept, rebuilt):
    """Fill a model that has fewer experts with those `kept` of another."""
    shapes = {name: tensor.shape for name, tensor in rebuilt.state_dict().items()}
    state = {n: x if x.shape == shapes[n] else x[kept] for n, x in model.state_dict().items()}
    rebuilt.load_state_dict(state)
    return rebuilt.eval()


def grouped_model(family, experts, **settings):
    """Four groups, two to a token, and selection biases that outweigh any score."""
    grouping = {"n_routed_experts": experts, "n_group": 4, "topk_group": 2, "moe_layer_freq": 1}
    settings = SIZES | MOE["deepseek_v3"] | grouping | settings
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    for name, buffer in model.named_buffers():
        if "correction_bias" in name:
            buffer.uniform_(-0.1, 0.1)[[0, 5]] = 2
    return model.eval()


@pytest.mark.parametrize(
    ("family", "settings"),
    [("deepseek_v3", {}), ("deepseek_v2", {"topk_method": "group_limited_greedy"})],
)
def test_ablated_experts_count_in_no_groups_score(family, settings):
    model = grouped_model(family, 16, **settings)
    ablated = [0, 5, 10, 15]
    kept = [expert for expert in range(16) if expert not in ablated]
    smaller = grouped_model(family, 12, **settings, num_experts_per_tok=3)
    with moe_train.steering(model, experts_per_token=3, ablate={1: ablated}):
        assert_same_logits(model, with_experts(model, kept, smaller))


def test_a_token_must_find_enough_experts_in_any_groups_that_it_may_take():
    model = grouped_model("deepseek_v3", 16)
    routes = moe_train.routes(model, IDS, experts_per_token=8, ablate={1: [0, 1, 2, 3]})
    assert routes.indices.min() == 4
    with pytest.raises(moe_train.UserError, match="only 7 to choose from in its 2 of 4 groups"):
        moe_train.routes(model, IDS, experts_per_token=8, ablate={1: [0]})


def test_a_bias_adds_to_the_logit():
    model = stock(saved("gpt_oss"))
    edited = copy.deepcopy(model)
    edited.model.layers[1].mlp.router.bias.data += torch.tensor([0, 2.0, 0, -0.5])
    with moe_train.steering(model, steer={1: {1: 2.0, 3: -0.5}}):
        assert_same_logits(model, edited)


def test_a_router_with_an_adapter_is_biased_once():
    model = stock(saved_tiny("hunyuan_v1_moe"))
    adapter = peft.LoraConfig(r=4, target_modules=["wg"], init_lora_weights=False)
    adapted = peft.get_peft_model(model, adapter).eval()
    merged = copy.deepcopy(adapted).merge_and_unload()
    changes = {"steer": {0: {1: 0.5}}, "ablate": {1: [2]}}
    with moe_train.steering(adapted, **changes), moe_train.steering(merged, **changes):
        assert_same_logits(adapted, merged, 1e-4)


def ours(*overrides):
    model = tiny_model("model.moe.experts=8", *overrides).eval()
    for layer in moe_layers(model):
        for router in layer.routers:
            router.selection_bias[0] = 2 * router.uses_bias
    return model


def our_logits(model):
    return model(input_ids=IDS.view(4, 12)).logits


@pytest.mark.parametrize("kind", ["softmax", "sigmoid", "top_p", "hash", "limited", "paths"])
@pytest.mark.parametrize("top_k", [1, 3])
def test_our_routers_take_another_number_of_experts(kind, top_k):
    overrides = *KINDS[kind], *["model.paths.choices=[fast, expert]"] * (kind == "paths")
    model = ours(*overrides)
    edited = ours(*overrides, f"model.moe.top_k={top_k}")
    edited.load_state_dict(model.state_dict())
    with moe_train.steering(model, experts_per_token=top_k):
        assert our_logits(model).equal(our_logits(edited))


@pytest.mark.parametrize(
    "kind", ["softmax", "sigmoid", "top_p", "relu", "expert_choice", "limited", "paths"]
)
def test_our_routers_choose_as_if_ablated_experts_were_pruned(kind):
    model = ours(*KINDS[kind])
    pruned = with_experts(model, [1, 2, 3, 4, 5, 7], ours(*KINDS[kind], "model.moe.experts=6"))
    with moe_train.steering(model, ablate={0: [0, 6], 1: [0, 6]}):
        logits = our_logits(model)
    assert_close(logits, our_logits(pruned), 1e-4)
    logits.square().sum().backward()
    assert all(p.grad.isfinite().all() for p in model.parameters() if p.grad is not None)


def test_experts_are_numbered_across_a_layers_groups():
    model = tiny_model("model.moe.groups={a: 2, b: {experts: 2, router: hash}}").eval()
    routes = moe_train.routes(model, IDS, ablate={0: [2]}, steer={0: {1: 50}})
    assert routes.indices[:, 0].unique(dim=0).tolist() == [[1, 3]]
    assert routes.indices[:, 1].unique().tolist() == [0, 1, 2, 3]


def test_a_layer_in_a_users_own_model_is_steered():
    model = torch.nn.Sequential(torch.nn.Identity(), moe_train.MoE(8, 4, top_k=2, init_std=0.5))
    hidden = torch.randn(5, 8)
    with moe_train.steering(model, experts_per_token=1, steer={1: {2: 100}}):
        output = model(hidden)
    assert_close(output, model[1].experts(hidden, torch.full((5, 1), 2), torch.ones(5, 1)))


class FirstTwo(moe_train.Router):
    def choose(self, scores):
        return torch.arange(2).expand(len(scores), 2)


def test_a_users_rule_gets_no_ablated_expert_and_cannot_ignore_the_number():
    model = tiny_model(f"model.moe.router={__name__}:FirstTwo").eval()
    routes = moe_train.routes(model, IDS, ablate={0: [0]})
    assert routes.indices.unique(dim=0).tolist() == [[[-1, 1], [0, 1]]]
    with pytest.raises(moe_train.UserError, match="chose 2 experts for a token when told to"):
        moe_train.routes(model, IDS, experts_per_token=3)


def test_a_linear_layer_inside_a_router_is_steered_however_it_multiplies():
    model = stock(saved("afmoe"))
    plain = copy.deepcopy(model)
    linear = model.model.layers[1].mlp.router.gate
    linear.forward = lambda hidden: torch.einsum("td,ed->te", hidden, linear.weight)
    changes = {"ablate": {1: [0]}, "steer": {1: {3: 2.0}}}
    with moe_train.steering(model, **changes), moe_train.steering(plain, **changes):
        assert_same_logits(model, plain)


def test_a_router_whose_logits_cannot_be_reached_is_refused():
    model = stock(saved("mixtral"))
    gate = model.model.layers[0].mlp.gate

    def forward(hidden):
        logits = torch.einsum("td,ed->te", hidden, gate.weight)
        return logits, *logits.softmax(1).topk(2)

    gate.forward = forward
    refusal = pytest.raises(moe_train.UserError, match="cannot be ablated or biased")
    with refusal, moe_train.steering(model, ablate={0: [1]}):
        logits_of(model)


def attributes_of(model):
    return {
        (name, key): copy.copy(value) if isinstance(value, dict | set) else value
        for name, module in model.named_modules()
        for key, value in vars(module).items()
    }


def test_the_model_is_restored_after_an_interrupt_inside_a_router():
    model = stock(saved("ernie4_5_moe"))
    logits = logits_of(model)
    before = attributes_of(model)

    def interrupt(*_):
        raise KeyboardInterrupt

    with (
        model.model.layers[1].mlp.gate.moe_statics.register_forward_hook(interrupt),
        pytest.raises(KeyboardInterrupt),
        moe_train.steering(model, experts_per_token=1, ablate={1: [0]}),
    ):
        logits_of(model)
    assert attributes_of(model) == before
    assert not torch.overrides.has_torch_function([logits])
    assert logits_of(model).equal(logits)


def test_steering_does_not_nest_but_holds_in_our_functions():
    model = moe_train.load_model(saved("mixtral"))
    with moe_train.steering(model, experts_per_token=1):
        with pytest.raises(moe_train.UserError, match="being steered already"):
            moe_train.routes(model, IDS, ablate={0: [1]})
        assert moe_train.routes(model, IDS).indices.shape == (48, 2, 1)
    assert moe_train.routes(model, IDS, experts_per_token=3).indices.shape == (48, 2, 3)


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("llama", {"experts_per_token": 1}, "is a dense model"),
        ("glm4_moe", {"ablate": {0: [1]}}, "layer 0 is no MoE layer; this model's are 1$"),
        ("mixtral", {"steer": {-1: {0: 1}}}, "layer -1 is no MoE layer"),
        ("mixtral", {"ablate": {1: [4]}}, "layer 1 .* no expert 4; choose from 0 to 3"),
        ("mixtral", {"steer": {1: {-1: 1}}}, "no expert -1"),
        ("mixtral", {"ablate": {0: [0, 1, 2]}}, "needs 2 experts, and may have only 1"),
        ("mixtral", {"experts_per_token": 5}, "needs 5 experts, and may have only 4"),
        ("mixtral", {"experts_per_token": 0}, "at least 1"),
        ("mixtral", {"ablate": {0: [1]}, "steer": {0: {1: 1}}}, "both ablated and biased"),
        ("mixtral", {"ablate": {0: 1}}, "lists of experts"),
        ("mixtral", {"ablate": {"0": [1]}}, "lists of experts"),
        ("mixtral", {"steer": {0: [1]}}, "experts' biases"),
        ("mixtral", {"steer": {0: {1: float("nan")}}}, "a bias must be a number"),
        ("relu", {"experts_per_token": 2}, "every expert over a threshold"),
        ("groups", {"experts_per_token": 2}, "a top_k of its own"),
        ("groups", {"ablate": {0: [0]}}, "may have only 0"),
    ],
)
def test_what_cannot_be_followed_is_refused(family, changes, cause):
    model = tiny_model(*KINDS[family]) if family in KINDS else stock(saved(family))
    with pytest.raises(moe_train.UserError, match=cause), moe_train.steering(model, **changes):
        pass


@pytest.mark.parametrize("changes", [{"ablate": {0: [1]}}, {"experts_per_token": 3}])
def test_a_table_of_experts_can_only_be_cut_short(changes):
    with pytest.raises(moe_train.UserError, match="looks up 2 experts for each token id"):
        moe_train.routes(saved_tiny("deepseek_v4"), IDS, **changes)


FLAGS = "--experts-per-token", "1", "--ablate", "0:1,0:2,1:0", "--steer", "1:3=1.5,0:0=-2e-1"
CHANGES = {
    "experts_per_token": 1,
    "ablate": {0: [1, 2], 1: [0]},
    "steer": {1: {3: 1.5}, 0: {0: -0.2}},
}


def test_eval_and_generate_follow_the_flags(capsys):
    folder = saved("granitemoe")
    model = stock(folder)
    ids = torch.tensor([[*b"The heron", 256]])
    with moe_train.steering(model, **CHANGES):
        loss = model(ids, labels=ids).loss.item()
        written = model.generate(ids[:, :-1], max_new_tokens=8, do_sample=False)[0]
    text = moe_train.load_tokenizer(folder).decode(written)

    data = write_jsonl(Path("a.jsonl"), ["The heron"])
    assert main(["eval", str(folder), "--data", str(data), "--json", *FLAGS]) == 0
    assert json.loads(capsys.readouterr().out)["val/loss"] == pytest.approx(loss)

    loaded = moe_train.load_model(folder)
    greedy = {"max_new_tokens": 8, "temperature": 0}
    plain = moe_train.generate(loaded, "The heron", **greedy)
    assert moe_train.generate(loaded, "The heron", **greedy, **CHANGES) == text != plain
    assert moe_train.generate(loaded, "The heron", **greedy) == plain


@pytest.mark.parametrize("command", ["eval", "generate", "chat"])
@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--ablate=3", "'3' is not LAYER:EXPERT"),
        ("--steer=3:9", "'3:9' is not LAYER:EXPERT=BIAS"),
        ("--steer=3:9=1,3:9=2", "3:9 is given twice"),
    ],
)
def test_a_misspelt_flag_is_refused(command, flag, cause, capsys):
    with pytest.raises(SystemExit, match="2"):
        main([command, "model", flag])
    assert cause in capsys.readouterr().err


def test_the_example_in_the_docs_runs():
    page = (REPOSITORY / "docs/inspection.md").read_text()
    [example] = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    names = {}
    exec(re.sub(r'ibm-granite/[^"]+', str(saved("granitemoe")), example), names)
    assert names["favourite"] in names["routes"].indices[:, 1]
    assert names["favourite"] not in names["without"].indices[:, 1]


def test_the_sampler_steers_a_linear_layer_inside_a_users_router():
    folder = saved("afmoe")
    model = stock(folder)
    tokenizer = moe_train.load_tokenizer(folder)
    with moe_train.steering(model, ablate={1: [0]}, steer={1: {3: 2.0}}):
        written = model.generate(torch.tensor([[*b"The heron"]]), max_new_tokens=8, do_sample=False)
        greedy = {"max_new_tokens": 8, "temperature": 0, "tokenizer": tokenizer}
        assert moe_train.generate(model, "The heron", **greedy) == tokenizer.decode(written[0])
