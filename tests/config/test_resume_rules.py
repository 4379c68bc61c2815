from moe_train import Config
from moe_train.config.fields import OnResume
from moe_train.config.tree import flatten
from moe_train.config.validation import on_resume

# As the first release had them, by the beginnings of keys.
FIXED = (
    *("model.", "objective.", "optim.name", "run.seed", "run.init_from", "data.seq_len"),
    *("data.seed", "data.events.stride", "data.events.targets", "train.batch_size"),
    *("train.freeze", "train.unfreeze", "train.only_experts", "train.lora."),
)
FREE = ("model.attention", "model.trust_remote_code", "model.commit", "objective.teacher")
STEERS = ("optim.", "balance.", "data.bits.", "data.events.", "train.clip", "train.precision")
FIXED += ("train.select_experts", "train.selected_experts", "size.", "optim.matrices")
STEERS += ("stages",)
FREE += ("model.offload",)
GRPO_STEERS = "reward", "reward_weights", "scale_rewards", "loss", "clip", "clip_high", "replay"


def test_every_key_declares_the_rule_that_it_was_released_with():
    keys = [*flatten(Config().model_dump()), "data.train.a.b.weight", "data.events.types.x"]
    for key in (f"objective.{name}" for name in (*GRPO_STEERS, "mtp_weight")):
        keys.remove(key)
        assert on_resume(key) is OnResume.STEERS
    for key in keys:
        fixed = (key.startswith(FIXED) and key not in FREE) or key.endswith(".weight")
        steers = OnResume.STEERS if key.startswith(STEERS) else OnResume.FREE
        assert on_resume(key) is (OnResume.FIXED if fixed else steers), key
    assert on_resume("train.component_clip.router") is OnResume.STEERS
    assert on_resume("balance.extra.mine.weight") is OnResume.STEERS
