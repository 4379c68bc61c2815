"""MoE layers and their experts."""
