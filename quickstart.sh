#!/usr/bin/env bash
# Sets up, then trains ADAT + Rainbow on Ms. Pac-Man for about five minutes. Any flags go to the script.
set -euo pipefail
cd "$(dirname "$0")"
tools/setup.sh
echo "These are not the paper's settings: the run is 8% as long, and learns sooner and faster."
exec 3>&1
score=$(.venv/bin/python adat_rainbow.py --env ms_pacman --exp-name quickstart --total-timesteps 8000 \
  --learning-starts 400 --target-network-frequency 200 --learning-rate 3e-4 "$@" | tee >(cat >&3) | tail -n 1)
[[ $score == *"Results: "* ]] || exit 0  # as after --help
.venv/bin/python tools/evaluate.py "${score#*Results: }" --video --beside-random
echo "Curves: .venv/bin/tensorboard --logdir runs"
