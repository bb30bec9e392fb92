"""What differs between the three kinds of agent, as far as the tools care."""

from collections.abc import Callable
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from adat_rqdia.scripts import CONTROL, PROCGEN


class Kind(NamedTuple):
    value: Callable[[Any, Tensor], Tensor]  # by an agent, of states [N, C, H, W]
    picture: Callable[[Any], np.ndarray]  # of a benchmark's unwrapped environment, [H, W, RGB]
    random_action: Callable[[int, int], Any]  # as `Agent.act` gives it, for N states and A actions
    own_size: int  # of a user's frame, without its border


def rainbow_value(agent: Any, obs: Tensor) -> Tensor:
    obs = F.pad(obs, [4] * 4) if getattr(agent.args, "translate_rl", False) else obs
    return agent.online.q_values(agent.online(obs)).amax(1)


def control_value(agent: Any, obs: Tensor) -> Tensor:
    maps = agent.critic.encoder.maps(obs)
    return agent.critic(agent.critic.encoder.trunk(maps), agent.actor(maps)[0]).amin(0)


def procgen_picture(envs: Any) -> np.ndarray:
    with closing(type(envs.games)(1, rand_seed=0, render_mode="rgb_array", **envs.options)) as viewer:
        viewer.set_state(envs.games.get_state())
        return viewer.get_info()[0]["rgb"]


RAINBOW = Kind(rainbow_value, lambda env: env.ale.getScreenRGB(), lambda n, a: torch.randint(a, [n]), 84)
KINDS = {
    "adat_rainbow": RAINBOW,
    "rqdia_der_atari": RAINBOW,
    PROCGEN: Kind(
        lambda agent, obs: agent.value(obs), procgen_picture, lambda n, a: torch.randint(a, [1, n]), 64
    ),
    CONTROL: Kind(
        control_value,
        lambda env: env.render(height=256, width=256),
        lambda n, a: 2 * torch.rand(n, a) - 1,
        74,
    ),
}
