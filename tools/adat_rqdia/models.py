"""Open a model.pt with the script that trained it, and watch it play."""

import sys
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from adat_rqdia.errors import RunError, require
from adat_rqdia.scripts import CONTROL, PROCGEN, SCRIPTS, load_script


@dataclass
class Model:
    path: Path
    script: Any
    args: Any
    agent: Any
    obs_shape: tuple[int, ...]


def load_model(
    path: Path, copies: list[Path], allow_edits: bool = False, float32: bool = False, **overrides: Any
) -> Model:
    """`path` is a model.pt or its run folder. `overrides` replace stored settings, unless they are None."""
    path = path.expanduser()
    path = path / "model.pt" if path.is_dir() else path
    require(path.is_file(), f"there is no file {path}. A run writes model.pt when it finishes")
    reader = load_script(PROCGEN)
    saved = reader.read(path)
    require(saved["format"] == reader.FORMAT, f"format {saved['format']}: run tools/migrate.py on {path.parent}")
    require(saved["script"] in SCRIPTS, f"{path} is not a model of these scripts")
    require("weights" in saved, f"{path} is a checkpoint. Finish its run, which then writes model.pt")
    script = choose_script(path, saved, copies, allow_edits)
    unknown = ", ".join(saved["args"].keys() - vars(script.Args()).keys())
    require(not unknown, f"{path} has settings that {script.__file__} lacks: {unknown}")
    if overrides.get("env") is None:
        check_module(saved["args"]["env"], path.resolve().parent)

    settings = saved["args"] | {k: v for k, v in overrides.items() if v is not None}
    with script.Run(script.Args(**settings)) as run:
        if settings.get("bf16") and float32:
            run.args.bf16 = False
        env = run.enter_context(script.make_env(run.args, "evaluate"))
        agent = script.Agent(run.args, env.observation_space.shape, gym.spaces.flatdim(env.action_space), run.device)
    try:
        agent.load_state_dict(saved["weights"])
    except RuntimeError as error:
        raise RunError(
            f"the weights in {path} do not fit the network of {script.__file__} on {run.args.env}"
        ) from error
    return Model(path, script, run.args, agent.eval(), env.observation_space.shape)


def choose_script(path: Path, saved: dict[str, Any], copies: list[Path], allow_edits: bool) -> Any:
    """Of the user's copies and the project's own script, the one whose code made the model."""
    scripts = [script for script in map(load_script, [*copies, saved["script"]]) if saved["script"] == script.SCRIPT]
    same = [script for script in scripts if script.digest(script.SOURCE) == saved["code"].partition("+")[0]]
    advice = f"Name that file with --script, or pass --allow-edits to use {scripts[0].__file__} as it is now"
    require(same or allow_edits, f"{path} is from other code ({saved['file']}, {saved['code']}). {advice}")
    return (same or scripts)[0]


def check_module(env: str, folder: Path) -> None:
    """A stored `module:Id` is imported, so it must not lead to code that came with the run."""
    if parts := env.rpartition(":")[0].split(".") if ":" in env else []:
        spec = PathFinder.find_spec(parts[0], [str(Path.cwd()), *sys.path])
        places = (
            [Path(place).resolve() for place in spec.submodule_search_locations or [spec.origin or ""]] if spec else []
        )
        near = any(place.is_relative_to(folder) or folder.is_relative_to(place) for place in places)
        plain = all(part.isidentifier() and part != "__main__" for part in parts)
        require(plain and not near, f"{env!r} may be code that came with the run. If you trust it, name it with --env")


class EnoughSeen(Exception):
    """Ends an evaluation early."""


def watch(model: Model, see: Callable[[np.ndarray, np.ndarray], object], steps: range = range(2**62)) -> None:
    """Play one episode as in evaluation, and call `see(obs [C, H, W], picture [H, W, RGB])` at each of `steps`."""
    envs: list[Any] = []

    def on_step(env: Any) -> None:
        envs[:] = envs or [env]
        if env is not envs[0] or len(env.actions) >= steps.stop:  # Procgen goes on to its training levels
            raise EnoughSeen
        if len(env.actions) in steps:
            see(env.obs, picture(model, env))

    with suppress(EnoughSeen):
        model.script.evaluate(model.agent, replace(model.args, eval_episodes=1), on_step)


def picture(model: Model, env: Any) -> np.ndarray:
    """What the agent's newest frame shows, at a size for people."""
    game = env.unwrapped
    if model.script.is_own(model.args.env):
        if game.render_mode == "rgb_array":
            return np.ascontiguousarray(game.render()[..., :3], np.uint8)
        channels = len(env.obs) // (getattr(model.args, "frame_stack", None) or model.script.STACK)
        frame = without_border(model, env.obs[-channels:])
        return frame[[0, 1, 2] if channels in (3, 4) else [-1] * 3].transpose(1, 2, 0).repeat(4, 0).repeat(4, 1)
    if model.script.SCRIPT == PROCGEN:
        with closing(game.make(render_mode="rgb_array")) as viewer:
            viewer.set_state(game.game.get_state())
            return viewer.get_info()[0]["rgb"]
    return game.render(256) if model.script.SCRIPT == CONTROL else game.ale.getScreenRGB()


def without_border(model: Model, images: np.ndarray) -> np.ndarray:
    """Cut off the black border that some scripts put round a frame [..., H, W]."""
    size = images.shape[-1]
    border = max(size - (74 if model.script.SCRIPT == CONTROL and model.script.is_own(model.args.env) else 84), 0) // 2
    return images[..., border : size - border, border : size - border]
