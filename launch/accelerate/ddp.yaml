# accelerate launch --config_file launch/accelerate/ddp.yaml launch/train.py
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU  # which gives CPU ranks where there is no GPU
num_processes: 2
# mixed_precision: bf16  # for GPUs; without it, Accelerate asks for fp32
