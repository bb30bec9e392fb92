#!/usr/bin/env bash
# Sets up, then runs the tests, two at a time. Any flags go to pytest.
set -euo pipefail
cd "$(dirname "$0")"
tools/setup.sh
exec .venv/bin/python -m pytest -n 2 "$@"
