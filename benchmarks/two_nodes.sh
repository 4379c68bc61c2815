#!/usr/bin/env bash
# Trains one run on two network namespaces, cuts their link, and resumes. It needs root and iproute2.
set -euo pipefail
script=$(cd "$(dirname "$0")/.." && pwd)/launch/train.py
work=$(mktemp -d)
name=moe$$
trap 'ip netns del ${name}-0; ip netns del ${name}-1; rm -r "$work"' EXIT

ip netns add $name-0
ip netns add $name-1
ip link add link0 netns $name-0 type veth peer name link1 netns $name-1
for node in 0 1; do
    ip -n $name-$node address add 10.213.0.$((node + 1))/24 dev link$node
    ip -n $name-$node link set link$node up
    ip -n $name-$node link set lo up
done

start() {
    pids=()
    for node in 0 1; do
        GLOO_SOCKET_IFNAME=link$node ip netns exec $name-$node \
            torchrun --nnodes 2 --node-rank $node --nproc-per-node 1 --master-addr 10.213.0.1 --master-port 29500 \
            "$script" tiny train.steps=60 checkpoint.every=20 data.val_max_bytes=10000 run.timeout=30 \
            run.dir="$work/run" --deepspeed zero2 >"$work/$node.log" 2>&1 &
        pids+=($!)
    done
}

start
until [ -d "$work/run/checkpoints/step-000020" ]; do
    kill -0 "${pids[@]}" || { cat "$work"/*.log; exit 1; }
    sleep 0.2
done
ip -n $name-1 link set link1 down
SECONDS=0
for node in 0 1; do
    wait "${pids[node]}" && { echo "node $node did not fail"; exit 1; }
    echo "node $node had ended $SECONDS s after the cut: $(grep -m 1 'moe-train: error' "$work/$node.log")"
done

ip -n $name-1 link set link1 up
start
for pid in "${pids[@]}"; do
    wait "$pid" || { cat "$work"/*.log; exit 1; }
done
grep -E '^  (ranks|budget|validation loss) ' "$work/0.log"
