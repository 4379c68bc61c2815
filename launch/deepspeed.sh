#!/usr/bin/env bash
# The `deepspeed` launcher, with this shell's settings for moe-train passed on to a hostfile's nodes:
#
#   launch/deepspeed.sh --hostfile hosts launch/train.py large data.train=/shared/corpus --deepspeed zero3
#
# By itself it passes on little more than MLFLOW_*, NCCL_* and PYTHON*, and the lines of one file.
set -euo pipefail

# No token or key: the launcher prints what it passes on, and puts it on each node's command line.
ours='^(MOE_TRAIN_.*|HF_.*|WANDB_.*|XDG_CACHE_HOME|OMP_NUM_THREADS|GLOO_SOCKET_IFNAME|DS_ACCELERATOR)$'
file=$(mktemp)
for name in $(compgen -e); do
    if [[ $name =~ $ours && ! $name =~ (TOKEN|KEY)$ ]]; then echo "$name=${!name}"; fi
done > "$file"
# Then the user's own files, whose lines win.
own=${DS_ENV_FILE:-.deepspeed_env}
for path in "$HOME/$own" "$own"; do
    if [[ -f $path ]]; then awk NF "$path"; fi
done >> "$file"

exec 3< "$file"  # it lasts as long as the launcher
rm "$file"
DS_ENV_FILE=/dev/fd/3 exec deepspeed "$@"
