# Sourced by the experiments' scripts: chooses the size, gets the rows ready, and defines `on_all_ranks` and `sweep`.
# Each setting below can be given in the environment; docs/experiments.md explains them.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

if nvidia-smi -L >/dev/null 2>&1 || rocminfo >/dev/null 2>&1; then : "${SIZE:=node}"; else : "${SIZE:=laptop}"; fi
case $SIZE in
  node) # the speedrun's workspace and rows, so that they are downloaded and packed once
    : "${NANOCHAT_DIR:=out}" "${SOURCE:=climbmix}" "${VOCAB_SIZE:=49152}" "${SEQ_LEN:=2048}" "${RANKS:=gpu}"
    split=--split=record crop=--crop flags=""
    if [ "$RANKS" = gpu ] && ! nvidia-smi -L >/dev/null 2>&1 && ! rocminfo >/dev/null 2>&1; then
      echo "SIZE=node needs GPUs, and this machine has none. Try SIZE=laptop." >&2
      exit 2
    fi ;;
  laptop) # a tiny vocabulary, or the head would be most of each model; and compiling would outlast these runs
    : "${NANOCHAT_DIR:=out/laptop}" "${SOURCE:=builtin}" "${VOCAB_SIZE:=512}" "${SEQ_LEN:=64}" "${RANKS:=1}"
    split="" crop="" flags="--head-dim 16 --total-batch-size 1024 --eval-tokens 131072 --no-compile" ;;
  *) echo "SIZE must be node or laptop, not $SIZE." >&2; exit 2 ;;
esac
: "${SHARDS:=}" "${PRETRAIN_FLAGS:=}"
export NANOCHAT_DIR
if [ "$SOURCE" != builtin ] && grep -qsF '"--source": "builtin"' "$NANOCHAT_DIR/corpus/config.json"; then
  echo "$NANOCHAT_DIR holds other text than $SOURCE. Try: NANOCHAT_DIR=sweeps bash $0" >&2
  [ "$SIZE" != node ] || echo "For small models and no download, try: SIZE=laptop bash $0" >&2
  exit 2
fi

bash "$root/runs/setup.sh"
export PATH="$root/.venv/bin:$PATH"

# Stages run as jobs, so that a signal to this script reaches them and they can save.
trap 'trap "" TERM INT HUP; kill $(jobs -p) 2>/dev/null || true; wait' EXIT
trap 'exit 3' TERM INT HUP
stage() { "$@" & wait $!; }

sources=("$SOURCE") # several have spaces between them, but so may one path
[ -e "${SOURCE/#\~/${HOME:-}}" ] || read -ra sources <<<"$SOURCE"
nanochat data --source "${sources[@]}" ${MIX:+--mix $MIX} ${SHARDS:+--shards "$SHARDS"} & text=$!
stage nanochat tokenizer --vocab-size "$VOCAB_SIZE" $split --wait
stage nanochat pack --max-seq-len "$SEQ_LEN" $crop --wait
wait $text

on_all_ranks() {
  local launcher=(nanochat)
  # In a session of its own, or torchrun would stop at a dropped SSH connection even under nohup.
  [ "$RANKS" = 1 ] || launcher=($(command -v setsid) torchrun --standalone --nproc-per-node "$RANKS" -m nanochat --)
  stage "${launcher[@]}" "$@"
}

# sweep "FLAGS OF PRETRAIN" FLAGS OF SWEEP...
sweep() { on_all_ranks sweep --flags="$flags $1 $PRETRAIN_FLAGS" "${@:2}"; }
