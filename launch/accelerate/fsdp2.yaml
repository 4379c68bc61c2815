# accelerate launch --config_file launch/accelerate/fsdp2.yaml launch/train.py
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_processes: 2
# mixed_precision: bf16  # for GPUs; without it, Accelerate asks for fp32
fsdp_config: {fsdp_version: 2}
