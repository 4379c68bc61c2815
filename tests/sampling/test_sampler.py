"""The sampler against transformers one at a time, a full pass, and itself in other batches."""

import itertools

import pytest
import torch
import transformers

import moe_train
from moe_train.config.seams import ROUTERS
from moe_train.models.generation import Sampling
from moe_train.sampling import sampler
from moe_train.sampling.abilities import abilities_of
from moe_train.sampling.forward import Forward
from moe_train.sampling.records import Prompt
from moe_train.sampling.sampler import sample
from moe_train.sampling.slot_cache import SlotCache
from tests.support import families
from tests.support.layouts import sampled
from tests.support.models import tiny_model
from tests.support.replays import counted_replays
from tests.support.sampling import (
    CPU,
    GREEDY,
    assert_greedy_as_transformers,
    full_pass_logprobs,
    ids_by_key,
    mixed_prompts,
    sampled_by_key,
)

WARM = Sampling(10, CPU, temperature=1.5, top_p=0.9, seed=3, logprobs=True)


@pytest.fixture(scope="module")
def model():
    return tiny_model("data.seq_len=64").eval()


@pytest.fixture
def passes(model):
    """The shape of the ids in each pass of the model, after its trial."""
    abilities_of(Forward(model, CPU, reads_routes=False))
    shapes = []
    embedding = model.get_input_embeddings()
    with embedding.register_forward_pre_hook(lambda _, args: shapes.append(args[0].shape)):
        yield shapes


def built(family, **changes):
    settings = families.SIZES | families.MOE["mixtral"] | changes
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **settings)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


@pytest.mark.parametrize(
    ("family", "takes_slots"),
    sampled(
        [(name, True) for name in (*families.MOE, "mistral", "lfm2", "gpt2", "gemma2")]
        + [("llama4_text", False)],
        [("mistral", True), ("lfm2", True), ("llama4_text", False)],
    ),
)
def test_greedy_batches_are_transformers_one_at_a_time(family, takes_slots):
    ours = moe_train.load_model(families.saved(family))
    assert_greedy_as_transformers(ours, families.stock(families.saved(family)))
    assert abilities_of(Forward(ours, CPU, reads_routes=False)).takes_slots == takes_slots


@pytest.mark.matrix
@pytest.mark.parametrize("held", ["model.offload=none", "model.offload=disk", "model.quantize=nf4"])
def test_an_unmerged_adapter_samples_as_its_full_pass_says(held, tuning):
    base = f"model.pretrained={families.saved('qwen3_moe', wide=True)}"
    run = moe_train.train(None, base, *tuning, held, "train.lora.rank=2", "optim.lr=0.01")
    offload = "disk" if "disk" in held else "none"
    adapted = moe_train.load_model(run.dir, merge=False, offload=offload)
    assert any("lora" in name for name, _ in adapted.named_parameters())
    assert_greedy_as_transformers(adapted, adapted)


OURS = {
    **{router: f"model.moe.router={router}" for router in ROUTERS.built_in},
    "capacity": "model.moe.capacity_factor=0.5",
    "paths": "model.paths.enabled=true",
    "connections": "model.connections.kind=layers",
}


@pytest.mark.parametrize(
    "feature", sampled([(name,) for name in OURS], [("paths",), ("connections",)])
)
def test_our_own_models_sample_as_they_generate(feature):
    ours = tiny_model(OURS[feature]).eval()
    assert_greedy_as_transformers(ours, ours, mixed_prompts((7, 1, 4)))


def test_a_long_sequence_does_not_change_the_rope_of_a_short_one():
    factors = {"short_factor": [1.0] * 4, "long_factor": [8.0] * 4, "factor": 4.0}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 16}
    stretched = built("mixtral", head_dim=8, rope_parameters=rope | factors)
    assert_greedy_as_transformers(stretched, stretched, mixed_prompts((4, 20)))


def test_a_model_without_a_cache_reads_everything_again():
    uncached = built("openai-gpt")
    assert_greedy_as_transformers(uncached, uncached, mixed_prompts((4, 2, 4)))


def test_a_sample_depends_on_seed_row_and_number_but_not_on_its_batch(model):
    prompts = [prompt._replace(samples=3) for prompt in mixed_prompts((6, 1, 9, 6))]
    before = torch.get_rng_state()
    together = ids_by_key(model, prompts, WARM)
    assert torch.get_rng_state().equal(before)
    assert ids_by_key(model, prompts[::-1], WARM, slots=2) == together
    assert len({tuple(together[2, number]) for number in range(3)}) == 3
    assert ids_by_key(model, prompts[2:3], WARM._replace(seed=4))[2, 0] != together[2, 0]
    assert ids_by_key(model, [prompts[2]._replace(row=9)], WARM)[9, 0] != together[2, 0]


def test_logprobs_are_at_the_temperature_and_routes_are_the_full_passs(model):
    prompts = mixed_prompts((6, 2, 4))
    completions = sampled_by_key(model, prompts, WARM._replace(routes=True), slots=3)
    for (row, _), completion in completions.items():
        expected = full_pass_logprobs(model, prompts[row].ids, completion.ids, WARM.temperature)
        torch.testing.assert_close(torch.tensor(completion.logprobs), expected, rtol=0, atol=1e-5)
        records = []
        gates = [layer.mlp.gate for layer in model.model.layers]
        hooks = [
            gate.register_forward_hook(lambda *x, to=records: to.append(x[2])) for gate in gates
        ]
        model(input_ids=torch.tensor([prompts[row].ids + completion.ids[:-1]]))
        for hook in hooks:
            hook.remove()
        assert completion.routes.indices.equal(torch.stack([r.indices for r in records], 1))
        weights = torch.stack([record.weights for record in records], 1)
        torch.testing.assert_close(completion.routes.weights, weights)


def test_frequencies_of_two_tokens_fit_the_models_probabilities(model):
    prompt, count = [3, 4], 2000
    sampling = Sampling(2, CPU, temperature=0.5, top_p=1)
    pairs = ids_by_key(model, [Prompt(0, prompt, count)], sampling, slots=500).values()
    with torch.no_grad():
        logits = model(input_ids=torch.tensor([[*prompt, token] for token in range(50)])).logits
    chances = (logits / sampling.temperature).softmax(2)
    expected = count * (chances[0, 1, :, None] * chances[:, 2]).flatten()
    observed = torch.tensor([50 * a + b for a, b in pairs]).bincount(minlength=2500)
    common = expected > 5
    chi_square = ((observed - expected) ** 2 / expected)[common].sum()
    assert common.sum() > 30
    assert chi_square < common.sum() + 4 * (2 * common.sum()).sqrt()


def test_a_prompt_is_read_once_and_an_ended_sample_gives_its_slot_away(model, passes):
    prompts = [Prompt(0, [1] * 5, max_new_tokens=9), Prompt(1, [2] * 7, 4, max_new_tokens=3)]
    assert len(list(sample(model, prompts, WARM, slots=2))) == 5
    assert passes == [(1, 5), (1, 7), *[(2, 1)] * 8]


def test_prompts_of_like_length_are_prefilled_together_within_a_budget(model, passes, monkeypatch):
    monkeypatch.setattr(sampler, "_CPU_PREFILL_TOKENS", 40)
    prompts = [Prompt(row, [1] * length) for row, length in enumerate([4, 60, 20, 5, 19, 3])]
    list(sample(model, prompts, WARM._replace(max_new_tokens=1)))
    assert passes == [(3, 5), (1, 30), (1, 30), (2, 20)]


def test_many_short_samples_are_replayed(model):
    prompts = [Prompt(row, [1, 2], max_new_tokens=3) for row in range(12)]
    together = ids_by_key(model, prompts, WARM)
    with counted_replays() as replays:
        assert ids_by_key(model, prompts, WARM, slots=1) == together
    assert replays.called


def test_prompts_are_read_lazily(model):
    rows = itertools.count()
    completions = sample(model, (Prompt(row, [1, 2]) for row in rows), WARM, slots=2)
    assert next(completions).row == 0
    completions.close()
    assert next(rows) <= 12


def test_the_cache_follows_what_is_needed_within_its_share_of_memory(model, monkeypatch):
    resize, sizes = SlotCache.resize, []

    def measured(cache, *args):
        resize(cache, *args)
        sizes.append(sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers))

    prompts = [Prompt(0, [1] * 60), *(Prompt(row, [2, 3]) for row in range(1, 9))]
    sampling = WARM._replace(max_new_tokens=4)
    unbounded = ids_by_key(model, prompts, sampling)
    long_slot = 64 * 2 * 2 * 16 * 4  # places, layers, keys and values, their size, and bytes
    monkeypatch.setattr(SlotCache, "resize", measured)
    monkeypatch.setattr(sampler, "_room_for_cache", lambda _: 2 * long_slot)
    assert ids_by_key(model, prompts, sampling) == unbounded
    assert max(sizes) == 2 * long_slot
    assert sizes[-1] < long_slot


def test_a_sample_ends_at_a_stop_token_or_by_its_own_test_but_not_too_early(model):
    prompt = Prompt(0, [7, 8, 9])
    streamed = []
    [free] = sample(model, [prompt], GREEDY, on_token=lambda *event: streamed.append(event))
    assert (len(free.ids), free.end) == (10, "length")
    assert streamed == [(0, 0, token) for token in free.ids]

    stopping = GREEDY._replace(stop_ids=(free.ids[2], 999))
    first = free.ids.index(free.ids[2])
    [stopped] = sample(model, [prompt], stopping)
    assert (stopped.ids, stopped.end) == (free.ids[: first + 1], "token")
    [longer] = sample(model, [prompt], stopping._replace(min_new_tokens=5))
    options = {"min_new_tokens": 5, "max_new_tokens": 10, "eos_token_id": free.ids[2]}
    assert longer.ids == model.generate(torch.tensor([prompt.ids]), **options)[0, 3:].tolist()

    [tested] = sample(model, [prompt._replace(stop=lambda ids: len(ids) == 4)], GREEDY)
    assert (tested.ids, tested.end) == (free.ids[:4], "stop")


def test_a_table_of_positions_ends_a_sample_but_rope_does_not(model):
    prompts = [Prompt(0, [1] * 62)]
    assert len(ids_by_key(built("gpt2"), prompts, GREEDY)[0, 0]) == 3
    assert len(ids_by_key(model, prompts, GREEDY)[0, 0]) == 10


@pytest.mark.parametrize(
    ("ids", "cause"), [([], "has no tokens"), ([1] * 65, "has 65 tokens.*holds 64")]
)
def test_a_prompt_that_cannot_be_continued_is_refused(model, ids, cause):
    with pytest.raises(moe_train.UserError, match=cause):
        list(sample(model, [Prompt(5, ids)], WARM))


@pytest.mark.parametrize("sampling", [GREEDY._replace(logprobs=False), WARM])
def test_logits_that_are_not_finite_are_an_error_that_names_the_row(sampling):
    broken = tiny_model("model.tie_embeddings=false").eval()
    broken.get_input_embeddings().weight.data[9] = torch.nan
    with pytest.raises(moe_train.UserError, match="logits for row 1 are not finite"):
        list(sample(broken, [Prompt(0, [1, 2]), Prompt(1, [1, 9])], sampling))


def test_a_model_in_training_mode_is_refused():
    with pytest.raises(ValueError, match="evaluation mode"):
        next(sample(tiny_model().train(), [Prompt(0, [1])], WARM))
