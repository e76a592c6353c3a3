#!/usr/bin/env bash
# Iso-FLOP curves: the best model size for each budget, and how it grows. If it stops, run it again: it goes on.
# Arguments go to `nanochat sweep`, and override those below. docs/experiments.md has the settings.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/sweep_setup.sh"

if [ "$SIZE" = node ]; then
  sweep "" --budgets 5e17 1e18 2e18 4e18 --depths 6 8 10 12 14 16 18 20 --ratios 2 60 "$@"
else # by width: at this size, one more layer is too coarse a step
  sweep "--depth 1" --budgets 2e11 4.5e11 1e12 --widths 32 48 64 96 128 --ratios 1.1 85 "$@"
fi
