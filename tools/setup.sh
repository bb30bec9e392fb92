#!/usr/bin/env bash
# Makes .venv in the checkout, with all that the scripts, tools and tests need. Does nothing if that is done.
set -euo pipefail
cd "$(dirname "$0")/.."

fail() { echo "error: $*" >&2; exit 1; }

# Procgen has no build for Python 3.13 or later, so prefer an earlier one.
python=python3
for candidate in python3 python3.12 python3.11 python3.10; do
  if "$candidate" -c 'import sys; sys.exit(not (3, 10) <= sys.version_info[:2] <= (3, 12))' 2>/dev/null; then
    python=$candidate
    break
  fi
done
"$python" -c 'import sys; sys.exit(sys.version_info < (3, 10))' || fail "Python 3.10 or later is needed, as python3"

missing=()
if ! .venv/bin/python -m pip --version >/dev/null 2>&1; then
  "$python" -c 'import ensurepip' 2>/dev/null ||
    missing+=("$("$python" -c 'import sys; print("python%d.%d-venv" % sys.version_info[:2])')")
fi
if [ "$(uname)" = Linux ]; then
  libraries=$(PATH=$PATH:/sbin ldconfig -p || true)
  for pair in libEGL.so.1:libegl1 libGL.so.1:libgl1 libgthread-2.0.so.0:libglib2.0-0; do
    [[ $libraries == *"${pair%:*}"* ]] || missing+=("${pair#*:}")
  done
fi
if [ ${#missing[@]} -gt 0 ]; then
  echo "Installing missing system packages with apt-get, which needs root: ${missing[*]}"
  command -v apt-get >/dev/null || fail "there is no apt-get; install your system's equivalents and run this again"
  root=(env DEBIAN_FRONTEND=noninteractive)
  if [ "$(id -u)" != 0 ]; then
    command -v sudo >/dev/null || fail "there is no sudo; as root, run: apt-get install ${missing[*]}"
    root=(sudo "${root[@]}")
  fi
  "${root[@]}" apt-get update
  "${root[@]}" apt-get install -y --no-install-recommends "${missing[@]}"
fi

wanted=$(cat requirements.txt pyproject.toml | cksum)
if [ "$(cat .venv/installed 2>/dev/null)" != "$wanted" ]; then
  echo "Installing requirements.txt, pytest and xdist, hypothesis, optuna, wandb, pygame, ruff and mypy into $PWD/.venv (up to 7 GB, most of it torch)"
  .venv/bin/python -m pip --version >/dev/null 2>&1 || "$python" -m venv .venv
  .venv/bin/python -m pip install --editable '.[dev]'
  .venv/bin/python -m pip install --quiet --no-deps dm-control  # needed from Python 3.13 on: see requirements.txt
  echo "$wanted" >.venv/installed
fi
