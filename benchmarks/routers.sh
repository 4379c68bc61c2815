#!/bin/sh
# Seven ways to spend the tiny preset's tokens, with three seeds each. Arguments are passed on.
exec moe-train sweep tiny eval.every=350 checkpoint.every=0 log.mlflow=false run.dir=runs/routers --seeds 3 \
    --case "dense=model.moe.experts=0" \
    --case "hash=model.moe.router=hash" \
    --case "softmax=" \
    --case "sigmoid with bias=model.moe.router=sigmoid balance.bias_rate=0.001" \
    --case "expert_choice=model.moe.router=expert_choice" \
    --case "paths=model.paths.enabled=true" \
    --case "layers=model.connections.kind=layers" \
    "$@"
