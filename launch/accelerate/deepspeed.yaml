# accelerate launch --config_file launch/accelerate/deepspeed.yaml launch/train.py
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_processes: 2
# mixed_precision: bf16  # for GPUs; without it, Accelerate asks for fp32
deepspeed_config: {zero_stage: 2}
