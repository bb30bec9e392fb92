"""Open a model.pt with the script that trained it, and watch it play."""

import shlex
import sys
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from importlib.machinery import PathFinder
from itertools import count
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import gymnasium as gym
import numpy as np
import torch
from matplotlib.colors import hsv_to_rgb

from adat_rqdia.errors import RunError, command, require
from adat_rqdia.files import read
from adat_rqdia.kinds import KINDS
from adat_rqdia.scripts import SCRIPTS, load_current


class Model(NamedTuple):
    path: Path
    script: Any
    args: Any
    agent: Any


def spaces_of(script: Any, args: Any) -> tuple[Any, int]:
    """The shape of an observation, and the number of actions."""
    with closing(script.make_env(args)) as env:
        prefix = "single_" if isinstance(env, gym.vector.VectorEnv) else ""
        observations, actions = (getattr(env, f"{prefix}{name}_space") for name in ("observation", "action"))
    return observations.shape, gym.spaces.flatdim(actions)


def make_agent(script: Any, args: Any, weights: dict | None = None) -> Any:
    device = torch.device("cuda" if args.cuda and torch.cuda.is_available() else "cpu")
    agent = script.Agent(args, *spaces_of(script, args), device)
    try:
        agent.load_state_dict(agent.state_dict() if weights is None else weights)
    except RuntimeError as error:
        raise RunError(f"the weights do not fit the network of {script.__file__} on {args.env}") from error
    return agent.eval()


def load_model(
    path: str | Path, copies: Sequence[Path] = (), allow_edits: bool = False, again: str = "", **flags: Any
) -> Model:
    """From a model.pt or its folder. `flags` replace its settings. An error's advice extends `again`."""
    path = Path(path).expanduser()
    path = path / "model.pt" if path.is_dir() else path
    require(path.is_file(), f"there is no file {path}. A run writes model.pt when it finishes")
    saved, flags = read(path), {name: value for name, value in flags.items() if value is not None}
    require(saved["format"] in (2, 3), f"format {saved['format']}. Run: {command('migrate', path.parent)}")
    require(saved["script"] in SCRIPTS, f"{path} is not a model of these scripts")
    require("weights" in saved, f"{path} is a checkpoint. Finish its run, which then writes model.pt")

    scripts = [
        each for each in map(load_current, [*copies, saved["script"]]) if saved["script"] == each.SCRIPT
    ]
    script = next((each for each in scripts if saved["code"] == each.CODE), scripts[0])
    copy = path.with_name(f"script.{Path(saved['code']).name}.py")
    advice = f"With {script.__file__} as it is now:\n{again} --allow-edits"
    if saved["format"] == 3 and copy.exists():
        advice += f"\nOr, if you trust the copy in its folder:\n{again} --script {shlex.quote(str(copy))}"
    require(saved["code"] == script.CODE or allow_edits, f"{path} is from other code. {advice}")
    unknown = ", ".join(saved["args"].keys() - vars(script.Args()).keys())
    require(not unknown, f"{path} has settings that {script.__file__} lacks: {unknown}")
    if "env" not in flags:
        check_module(saved["args"]["env"], path.resolve().parent)
    args = script.Args(**saved["args"] | {k: v for k, v in flags.items() if hasattr(script.Args, k)})
    return Model(path, script, args, make_agent(script, args, saved["weights"]))


def check_module(env: str, folder: Path) -> None:
    """A stored `module:Id` is imported, so it must not lead to code that came with the run."""
    parts = env.rpartition(":")[0].split(".")
    spec = PathFinder.find_spec(parts[0], [str(Path.cwd()), *sys.path])
    places = spec.submodule_search_locations or [spec.origin or ""] if spec else []
    near = any(
        folder.is_relative_to(p) or p.is_relative_to(folder) for p in (Path(p).resolve() for p in places)
    )
    plain = all(part.isidentifier() and part != "__main__" for part in parts)
    require(":" not in env or (plain and not near), f"{env!r} may have come with the run. Name it with --env")


class EnoughSeen(Exception):
    """Ends an evaluation early."""


def watch(model: Model, see: Callable[[np.ndarray, np.ndarray], object], steps: range = range(2**62)) -> None:
    """Play an episode of an evaluation, and call `see(obs [C, H, W], picture [H, W, RGB])` at `steps`."""
    script, make_env, envs, clock = model.script, model.script.make_env, [], count()
    on_benchmark = script.find_game(model.args.env)

    def make_and_keep(*args: Any, **options: Any) -> Any:
        envs.append(make_env(*args, **options))
        return envs[-1]

    def act(obs: Any) -> Any:
        if len(envs) > 1 or (step := next(clock)) >= steps.stop:  # Procgen goes on to its training levels
            raise EnoughSeen
        if step in steps:
            frames, game = torch.as_tensor(obs[0]).cpu().numpy(), envs[0].unwrapped
            see(frames, KINDS[script.SCRIPT].picture(game) if on_benchmark else own_picture(model, frames))
        return model.agent.act(obs)

    with mock.patch.object(script, "make_env", make_and_keep), suppress(EnoughSeen):
        script.evaluate(
            SimpleNamespace(act=act, device=model.agent.device), replace(model.args, eval_episodes=1)
        )


def own_picture(model: Model, obs: np.ndarray) -> np.ndarray:
    """The agent's newest frame, enlarged. Channels that are not RGB each get a colour, so that all show."""
    frame = without_border(
        model, np.split(obs, getattr(model.args, "frame_stack", 0) or model.script.STACK)[-1]
    )
    colours = np.ones((1, 3)) if len(frame) == 1 else np.eye(3)
    if len(frame) not in (1, 3):
        colours = hsv_to_rgb([(k / len(frame), 0.7, 1) for k in range(len(frame))])
    return np.einsum("chw,ck->hwk", frame, colours).clip(0, 255).astype(np.uint8).repeat(4, 0).repeat(4, 1)


def without_border(model: Model, images: np.ndarray) -> np.ndarray:
    """Cut off the black border that a script may put round a frame [..., H, W]."""
    size = images.shape[-1]
    inner = min(size, 84) if model.script.find_game(model.args.env) else KINDS[model.script.SCRIPT].own_size
    border = (size - inner) // 2
    return images[..., border : size - border, border : size - border]
