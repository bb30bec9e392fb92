#!/usr/bin/env bash
# Sets up, then trains ADAT + PPO on bigfish for a few minutes. Any flags go to the script.
set -euo pipefail
cd "$(dirname "$0")"
tools/setup.sh
.venv/bin/python adat_ppo_procgen.py --env bigfish --exp-name quickstart \
  --total-timesteps 14336 --num-envs 16 --num-steps 64 --num-minibatches 4 --eval-episodes 32 "$@"
echo "Curves: .venv/bin/tensorboard --logdir runs"
echo "Video:  .venv/bin/python tools/evaluate.py RUN_FOLDER --video"
