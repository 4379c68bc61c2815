"""One of moe-train's models under transformers' Trainer, with its routing in the logs.

python examples/with_trainer.py
"""

from pydoc_data.topics import topics

import torch
from transformers import Trainer, TrainingArguments

import moe_train


def main(steps=100):
    config = moe_train.load_config("tiny", "model.moe.router=sigmoid", "balance.bias_rate=0.001")
    model = moe_train.build_model(config, vocab_size=256)  # or any MoE model of transformers'
    sequences = torch.tensor(list("".join(topics.values()).encode())).unfold(0, 64, 64)
    arguments = TrainingArguments(
        "runs/with-trainer",
        max_steps=steps,
        learning_rate=3e-3,
        gradient_accumulation_steps=2,
        activation_checkpointing=True,
        logging_steps=10,
        dataloader_pin_memory=torch.cuda.is_available(),
    )
    trainer = Trainer(
        model,
        arguments,
        train_dataset=[{"input_ids": ids, "labels": ids} for ids in sequences],
        callbacks=[moe_train.RoutingCallback(diag_steps=2, by_layer=False)],
    )
    trainer.train()
    return trainer


if __name__ == "__main__":
    main()
