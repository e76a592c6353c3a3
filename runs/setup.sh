#!/usr/bin/env bash
# Makes .venv, with pinned versions and the torch build that suits this machine. The other scripts call it.
#   --all   adds every extra and the test tools
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

case "${1:-}" in
  "") wanted=base project=. ;;
  --all) wanted=all project='.[hf,test]' ;;
  *) echo "usage: runs/setup.sh [--all]" >&2; exit 2 ;;
esac

# The driver decides the build: CUDA 13 needs 580 or newer, and on an older one torch silently sees no GPU.
driver=$(nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null | grep -oE '^[0-9]+' | head -n 1 || true)
if [ -n "$driver" ]; then
  if [ "$driver" -ge 580 ]; then build=default; else build=cu126; fi
elif [ -e /dev/kfd ] && command -v rocminfo >/dev/null; then build=auto # ROCm
elif [ "$(uname)" = Linux ]; then build=cpu
else build=default
fi

stamp="$(cat pyproject.toml runs/pins.txt runs/setup.sh | cksum) $PWD $build"
if [ -x .venv/bin/python ] && grep -qsxF -e "$stamp $wanted" -e "$stamp all" .venv/stamp; then exit 0; fi

export PATH="$PATH:$PWD/.tools/bin"
if ! command -v uv >/dev/null; then
  echo "Getting uv." >&2
  python3 -m pip install --quiet --target .tools uv >/dev/null 2>&1 ||
    curl -LsSf https://astral.sh/uv/install.sh | UV_UNMANAGED_INSTALL="$PWD/.tools/bin" sh >&2 ||
    { echo "error: could not get uv. Install it (https://docs.astral.sh/uv/) and run this again." >&2; exit 1; }
fi

# uv ignores pip's setting, and separates with commas.
if [ -n "${PIP_FIND_LINKS:-}" ]; then export UV_FIND_LINKS="${UV_FIND_LINKS:-${PIP_FIND_LINKS// /,}}"; fi

# Installing over another build of torch would keep it.
if [ -e .venv/stamp ] && ! grep -qF " $PWD $build " .venv/stamp; then rm -rf .venv; fi
if [ ! -x .venv/bin/python ]; then
  make_venv() { uv venv --quiet --clear --python '>=3.11,<3.14' "$@" .venv; }
  make_venv
  # Compiling for a GPU needs Python's headers. Rented images often lack them, and uv's own Python has them.
  if [ -n "$driver" ] && [ ! -e "$(.venv/bin/python -c 'import sysconfig; print(sysconfig.get_path("include"))')/Python.h" ]; then
    make_venv --managed-python || make_venv
  fi
fi

echo "Installing into .venv (torch build: $build)." >&2
install() { uv pip install --quiet --python .venv/bin/python --constraint runs/pins.txt "$@"; }
torch=$(grep '^torch==' runs/pins.txt)
case $build in
  default) install "${torch/==/===}" ;; # three signs, so that a +cpu wheel among the find-links cannot pass for it
  cpu)
    # A small wheel from the find-links, else from PyTorch's own index, else the large general one.
    { [ -n "${UV_FIND_LINKS:-}" ] && install "$torch+cpu" 2>/dev/null; } ||
      install --torch-backend=cpu "$torch" 2>/dev/null || install "$torch" ;;
  *) install --torch-backend="$build" "$torch" ;;
esac
install --editable "$project"

if [ -n "$driver" ] && ! command -v g++ >/dev/null; then
  echo "warning: no C++ compiler, so training will be uncompiled and much slower. Install build-essential." >&2
fi
echo "$stamp $wanted" >.venv/stamp
