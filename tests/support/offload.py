"""Fine-tunes that can be offloaded, and what shows whether that changed them."""

import torch

import moe_train
from tests.support.families import saved
from tests.support.published import published
from tests.support.runs import repeatable_lines

_LORA = "train.lora.rank=2"


def job(name):
    """Overrides for each way in which frozen weights can lie in their files, or fail to."""
    model, *others = {
        "fp8": lambda: (published("fp8"), _LORA),
        "mxfp4": lambda: (published("mxfp4"), _LORA, "train.activation_checkpointing=true"),
        "bf16": lambda: (saved("glm4_moe", torch.bfloat16), _LORA),
        "nf4": lambda: (saved("mixtral", wide=True), _LORA, "model.quantize=nf4"),
        "unfused": lambda: (saved("ernie4_5_moe"), _LORA),
        "selected": lambda: (saved("qwen3_moe"), "train.select_experts=0.5"),
        "teacher": lambda: (
            saved("llama"),
            f"objective={{name: distill, teacher: {saved('mixtral')}}}",
        ),
    }[name]()
    settings = "train={steps: 2, batch_size: 2, micro_batch_size: 1}", "optim.lr=0.01"
    return f"model.pretrained={model}", *settings, "data.val_max_bytes=100", *others


def assert_same_bits(actual, expected):
    """Compare two runs' losses and gradient norms, and the weights that their gradients gave."""
    assert repeatable_lines(actual) == repeatable_lines(expected)
    ours, theirs = (
        moe_train.load_model(run, merge=False).state_dict() for run in (actual, expected)
    )
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
