"""Every family of transformers that is given a variable-length kernel must compute the same."""

from functools import partial

import pytest
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from moe_train.data.packing import as_batch
from moe_train.models import attention
from moe_train.models.hf.delta_net import fuse_delta_nets
from moe_train.models.hf.norms import fuse_norms
from moe_train_kernels.varlen import _masked
from tests.support import families
from tests.support.layouts import sampled

SLIDING = {"sliding_window": 3, "use_sliding_window": True, "max_window_layers": 1}
SAMPLE = "qwen2_moe", "phimoe", "mistral", "deepseek_v3"
NATIVE_SAMPLE = *SAMPLE, "gpt_oss"


def tiny(family, sliding=SLIDING, unsuited=attention.misfit):
    """None if these sizes do not make a small model of it that runs."""
    own = (families.MOE | families.UPCYCLED | families.OTHERS).get(family, {"head_dim": 8})
    try:
        windows = (
            sliding if hasattr(transformers.AutoConfig.for_model(family), "sliding_window") else {}
        )
        config = transformers.AutoConfig.for_model(family, **families.SIZES | own | windows)
        with torch.device("meta"):  # some families have vast buffers
            skeleton = transformers.AutoModelForCausalLM.from_config(config)
        size = sum(x.numel() for x in (*skeleton.parameters(), *skeleton.buffers()))
        if size > 3e7 or unsuited(skeleton):
            return None
        model = transformers.AutoModelForCausalLM.from_config(config).eval()
        model(input_ids=torch.arange(4)[None], use_cache=False)
    except Exception:  # noqa: BLE001
        return None
    return model


@pytest.mark.parametrize(
    "family", sampled([(n,) for n in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES], [(n,) for n in SAMPLE])
)
@torch.no_grad()
def test_packed_documents_get_the_logits_that_each_gets_alone(family, monkeypatch):
    torch.manual_seed(0)
    if (model := tiny(family)) is None:
        assert family not in SAMPLE
        pytest.skip("it keeps its own attention, or has no tiny form")
    documents = torch.arange(20, 34).split([9, 5])
    alone = torch.cat([model(input_ids=ids[None], use_cache=False).logits for ids in documents], 1)

    reference = partial(attention._attend, _masked)
    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "varlen", reference)
    monkeypatch.setattr(attention, "_can_run", lambda *_: True)
    attention.use_attention(model, "varlen")
    positions = torch.cat([torch.arange(len(ids)) for ids in documents])
    batch = as_batch({"input_ids": torch.cat(documents)[None], "position_ids": positions[None]})
    packed = model(**attention.packed_inputs(model, batch)).logits
    torch.testing.assert_close(packed, alone, rtol=1e-3, atol=1e-3)


def unsuited_natively(model):
    fuse_delta_nets(model)
    return attention.misfit(model) and not attention.suits_native_sinks(model)


@pytest.mark.parametrize(
    "family",
    sampled([(n,) for n in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES], [(n,) for n in NATIVE_SAMPLE]),
)
@torch.no_grad()
def test_so_they_do_on_the_native_attention_and_the_fused_norms(family):
    torch.manual_seed(0)
    if (model := tiny(family, unsuited=unsuited_natively)) is None:
        assert family not in NATIVE_SAMPLE
        pytest.skip("it keeps its own attention, or has no tiny form")
    documents = torch.arange(20, 34).split([9, 5])
    alone = torch.cat([model(input_ids=ids[None], use_cache=False).logits for ids in documents], 1)

    fuse_delta_nets(model)
    attention.use_attention(model, "native")
    fuse_norms(model)
    positions = torch.cat([torch.arange(len(ids)) for ids in documents]).expand(64, -1)
    batch = as_batch({"input_ids": torch.cat(documents).expand(64, -1), "position_ids": positions})
    inputs = attention.packed_inputs(model, batch)
    assert "bounds" in inputs
    torch.testing.assert_close(model(**inputs).logits[-1:], alone, rtol=1e-3, atol=1e-3)
