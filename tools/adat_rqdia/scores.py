"""Print an evaluation, and make one of an agent that never looks."""

from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np

from adat_rqdia.kinds import KINDS
from adat_rqdia.models import spaces_of
from adat_rqdia.scripts import CONTROL


def print_scores(results: dict[str, list[float]]) -> None:
    for key, returns in results.items():
        label = "Score" if key == "returns" else "On the training levels"
        print(f"{label} {np.mean(returns):g} (SD {np.std(returns):.3g} over {len(returns)} episodes)")


def random_returns(script: Any, args: Any) -> dict[str, list[float]]:
    _, actions = spaces_of(script, args)
    agent = SimpleNamespace(
        act=lambda obs: KINDS[script.SCRIPT].random_action(len(obs), actions), device="cpu"
    )
    renders = script.SCRIPT == CONTROL and script.find_game(args.env)  # which takes nearly all of its time
    blank = mock.patch("dm_control.mujoco.Physics.render", lambda *_, **__: np.zeros((1, 1, 3), np.uint8))
    with blank if renders else nullcontext():
        return script.evaluate(agent, args)
