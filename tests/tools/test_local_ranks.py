import sys

from tests.support.ranks import run_ranks


def prepared():
    probed = "__compatible_ops__" in vars(sys.modules["deepspeed.ops"])
    return probed, "torch._inductor.compile_fx" in sys.modules


def test_a_forked_rank_starts_with_deepspeeds_slow_preparations_done():
    """The fork server passes over an import that fails, so nothing else would tell."""
    assert run_ranks(1, prepared) == [(True, True)]
