#!/usr/bin/env bash
# Trains on several nodes. Submit it from the checkout, with the environment activated:
#
#   sbatch --nodes 4 launch/slurm.sbatch large data.train=/shared/corpus --deepspeed zero3
#
#SBATCH --job-name=moe-train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@300
set -euo pipefail

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
# A requeued job keeps its id, so it finds this folder again and resumes.
run_dir=("run.dir=runs/slurm-$SLURM_JOB_ID")
for argument; do
    if [[ $argument == run.dir=* ]] || { [[ -f $argument ]] && grep -qP '\bdir:(?! *(null|~)?\s*$)' "$argument"; }; then
        run_dir=()  # the user has named one
    fi
done

# Seconds for the ranks to save after SIGTERM. torch 2.11 ignores this, and gives them 30.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-240}
srun --kill-on-bad-exit=1 bash -c 'exec torchrun --node-rank "$SLURM_NODEID" "$@"' torchrun \
    --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "${RANKS_PER_NODE:-gpu}" \
    --master-addr "$first_node" --master-port "${PORT:-29500}" \
    launch/train.py "$@" "${run_dir[@]}" &
step=$!

# Five minutes before the time limit: have the ranks save, then queue the job again.
out_of_time() {
    scancel --signal=TERM "$SLURM_JOB_ID.0"
    wait "$step" || true
    scontrol requeue "$SLURM_JOB_ID"
    exit
}
trap out_of_time USR1
wait "$step"
