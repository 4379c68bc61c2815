"""What gates between heads ask of the rest of a config. It imports no torch."""

from moe_train.config.schema import Config
from moe_train.errors import first_that_holds

GATED_FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "olmo2")


def settle(config: Config) -> None:
    """Give the config the gates' learning rate, or raise a ValueError at a conflict."""
    model = config.model
    train = config.train
    connections = model.connections
    if connections.kind != "heads":
        return
    # Adam moves a static logit by the rate, and a predicted one by far more.
    config.optim.derive("lr", 1e-3 if connections.encoder_in_use else 1.0)
    is_dense = model.pretrained and not model.moe.experts and model.layers >= 2
    conflicts = {
        "model.connections.kind=heads needs a dense model.pretrained of two layers or more, and "
        f"no model.moe.experts. The families are {', '.join(GATED_FAMILIES)}": (
            (model.is_sized or not model.pretrained) and not is_dense
        ),
        f"model.connections.prefix ({connections.prefix}) leaves nothing of data.seq_len "
        f"({config.data.seq_len}) to score; lower it": connections.prefix >= config.data.seq_len,
        "model.connections.kind=heads trains the gates alone, so it takes no train.lora, "
        "train.freeze, train.unfreeze or Muon": (
            train.lora.rank or train.freeze or train.unfreeze or config.optim.name == "muon"
        ),
    }
    if conflict := first_that_holds(conflicts):
        raise ValueError(conflict)
