"""Other people's environments, wrapped so that they observe an image of 0..255, [H, W] or [H, W, C].

    python adat_ppo_procgen.py --env examples.envs:MiniGridEmpty-v0             # pip install minigrid
    python adat_rainbow.py --env examples.envs:CartPolePixels-v0 --v-max 100    # pip install pygame-ce
    python rqdia_drq_dmc.py --env examples.envs:HopperPixels-v0

For another, copy this file and register it at the end.
"""

import os
import sys
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
import torch._dynamo  # noqa: F401  (loaded after OpenGL, its triton crashes the process)
from gymnasium.spaces import Box, Discrete

if sys.platform == "linux":
    os.environ.setdefault("MUJOCO_GL", "egl")  # needs no display


def to_bytes(image: np.ndarray, black: float, white: float) -> np.ndarray:
    if image.min() < black or image.max() > white:
        raise gym.error.Error(f"an image spans {image.min()} to {image.max()}, and not {black} to {white}")
    return ((image.astype(np.float32) - black) * 255 / (white - black)).round().astype(np.uint8)


def observed(id: str, key: str | None = None, channels_first: bool = False, **options: Any) -> gym.Env:
    """The observation, or this entry of a Dict, is an image with other bounds, type or layout."""
    env: Any = gym.make(id, **options)
    space = env.observation_space[key] if key else env.observation_space
    black, white = float(space.low.min()), float(space.high.max())

    def convert(image: np.ndarray) -> np.ndarray:
        return to_bytes(np.moveaxis(image, 0, -1) if channels_first else image, black, white)

    frames = Box(0, 255, convert(space.high).shape, np.uint8)
    return gym.wrappers.TransformObservation(env, lambda obs: convert(obs[key] if key else obs), frames)


def rendered(id: str, **options: Any) -> gym.Env:
    """The agent sees the rendering, and nothing of the observation."""
    env: Any = gym.make(id, render_mode="rgb_array", **options)

    def render(_obs: Any) -> np.ndarray:
        if viewer := getattr(getattr(env.unwrapped, "mujoco_renderer", None), "viewer", None):
            viewer.make_context_current()  # or all is black once an evaluation has made a second environment
        image = env.render()
        return to_bytes(image, 0, 1) if image.dtype.kind in "fb" else to_bytes(image, 0, 255)

    first = render(env.reset(seed=0))  # MuJoCo places its camera now, and so not after an unseeded reset
    env.action_space.seed(0)
    for _ in range(100):
        if np.ptp(render(None), axis=(0, 1)).any():
            return gym.wrappers.TransformObservation(env, render, Box(0, 255, first.shape, np.uint8))
        if any(env.step(env.action_space.sample())[2:4]):
            env.reset()
    raise gym.error.Error(f"{id}'s rendering stays blank. If SDL_VIDEODRIVER is dummy, unset it.")


class Crafter(gym.Env):
    """It registers with the old gym alone, and has that interface."""

    observation_space, action_space = Box(0, 255, (64, 64, 3), np.uint8), Discrete(17)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        import crafter

        super().reset(seed=seed)
        self.game = crafter.Env(seed=int(self.np_random.integers(2**31)))
        return self.game.reset(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        obs, reward, done, info = self.game.step(action)
        dead = info["discount"] == 0
        return obs, reward, dead, done and not dead, {}


def minigrid(id: str) -> gym.Env:
    """What the agent sees ahead, as a picture. The observation's own `image` holds codes."""
    from minigrid.wrappers import ImgObsWrapper, RGBImgPartialObsWrapper

    return ImgObsWrapper(RGBImgPartialObsWrapper(gym.make(id)))


gym.register("MiniGridEmpty-v0", partial(minigrid, "MiniGrid-Empty-5x5-v0"))
gym.register("CartPolePixels-v0", partial(rendered, "CartPole-v1"))
gym.register("HopperPixels-v0", partial(rendered, "Hopper-v5", width=148, height=148))
gym.register("HighwayPixels-v0", partial(rendered, "highway_env:highway-fast-v0"))
gym.register("Crafter-v0", f"{__name__}:Crafter")
