#!/usr/bin/env bash
# The whole pipeline at laptop size, ending in a chat. Flags go to `nanochat quickstart`: try --source PATH.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
bash "$root/runs/setup.sh"
exec "$root/.venv/bin/nanochat" quickstart "$@"
