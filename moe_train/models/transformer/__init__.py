"""Our backbone: Qwen3's, on the fused ops, with MoE layers."""
