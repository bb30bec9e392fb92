"""Watch a model play, or let a random agent play. KINDS holds all that differs between the scripts."""

from collections.abc import Callable
from contextlib import closing, nullcontext, suppress
from dataclasses import replace
from itertools import count
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
from matplotlib import colormaps
from torch import Tensor

from adat_rqdia.models import Model, spaces_of
from adat_rqdia.scripts import CONTROL, PROCGEN


class Kind(NamedTuple):
    value: Callable[[Any, Tensor], Tensor]  # by an agent, of states [N, C, H, W]
    picture: Callable[[Any], np.ndarray]  # of a benchmark's unwrapped environment, [H, W, RGB]
    random_action: Callable[[int, int], Tensor]  # as `Agent.act` gives it, for N states and A actions
    own_size: int  # of a user's frame, without its border


def rainbow_value(agent: Any, obs: Tensor) -> Tensor:
    obs = torch.nn.functional.pad(obs, [4] * 4) if getattr(agent.args, "translate_rl", False) else obs
    return agent.online.q_values(agent.online(obs)).amax(1)


def control_value(agent: Any, obs: Tensor) -> Tensor:
    maps = agent.critic.encoder.maps(obs)
    return agent.critic(agent.critic.encoder.trunk(maps), agent.actor(maps)[0]).amin(0)


def procgen_picture(envs: Any) -> np.ndarray:
    with closing(type(envs.games)(1, rand_seed=0, render_mode="rgb_array", **envs.options)) as viewer:
        viewer.set_state(envs.games.get_state())
        return viewer.get_info()[0]["rgb"]


RAINBOW = Kind(rainbow_value, lambda env: env.ale.getScreenRGB(), lambda n, a: torch.randint(a, [n]), 84)
PPO = Kind(lambda agent, obs: agent.act(obs)[2], procgen_picture, lambda n, a: torch.randint(a, [1, n]), 64)
DRQ = Kind(control_value, lambda e: e.render(height=256, width=256), lambda *n: 2 * torch.rand(n) - 1, 74)
KINDS = {"adat_rainbow": RAINBOW, "rqdia_der_atari": RAINBOW, PROCGEN: PPO, CONTROL: DRQ}


def watch(model: Model, see: Callable[[np.ndarray, np.ndarray], object], steps: range = range(2**62)) -> None:
    """Play an episode of an evaluation, and call `see(obs [C, H, W], picture [H, W, RGB])` at `steps`."""
    script, make_env, envs, clock = model.script, model.script.make_env, [], count()
    on_benchmark = script.find_game(model.args.env)

    def make_and_keep(*args: Any, **options: Any) -> Any:
        envs.append(make_env(*args, **options))
        return envs[-1]

    def act(obs: Any) -> Any:
        if len(envs) > 1 or (step := next(clock)) >= steps.stop:  # Procgen goes on to its training levels
            raise GeneratorExit
        if step in steps:
            frames, game = torch.as_tensor(obs[0]).cpu().numpy(), envs[0].unwrapped
            see(frames, KINDS[script.SCRIPT].picture(game) if on_benchmark else own_picture(model, frames))
        return model.agent.act(obs)

    watched = SimpleNamespace(act=act, device=model.agent.device)
    with mock.patch.object(script, "make_env", make_and_keep), suppress(GeneratorExit):
        script.evaluate(watched, replace(model.args, eval_episodes=1))


def own_picture(model: Model, obs: np.ndarray) -> np.ndarray:
    """The agent's newest frame, enlarged. Channels that are not RGB each get a colour, so that all show."""
    frames = np.split(without_border(model, obs), getattr(model.args, "frame_stack", 0) or model.script.STACK)
    channels = len(frames[-1])
    hues = colormaps["hsv"](np.arange(channels) / channels)[:, :3]
    picture = np.einsum("chw,ck->hwk", frames[-1], {1: np.ones((1, 3)), 3: np.eye(3)}.get(channels, hues))
    return picture.clip(0, 255).astype(np.uint8).repeat(4, 0).repeat(4, 1)


def without_border(model: Model, images: np.ndarray) -> np.ndarray:
    size = images.shape[-1]
    inner = min(size, 84) if model.script.find_game(model.args.env) else KINDS[model.script.SCRIPT].own_size
    border = (size - inner) // 2
    return images[..., border : size - border, border : size - border]


def print_scores(results: dict[str, list[float]]) -> None:
    for key, returns in results.items():
        label = "Score" if key == "returns" else "On the training levels"
        print(f"{label} {np.mean(returns):g} (SD {np.std(returns):.3g} over {len(returns)} episodes)")


def random_returns(script: Any, args: Any) -> dict[str, list[float]]:
    draw, actions = KINDS[script.SCRIPT].random_action, spaces_of(script, args)[1]
    renders = script.SCRIPT == CONTROL and script.find_game(args.env)  # which takes nearly all of its time
    blank = mock.patch("dm_control.mujoco.Physics.render", lambda *_, **__: np.zeros((1, 1, 3), np.uint8))
    with blank if renders else nullcontext():
        return script.evaluate(SimpleNamespace(act=lambda obs: draw(len(obs), actions), device="cpu"), args)
