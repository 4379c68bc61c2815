"""Importing this registers moe-train's models with transformers' Auto classes."""

from transformers import AutoConfig, AutoModelForCausalLM

from moe_train.models.routed_lm import RoutedConfig, RoutedForCausalLM

AutoConfig.register(RoutedConfig.model_type, RoutedConfig)
AutoModelForCausalLM.register(RoutedConfig, RoutedForCausalLM)
