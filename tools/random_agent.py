"""Score an agent that acts uniformly at random, under a script's protocol: the floor that a run has to beat."""

import argparse
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch
import tyro

from adat_rqdia.errors import one_line_errors
from adat_rqdia.scripts import CONTROL, PROCGEN, load_script


def print_scores(results: dict[str, list[float]]) -> None:
    for key, returns in results.items():
        label = "Score" if key == "returns" else "On the training levels"
        print(f"{label} {np.mean(returns):g} (SD {np.std(returns):.3g} over {len(returns)} episodes)")


def random_returns(script: Any, args: Any) -> dict[str, list[float]]:
    """The script's own evaluation, of an agent that never looks."""
    rng = np.random.default_rng([args.seed, 1])  # apart from the evaluation's own draws
    with script.make_env(args, "evaluate") as env:
        space = env.action_space

    def act(obs: torch.Tensor, *_: object) -> Any:
        if script.SCRIPT == CONTROL:
            return rng.uniform(-1, 1, (len(obs), *space.shape))
        actions = torch.as_tensor(rng.integers(space.n, size=len(obs)))
        return (actions,) if script.SCRIPT == PROCGEN else actions

    blank = np.zeros((84, 84, 3), np.uint8)  # rendering is nearly all of dm-control's time
    with mock.patch.object(script.Control if script.SCRIPT == CONTROL else mock.Mock(), "render", lambda _: blank):
        return script.evaluate(SimpleNamespace(act=act, device="cpu"), args, lambda _: None)


@one_line_errors()
def main(argv: list[str] | None = None) -> None:
    epilog = "Other flags go to the script: --env, --seed, --action-repeat, --sticky-actions, and so on."
    parser = argparse.ArgumentParser(description=__doc__, epilog=epilog, allow_abbrev=False)
    parser.add_argument("script", help="one of the four, with or without .py, or the path of a copy")
    parser.add_argument("--eval-episodes", "--episodes", default="100", metavar="N", help="100 by default")
    options, flags = parser.parse_known_args(argv)
    script = load_script(options.script)
    args = script.Run(tyro.cli(script.Args, args=[*flags, "--eval-episodes", options.eval_episodes])).args
    print(f"Random actions on {args.env}", flush=True)
    print_scores(random_returns(script, args))


if __name__ == "__main__":
    main()
