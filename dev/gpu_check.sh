#!/usr/bin/env bash
# Checks and times this project on one GPU, offline, within eight minutes. Please send us the JSON file.
# It installs nothing: the python3 on the PATH needs torch, Triton, numpy and safetensors. Flags: --help.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
export PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True # as the nanochat command sets it
PYTHONPATH="$root${PYTHONPATH:+:$PYTHONPATH}" HF_HUB_OFFLINE=1 exec python3 -m dev.gpu_check "$@"
