#!/usr/bin/env bash
# From nothing to a GPT-2-class chat model on one 8xH100 node. If it stops, run it again: it goes on.
# Each setting below can be given in the environment; docs/speedrun.md explains them.
set -eo pipefail # not -u, under which macOS's bash refuses an empty array
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

export NANOCHAT_DIR=${NANOCHAT_DIR:-out}
: "${RECIPE:=d22}" "${SOURCE:=climbmix}" "${SHARDS:=}" "${SEQ_LEN:=2048}"
: "${VOCAB_SIZE:=$([ "$RECIPE" = d24 ] && echo 32768 || echo 49152)}"
: "${SPLIT:=$(case ${ARCHITECTURE:-} in qwen3 | llama) echo qwen35 ;; *) echo record ;; esac)}" # GGUF needs qwen35
: "${DEVICE_TYPE:=cuda}" "${RANKS:=gpu}" "${PRETRAIN_FLAGS:=}" "${EVAL_FLAGS:=}" "${SFT_FLAGS:=}" "${SFT_DATA:=}"
base=$NANOCHAT_DIR/base sft=$NANOCHAT_DIR/sft
device=(--device-type "$DEVICE_TYPE")
core=(${BUNDLE:+--bundle "$BUNDLE"})
sources=("$SOURCE") # several have spaces between them, but so may one path
[ -e "${SOURCE/#\~/$HOME}" ] || read -ra sources <<<"$SOURCE"
shards=(${SHARDS:+--shards "$SHARDS"})
tasks=(${TASK_DATA:+--task-data "$TASK_DATA"})
conversations=(${SFT_DATA:+--data $SFT_DATA} "${tasks[@]}")
shape=(${ARCHITECTURE:+--architecture "$ARCHITECTURE"})
price=(${PRICE:+--price "$PRICE"})

if [ "$DEVICE_TYPE" = cuda ] && ! nvidia-smi -L >/dev/null 2>&1 && ! rocminfo >/dev/null 2>&1; then
  echo "The speedrun needs GPUs, and this machine has none. Try: bash runs/quickstart.sh" >&2
  exit 2
fi
if [ $# != 0 ]; then
  echo "The speedrun takes its settings from the environment, not from arguments: see docs/speedrun.md." >&2
  exit 2
fi
if [ "$SOURCE" != builtin ] && grep -qsF '"--source": "builtin"' "$NANOCHAT_DIR/corpus/config.json"; then
  echo "$NANOCHAT_DIR holds the quickstart's work. Try: NANOCHAT_DIR=speedrun bash runs/speedrun.sh" >&2
  exit 2
fi
[ "$DEVICE_TYPE" = cuda ] || [ "$RANKS" != gpu ] || RANKS=1

bash "$root/runs/setup.sh"
export PATH="$root/.venv/bin:$PATH"

# Stages run as jobs, so that a signal to this script reaches them and they can save.
trap 'trap "" TERM INT HUP; kill $(jobs -p) 2>/dev/null || true; wait' EXIT
trap 'exit 3' TERM INT HUP
stage() { "$@" & wait $!; }
# In a session of its own, or torchrun would stop at a dropped SSH connection even under nohup.
on_all_ranks() { stage $(command -v setsid) torchrun --standalone --nproc-per-node "$RANKS" -m nanochat -- "$@" "${device[@]}"; }

# A broken node stops the script here. Each rank of the stages below binds itself to its GPU's NUMA node.
[ -n "${SKIP_DOCTOR:-}" ] || stage nanochat doctor --recipe "$RECIPE" --source "${sources[0]}" "${shards[@]}" "${price[@]}" "${device[@]}"

# Everything is downloaded before the GPUs start, while the tokenizer and the packer work on what has come.
nanochat data --source "${sources[@]}" ${MIX:+--mix $MIX} "${shards[@]}" & the_text=$!
nanochat fetch "${core[@]}" "${conversations[@]}" "${device[@]}" & the_rest=$!
stage nanochat tokenizer --vocab-size "$VOCAB_SIZE" --split "$SPLIT" --wait
stage nanochat pack --max-seq-len "$SEQ_LEN" --crop --wait
wait $the_text
wait $the_rest

on_all_ranks pretrain --recipe "$RECIPE" "${shape[@]}" --eval-every 500 "${core[@]}" ${WANDB_RUN:+--run "$WANDB_RUN"} $PRETRAIN_FLAGS

# GPT-2 scores 0.256525.
[ -e "$base/core.json" ] ||
  on_all_ranks eval --model "$base/model" --suite core "${core[@]}" --json "$base/core.json" $EVAL_FLAGS

on_all_ranks sft --model "$base/model" --state "$base/state" "${conversations[@]}" ${WANDB_RUN:+--run "$WANDB_RUN-sft"} $SFT_FLAGS

[ -e "$sft/chat.json" ] ||
  on_all_ranks eval --model "$sft/model" --suite chat "${tasks[@]}" --json "$sft/chat.json" $EVAL_FLAGS

stage nanochat report "${price[@]}"
echo "Done. To talk to the model in a browser, or here:"
for verb in serve chat; do printf '  %q %s --model %q\n' "$root/.venv/bin/nanochat" $verb "$sft/model"; done
