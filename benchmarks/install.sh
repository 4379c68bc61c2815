#!/usr/bin/env bash
# Installs from a wheel built from the sdist, and from a git URL, and trains outside the checkout.
set -euo pipefail
repository=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

git clone --quiet "$repository" clone
python3 -m venv builder
builder/bin/pip install --quiet build
builder/bin/python -m build --outdir dist clone >build.log 2>&1 || { cat build.log; exit 1; }
rm -rf clone

for source in "$work"/dist/*.whl "git+file://$repository"; do
    python3 -m venv --clear environment
    environment/bin/pip install --quiet --constraint "$repository/constraints.txt" "$source"
    echo "From $source:"
    MOE_TRAIN_CACHE=$(mktemp -d -p .) environment/bin/moe-train train train.steps=10 --deepspeed zero2 |
        grep -E '^  (engine|kernels|validation loss) |report.html'
done
