"""The expert op on every variant, against transformers' own eager experts modules."""

import copy
import importlib
import re
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from torch.func import functional_call

from moe_train_kernels import Variant, experts_native, register, swiglu_experts
from moe_train_kernels.destinations import Passes
from moe_train_kernels.encoder import NAMED_FORMATS, quantize
from moe_train_kernels.recognition import recognise
from moe_train_kernels.selection import check_backends
from tests.kernels.test_adapters import threads  # noqa: F401
from tests.kernels.test_experts import (
    CASES,
    TOLERANCES,
    adapters,
    assert_matches_float64,
    inputs,
    with_gradients,
)

LIMIT = 0.75 + 2**-7  # which many values pass
CLAMPS = {"swiglu_alpha": 1.702, "swiglu_limit": LIMIT, "swiglu_limits": [LIMIT]}
FAMILIES = {
    "gpt_oss": ("gpt_oss.GptOssExperts", {}),
    "privacy_filter": ("openai_privacy_filter.OpenAIPrivacyFilterExperts", {}),
    "minimax_m3": ("minimax_m3_vl.MiniMaxM3VLExperts", {}),
    "deepseek_v4": ("deepseek_v4.DeepseekV4Experts", {}),
    "step3p7": ("step3p7.Step3p7Experts", {}),
    "inkling2": ("inkling2.Inkling2Experts", {}),
    "gemma4": ("gemma4.Gemma4TextExperts", {}),
    "nemotron_h": ("nemotron_h.NemotronHExperts", {}),
    "aria": ("aria.AriaExperts", {}),
    "gelu": ("mixtral.MixtralExperts", {"hidden_act": "gelu"}),
    "relu": ("mixtral.MixtralExperts", {"hidden_act": "relu"}),
}


class Settings(SimpleNamespace):
    """A config for any family's experts."""

    def __getattr__(self, name):
        if re.fullmatch("(moe_)?n.*_experts", name):
            return self.count
        if name.endswith(("intermediate_size", "ffn_hidden_size")):
            return self.inner
        if name == "moe_hidden_size":
            return self.hidden_size
        raise AttributeError(name)


def built(path, width=8, inner=4, count=4, **own):
    family, name = path.split(".")
    kind = getattr(importlib.import_module(f"transformers.models.{family}.modeling_{family}"), name)
    settings = {
        **{"hidden_act": "silu", "hidden_activation": "gelu_pytorch_tanh"},
        **{"mlp_hidden_act": "relu2", "mlp_gate_softcap": 2.0, "mlp_up_softcap": 5.0},
        **{"limit_after_act": True, "moe_latent_size": None, "post_norm_eps": 1e-6},
        **{"rms_norm_eps": 1e-6, "_experts_implementation": "eager", **CLAMPS, **own},
    }
    config = Settings(hidden_size=width, inner=inner, count=count, **settings)
    module = kind(config, 0) if family in ("step3p7", "bailing_hybrid") else kind(config)
    torch.manual_seed(0)
    for parameter in module.parameters():
        parameter.data = coarse(parameter.shape, 8 * 2 ** (width.bit_length() // 2))
    return module


def coarse(shape, divisor):
    """So that H is nearly exact in 16 bits, and no rounding takes it across a clamp."""
    return torch.randint(-4, 5, shape) * 2 / divisor


class Case:
    """A module's op, and the module itself, as functions of all that has a gradient."""

    def __init__(self, family, tokens, width, inner, device="cpu", dtype=torch.float32, rank=0):
        path, own = FAMILIES[family]
        self.module = built(path, width, inner, **own)
        self.variant, stacks = recognise(self.module), dict(self.module.named_parameters())
        self.names = sorted(stacks, key=lambda name: (name.endswith("bias"), "down" in name))
        hidden, indices, weights, *_ = inputs(tokens, width, 1, 4, 2, device, dtype)
        hidden.data = torch.randint_like(hidden, -2, 3)
        own = [stacks[name].detach().to(hidden).requires_grad_() for name in self.names]
        factors = adapters(*(self.upright(matrix) for matrix in own[:2]), rank, rank)
        for factor in factors:
            factor.data = (factor.data * 2).round() / 4
        self.arguments = [hidden, indices.where(indices != 1, 0), weights, *factors, *own]

    def upright(self, matrix):
        return matrix.mT if self.module.is_transposed else matrix

    def ours(self, hidden, indices, weights, a1, b1, a2, b2, first, second, *biases, **options):
        options |= {"gate_up_lora": (a1, b1), "down_lora": (a2, b2), "biases": biases or None}
        routed = hidden, indices, weights
        return swiglu_experts(*routed, first, second, variant=self.variant, **options)

    def theirs(self, hidden, indices, weights, a1, b1, a2, b2, first, second, *biases):
        stacks = first + self.upright(b1 @ a1), second + self.upright(b2 @ a2), *biases
        filled = indices < len(first)  # gpt-oss has no empty slot
        routed = hidden, indices * filled, weights * filled
        return functional_call(self.module, dict(zip(self.names, stacks, strict=True)), routed)

    def check(self, tolerance, **options):
        results = with_gradients(self.ours, *self.arguments, **options)
        assert_matches_float64(results, self.arguments, tolerance, self.theirs)


def on_every_backend(name, values, sample):
    """Triton's interpreter is slow, so outside the matrix it takes only the sample, in fp32."""
    cases = []
    for value, (backend, device, dtype) in product(values, CASES):
        is_quick = backend != "triton" or (value in sample and dtype == torch.float32)
        marks = [] if is_quick or device == "cuda" else pytest.mark.matrix
        cases.append(pytest.param(value, backend, device, dtype, marks=marks))
    return pytest.mark.parametrize((name, "backend", "device", "dtype"), cases, ids=str)


@on_every_backend("family", FAMILIES, ["gpt_oss", "step3p7", "inkling2", "gemma4", "nemotron_h"])
def test_output_and_every_gradient_are_those_of_transformers(family, backend, device, dtype):
    seed = list(FAMILIES).index(family)
    case = Case(family, 30, 19 + seed, 37 - seed, device, dtype, rank=3 * (seed % 2))
    is_in_fp32 = family in ("inkling2", "privacy_filter")  # whatever they are given
    case.check(max(TOLERANCES[dtype], is_in_fp32 * TOLERANCES[torch.float32]), backend=backend)


@on_every_backend("family", ["gpt_oss", "nemotron_h"], [])
def test_adapters_and_shared_passes_span_several_tiles(family, backend, device, dtype):
    case = Case(family, 20, 70, 67, device, dtype, rank=2)
    case.check(TOLERANCES[dtype], backend=backend, passes=Passes())


@pytest.mark.parametrize("dtype", experts_native.DTYPES, ids=str)
@pytest.mark.parametrize("threads", [1, 3], indirect=True)
@pytest.mark.parametrize("family", ["gpt_oss", "nemotron_h"])
def test_a_crowded_expert_is_shared_among_chunks_blocks_and_threads(family, threads, dtype):  # noqa: F811
    case = Case(family, 500, 400, 410, dtype=dtype, rank=1)
    case.arguments[1][:, 0] = 2
    case.check(TOLERANCES[dtype], backend="native")


@on_every_backend("stored", NAMED_FORMATS.values(), [])
def test_quantised_and_transposed_weights_count_as_what_they_expand_to(
    backend, device, dtype, stored, monkeypatch
):
    monkeypatch.setitem(CLAMPS, "swiglu_limit", 70.0)  # these weights are not coarse
    case = Case("gpt_oss", 12, 64, 32, device, dtype, rank=2)
    *learning, first, second, first_bias, second_bias = case.arguments
    narrow = [quantize(matrix.detach(), stored) for matrix in (first, second)]
    exact = [matrix.decode(dtype).cpu().double() for matrix in narrow]

    def on(op, matrices, **options):
        return lambda *own: op(*own[:-2], *matrices, *own[-2:], **options)

    arguments = *learning, first_bias, second_bias
    results = with_gradients(on(case.ours, narrow, backend=backend), *arguments)
    assert_matches_float64(results, arguments, TOLERANCES[dtype], on(case.theirs, exact))


def test_an_expert_that_is_not_trained_has_no_gradient_in_its_biases():
    case, trained = Case("gpt_oss", 30, 9, 5), torch.tensor([True, True, False, True])
    found = with_gradients(case.ours, *case.arguments, trained=trained)[-4:]
    for ours, theirs in zip(found, with_gradients(case.theirs, *case.arguments)[-4:], strict=True):
        assert theirs[2].any()
        theirs[2] = 0
        torch.testing.assert_close(ours, theirs)


def test_without_tokens_every_stack_still_gets_a_gradient_of_zero():
    case = Case("gpt_oss", 0, 9, 5)
    assert not any(grad.any() for grad in with_gradients(case.ours, *case.arguments))


@pytest.mark.parametrize("family", ["gpt_oss", "step3p7", "nemotron_h", "relu"])
def test_the_self_check_passes_a_correct_kernel_in_16_bits(family):
    variant = Case(family, 1, 4, 4).variant
    faults = check_backends(torch.device("cpu"), torch.bfloat16, (4, 96, 40), 4, variant)
    assert faults == {"native": None}


@pytest.mark.parametrize(
    ("family", "own", "expected"),
    [
        ("lfm2_moe.Lfm2MoeExperts", {}, Variant()),
        ("beam.BeamExperts", {}, Variant()),
        ("step3p7.Step3p7Experts", {"swiglu_limits": [0]}, Variant()),
        ("step3p7.Step3p7Experts", {"swiglu_limits": [7]}, Variant(limit=7, clamps_after=True)),
        ("glm5_next.Glm5NextTextExperts", {"swiglu_limit": 10.0}, Variant(limit=10)),
        ("mixtral.MixtralExperts", {"hidden_act": "gelu_new"}, Variant("gelu_tanh")),
        ("mixtral.MixtralExperts", {"hidden_act": "relu6"}, "another activation"),
        ("mixtral.MixtralExperts", {"hidden_act": "gelu_10"}, "another activation"),
        ("mixtral.MixtralExperts", {"hidden_act": "prelu"}, "the parameter act_fn.weight"),
        ("muse_spark.MuseSparkExperts", {}, "a norm"),
    ],
)
def test_a_module_without_weights_is_recognised_by_what_it_computes(family, own, expected):
    with torch.device("meta"):
        assert recognise(built(family, **own)) == expected


@pytest.mark.parametrize(
    ("gate", "reason"),
    [
        (lambda h: torch.nn.functional.silu(h[:, 1::2]) * h[:, ::2], "another activation"),
        (lambda h: h[:, :4] * torch.nan, "an activation that cannot be probed"),
        (lambda h: h.chunk(2, 1)[0] * torch.nan, "another activation"),
    ],
)
def test_a_gate_that_belies_its_declarations_is_not_taken(gate, reason):
    module = built("mixtral.MixtralExperts")
    module._apply_gate = gate
    assert recognise(module).startswith(reason)


@pytest.mark.matrix
@pytest.mark.skipif(torch.__version__ < "2.12", reason="its compiler takes no module as a constant")
def test_a_registered_module_compiles_into_one_graph():
    register()
    eager = built("gpt_oss.GptOssExperts")
    fused, (hidden, indices, weights, *_) = copy.deepcopy(eager), inputs(width=8)
    fused.config._experts_implementation = "moe_train"
    compiled = torch.compile(fused, backend="aot_eager", fullgraph=True)
    results = (with_gradients(own, hidden, indices % 4, weights) for own in (compiled, eager))
    torch.testing.assert_close(*results)


@pytest.mark.matrix
def test_all_families_without_a_norm_in_their_experts_run_on_the_op():
    register()
    found, (hidden, indices, weights, *_) = {}, inputs(width=8)
    for file in Path(transformers.__file__).parent.glob("models/*/modeling_*.py"):
        for name in re.findall(r"@use_experts_implementation.*\nclass (\w+)", file.read_text()):
            module = built(f"{file.parent.name}.{name}")
            found[name] = recognise(module)
            if isinstance(found[name], Variant):
                expected = with_gradients(module, hidden, indices % 4, weights)
                module.config._experts_implementation = "moe_train"
                actual = with_gradients(module, hidden, indices % 4, weights)
                torch.testing.assert_close(actual, expected)
    reasons = [reason for reason in found.values() if isinstance(reason, str)]
    assert set(reasons) == {"a norm"}
    assert len(reasons) < 0.1 * len(found)


def test_arguments_that_do_not_fit_the_variant_are_refused():
    arguments, biases = inputs(), (torch.zeros(4, 10), torch.zeros(4, 6))
    for options, message in [
        ({"biases": biases}, r"biased=False, expected biases \[\]"),
        ({"variant": Variant(biased=True), "biases": biases[::-1]}, r"\[\(4, 10\), \(4, 6\)\]"),
        ({"variant": Variant(gated=False)}, r"\[E, n, d\]"),
        ({"variant": Variant(transposed=True)}, "after transposing"),
    ]:
        with pytest.raises(ValueError, match=message):
            swiglu_experts(*arguments, **options)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"activation": "mish"}, "not 'mish'"),
        ({"limit": -1}, "negative"),
        ({"activation": "gelu", "alpha": 2}, "for silu"),
        ({"gated": False, "interleaved": True}, "for gated"),
    ],
)
def test_a_variant_that_means_nothing_is_refused(fields, message):
    with pytest.raises(ValueError, match=message):
        Variant(**fields)
