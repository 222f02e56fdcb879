#!/usr/bin/env bash
# Train the model of config.json for a few steps on mock data. Run it on every node, in a checkout of Megatron-LM:
#   autoshard export samples/megatron/config.json --devices 64 --dim batch=128 --to megatron -o flags.sh
#   MASTER_ADDR=<first node> NODE_RANK=<0 to 7> launch.sh flags.sh
set -euo pipefail
source "$1"

launch --mock-data --tokenizer-type NullTokenizer --train-iters 10 --lr 1e-4 --eval-iters 0 --eval-interval 10
