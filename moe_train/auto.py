"""Importing this registers moe-train's models with transformers' Auto classes."""

from moe_train.models.transformer.routed_lm import register_auto_classes

register_auto_classes()
