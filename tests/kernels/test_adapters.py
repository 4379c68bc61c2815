"""The expert op with LoRA's factors."""

import os
import random
import subprocess
import sys
from itertools import permutations

import pytest
import torch

from moe_train_kernels import Variant, experts_native, swiglu_experts
from moe_train_kernels.destinations import Passes
from moe_train_kernels.matrices import Scattered
from tests.kernels.test_experts import (
    TOLERANCES,
    adapters,
    assert_matches_float64,
    every_backend,
    inputs,
    token_by_token,
    with_gradients,
)


def adapted(hidden, indices, weights, gate_up, down, a1, b1, a2, b2, **options):
    loras = {"gate_up_lora": (a1, b1), "down_lora": (a2, b2)}
    return swiglu_experts(hidden, indices, weights, gate_up, down, **loras, **options)


def merged(hidden, indices, weights, gate_up, down, a1, b1, a2, b2):
    return token_by_token(hidden, indices, weights, gate_up + b1 @ a1, down + b2 @ a2)


@pytest.fixture
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


@every_backend
@pytest.mark.parametrize("ranks", [(8, 8), (3, 0), (0, 17), (33, 1)], ids=str)
def test_every_gradient_is_that_of_the_merged_matrices(backend, device, dtype, ranks):
    rng = random.Random(ranks[0])
    arguments = inputs(40, rng.randint(1, 70), rng.randint(1, 70), 4, 2, device, dtype)
    arguments[1] = arguments[1].where(arguments[1] != 2, 0)
    arguments += adapters(*arguments[3:], *ranks)
    passes = Passes() if ranks[0] == 3 else None
    results = with_gradients(adapted, *arguments, backend=backend, passes=passes)
    assert_matches_float64(results, arguments, 1.5 * TOLERANCES[dtype], merged)


@pytest.mark.parametrize("dtype", experts_native.DTYPES, ids=str)
@pytest.mark.parametrize("threads", [1, 3], indirect=True)
def test_a_crowded_expert_is_shared_among_chunks_and_threads(threads, dtype):
    arguments = inputs(300, 35, 33, 5, 3, dtype=dtype)
    arguments[1][:, :2] = 2
    arguments += adapters(*arguments[3:], 4, 5)
    results = with_gradients(adapted, *arguments, backend="native")
    assert_matches_float64(results, arguments, TOLERANCES[dtype], merged)


@pytest.mark.parametrize("threads", [2], indirect=True)
def test_fp32_weights_learn_in_bf16(threads):
    arguments = inputs(90, 24, 9, 7)
    arguments[1] = arguments[1].where(arguments[1] // 2 != 1, 0)
    with torch.autocast("cpu", torch.bfloat16):
        results = with_gradients(swiglu_experts, *arguments, backend="native")
    assert [x.dtype for x in results] == [torch.bfloat16] + [torch.float32] * 4
    assert_matches_float64(results, arguments, TOLERANCES[torch.bfloat16])


@pytest.mark.parametrize("variant", [Variant(), Variant(transposed=True)], ids=["plain", "turned"])
@pytest.mark.parametrize(("dtype", "stored"), [*permutations(experts_native.DTYPES)], ids=str)
def test_the_native_op_casts_weights_exactly_as_torch_does(dtype, stored, variant):
    hidden, indices, weights, *matrices = inputs(50, 70, 37, 4, 2, dtype=dtype)
    matrices = [(m.detach().float() * 1.001).to(stored) for m in matrices]
    matrices = [m.mT.contiguous() if variant.transposed else m for m in matrices]

    def results(own):
        def op(*arguments):
            return swiglu_experts(*arguments, *own, backend="native", variant=variant)

        return with_gradients(op, hidden, indices, weights)

    assert all(map(torch.equal, results(matrices), results([m.to(dtype) for m in matrices])))


@pytest.mark.parametrize("form", ["tensors", "passes", "scattered"])
def test_scales_count_as_part_of_b_and_backward_keeps_no_copy_of_it(form):
    hidden, indices, weights, *matrices = inputs()
    factors = adapters(*matrices, 2, 3)
    matrices = [matrix.detach() for matrix in matrices]
    given = [Scattered([(x,) for x in m]) if form == "scattered" else m for m in matrices]
    options = {"lora_scales": (2.0, 0.3), "passes": Passes() if form == "passes" else None}
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        actual = adapted(hidden, indices, weights, *given, *factors, **options)
    assert {x.data_ptr() for x in factors} <= {x.data_ptr() for x in saved}

    a1, b1, a2, b2 = factors
    expected = merged(hidden, indices, weights, *matrices, a1, 2 * b1, a2, 0.3 * b2)
    learning = hidden, weights, *factors
    results = [(x, torch.autograd.grad(x.sum(), learning)) for x in (actual, expected)]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def test_an_adapter_that_does_not_fit_is_refused():
    arguments = inputs()
    a1, b1, a2, b2 = adapters(*arguments[3:], 2, 2)
    with pytest.raises(ValueError, match=r"\[4, r, 6\] and \[4, 10, r\]"):
        adapted(*arguments, a1, b1.mT, a2, b2)


@pytest.mark.matrix
@pytest.mark.skipif(not torch.cpu.get_capabilities().get("avx2"), reason="the flags are for x86")
@pytest.mark.parametrize("without", ["-mno-amx-bf16", "-mno-amx-bf16 -mno-avx512f", "-mno-avx"])
def test_a_processor_with_fewer_instructions_computes_the_same(without):
    names = "test_adapters", "test_experts", "test_native_matrices"
    files = [__file__.replace("test_adapters", name) for name in names]
    command = [sys.executable, "-m", "pytest", *files, "-k", "native or crowded"]
    environment = {**os.environ, "CXX": f"c++ {without}"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
