"""Score an agent that acts uniformly at random, under a script's protocol: the floor that a run has to beat."""

import argparse
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from evaluate import print_scores
from models import CONTROL, PROCGEN, SCRIPTS, require


def procgen_returns(script: ModuleType, args: Any, rng: np.random.Generator, levels: str) -> list[float]:
    returns = []
    for seed in script.make_seeds(args.seed, f"evaluate {levels}", args.eval_episodes):
        env, episode = script.Env(args.env, levels, seed), None
        while not episode:
            episode = env.step(int(rng.integers(script.NUM_ACTIONS)))[1]
        returns.append(episode[0])
    return returns


def control_returns(script: ModuleType, args: Any, rng: np.random.Generator) -> list[float]:
    env, returns = script.Env(args, "evaluate"), []
    for episode in range(args.eval_episodes):
        env.reset(episode)
        for _ in range(script.EPISODE // args.repeat):
            _, terminal = env.simulate(rng.uniform(-1, 1, env.action_dim).tolist())  # `step` would render too
            if terminal:
                break
        returns.append(env.score)
    return returns


def atari_returns(script: ModuleType, args: Any, rng: np.random.Generator) -> list[float]:
    env, returns = script.Env(args.env, args.seed, "evaluate"), []
    for episode in range(args.eval_episodes):
        env.reset(episode)
        while not env.ale.game_over():
            env.step(int(rng.integers(len(env.action_set))))
        returns.append(env.score)
    return returns


def random_returns(script: ModuleType, args: Any) -> dict[str, list[float]]:
    """The episodes that the script's `evaluate` would play, under the same keys."""
    rng = np.random.default_rng(args.seed)
    if script.SCRIPT == PROCGEN:
        keys = {"returns": "test", "train_returns": "train"}
        return {key: procgen_returns(script, args, rng, levels) for key, levels in keys.items()}
    return {"returns": (control_returns if script.SCRIPT == CONTROL else atari_returns)(script, args, rng)}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("script", type=lambda name: Path(name).stem, choices=SCRIPTS, help="with or without .py")
    parser.add_argument("--env", "--env-id", help="by default the script's own")
    parser.add_argument("--eval-episodes", "--episodes", type=int, default=100, metavar="N", help="100 by default")
    parser.add_argument("--seed", type=int, default=1, help="start the episodes as a run with this seed does")
    parser.add_argument("--action-repeat", type=int, metavar="N", help="dm-control only; by default the task's")
    settings = {name: value for name, value in vars(parser.parse_args(argv)).items() if value is not None}
    script = SCRIPTS[settings.pop("script")]
    require(script.SCRIPT == CONTROL or "action_repeat" not in settings, f"--action-repeat applies only to {CONTROL}")
    args = script.Args(**settings | {"env": script.find_env(settings.get("env", script.Args.env))})

    print(f"Random actions on {args.env}", flush=True)
    print_scores(random_returns(script, args))


if __name__ == "__main__":
    main()
