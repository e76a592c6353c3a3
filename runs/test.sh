#!/usr/bin/env bash
# Lint, types, layers and tests. --all adds the slow tests; any other argument goes to pytest.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
bash runs/setup.sh --all
export PATH="$PWD/.venv/bin:$PATH"
unset PYTHONDONTWRITEBYTECODE # or each process that a test starts would compile torch again

selection="not slow"
if [ "${1:-}" = --all ]; then selection=""; shift; fi

ruff check .
ruff format --check .
mypy
lint-imports
pytest -q -n 2 --dist worksteal -m "$selection" "$@"
