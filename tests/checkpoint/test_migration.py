"""What opening makes of an earlier release's manifest. test_released_formats.py resumes them."""

import json
import shutil
from pathlib import Path

import pytest

from moe_train.checkpoint.manifest import DamagedCheckpoint
from moe_train.checkpoint.migration import open_manifest
from tests.support.runs import REPOSITORY

FIXTURES = REPOSITORY / "tests/fixtures"
LORA = "kinds-1/lora-on-mixtral/run/checkpoints/step-000002"


def opened_after(edit):
    folder = Path(shutil.copytree(FIXTURES / LORA, "checkpoint"))
    manifest = json.loads((folder / "manifest.json").read_text())
    del manifest["sha256"]
    edit(manifest)
    (folder / "manifest.json").write_text(json.dumps(manifest))
    return open_manifest(folder)


@pytest.mark.parametrize(
    ("run", "has_chats"), [("format-1/run/*/step-000003", False), ("reading-1/run/*/step-*", True)]
)
def test_the_state_gains_the_keys_that_it_lacked(run, has_chats):
    [folder] = FIXTURES.glob(run)
    state = open_manifest(folder).state
    assert (state["has_chats"], state["reading"], state["sources"]) == (has_chats, 1, None)
    assert str(folder.parents[1]) in state["lineage"]
    assert state["callbacks"]["saving"].items() >= {"best": None, "kept": []}.items()


def test_the_only_adapter_of_a_module_goes_to_the_stack_that_the_targets_name():
    def adapt_only_the_first_stack(manifest):
        manifest["config"]["train"]["lora"]["targets"] = ["gate_up_proj"]
        manifest["tensors"] = {
            key.replace(".experts.base_layer.", ".experts."): entry
            for key, entry in manifest["tensors"].items()
            if ".experts.lora_" not in key
        }

    tensors = opened_after(adapt_only_the_first_stack).tensors
    experts = "model/model.layers.0.mlp.experts."
    shapes = {k.removeprefix(experts): v.shape for k, v in tensors.items() if k.startswith(experts)}
    assert shapes == {
        "gate_up_proj": (4, 48, 16),
        "down_proj": (4, 16, 24),
        "lora_A_gate_up_proj": (4, 1, 16),
        "lora_B_gate_up_proj": (4, 48, 1),
    }


def test_a_manifest_that_no_release_wrote_is_damage():
    with pytest.raises(DamagedCheckpoint, match=r"manifest\.json is not as any release wrote it"):
        opened_after(lambda manifest: manifest["state"].update(callbacks=None))
