#!/usr/bin/env bash
# A series of depths, each trained for its compute-optimal horizon. If it stops, run it again: it goes on.
# Arguments go to `nanochat sweep`, and override those below. docs/experiments.md has the settings.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/sweep_setup.sh"

if [ "$SIZE" = node ]; then
  sweep "--core-metric-max-per-task -1" --depths 10 12 14 16 18 20 --core --keep-models "$@"
else
  sweep "--aspect-ratio 16" --depths 2 3 4 --keep-models "$@"
fi
