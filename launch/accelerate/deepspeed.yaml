# accelerate launch --config_file launch/accelerate/deepspeed.yaml launch/train.py
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_processes: 2
deepspeed_config: {zero_stage: 2}
