#!/usr/bin/env bash
# Submits the 30B model to Slurm, on nodes of 8 GPUs with 80 GB each. From the checkout:
#
#   launch/30b/train.sh 8 data.train=/shared/corpus
#   launch/30b/train.sh 64 data.train=/shared/corpus
set -euo pipefail

gpus=${1:?give the number of GPUs: 8 or 64}
shift
# On one node, the optimizer's state goes to the host, which needs about 500 GB for it.
exec sbatch --nodes $((gpus / 8)) launch/slurm.sbatch launch/30b/model.yaml "$@" \
    --deepspeed "launch/30b/$gpus-gpus.json"
