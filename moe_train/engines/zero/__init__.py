"""All of DeepSpeed: ZeRO 0 to 3, offload and expert parallelism."""
