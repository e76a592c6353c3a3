#!/usr/bin/env bash
# Teach the quickstart's model to route support tickets: from a CSV, through SFT and RL, to a held-out score.
#   bash examples/tickets/run.sh [MODEL]     It works in out/tickets, or in $NANOCHAT_DIR/tickets.
set -euo pipefail
here=$(dirname "${BASH_SOURCE[0]}")
export PATH="$here/../../.venv/bin:$PATH"
start=${1:-${NANOCHAT_DIR:-out}/sft/model}
export NANOCHAT_DIR=${NANOCHAT_DIR:-out}/tickets
out=$NANOCHAT_DIR

score() { nanochat eval --model "$1" --suite chat --tasks "$out/test.csv" --json "$out/$2.json" --samples "$out/$2.jsonl"; }

python "$here/make_data.py" "$out"
score "$start" before

# SFT shows what a reply looks like. It takes only 4% of the tickets, so that RL has something left to teach.
nanochat sft --model "$start" --data "$out/train.csv:0.04" --val 0.1 \
  --num-iterations 8 --total-batch-size 512 --eval-every 4 --task-only --no-compile
score "$out/sft/model" after_sft

# RL is told only what each of the model's own replies earned.
nanochat rl --model "$out/sft/model" --task "$out/train.csv" --val 0.1 --reward "$here/reward.py:route" \
  --num-iterations 45 --num-samples 8 --max-tokens 8 --matrix-lr 0.04
score "$out/rl/model" after_rl
