"""Score uniformly random actions under a script's protocol: the floor that a run has to beat.

Other flags go to the script: --env, --seed, --action-repeat, --sticky-actions, and so on.
"""

from typing import Annotated, NamedTuple

import tyro

from adat_rqdia.cli import tool
from adat_rqdia.play import print_scores, random_returns
from adat_rqdia.scripts import load_current


class Args(NamedTuple):
    script: tyro.conf.Positional[str]  # one of the four, with or without .py, or the path of a copy
    eval_episodes: Annotated[int, tyro.conf.arg(aliases=["--episodes"])] = 100


@tool
def main(argv: list[str]) -> None:
    options, flags = tyro.cli(Args, args=argv, description=__doc__, return_unknown_args=True)
    script = load_current(options.script)
    args = tyro.cli(script.Args, args=[*flags, "--eval-episodes", str(options.eval_episodes)])
    print(f"Random actions on {args.env}", flush=True)
    print_scores(random_returns(script, args))
