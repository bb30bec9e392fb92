"""Open a model.pt with the script that trained it."""

import shlex
import sys
from contextlib import closing, suppress
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import torch

from adat_rqdia.cli import RunError, require, shell_line
from adat_rqdia.files import read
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
    with suppress(RuntimeError):
        agent.load_state_dict(agent.state_dict() if weights is None else weights)
        return agent.eval()
    raise RunError(f"the weights do not fit the network of {script.__file__} on {args.env}")


def load_model(path: Path, copies: Any = (), edits: bool = False, again: str = "", **flags: Any) -> Model:
    """From a model.pt or its folder. `flags` replace its settings. An error's advice extends `again`."""
    path = path.expanduser()
    path = path / "model.pt" if path.is_dir() else path
    require(path.is_file(), f"there is no file {path}. A run writes model.pt when it finishes")
    saved, flags = read(path), {name: value for name, value in flags.items() if value is not None}
    require(saved["format"] in (2, 3), f"format {saved['format']}. Run: {shell_line('migrate', path.parent)}")
    require(saved["script"] in SCRIPTS, f"{path} is not a model of these scripts")
    require("weights" in saved, f"{path} is a checkpoint. Finish its run, which then writes model.pt")

    scripts = [x for x in map(load_current, [*copies, saved["script"]]) if saved["script"] == x.SCRIPT]
    script = next((each for each in scripts if saved["code"] == each.CODE), scripts[0])
    copy = path.with_name(f"script.{Path(saved['code']).name}.py")
    advice = f"With {script.__file__} as it is now:\n{again} --allow-edits"
    if saved["format"] == 3 and copy.exists():
        advice += f"\nOr, if you trust the copy in its folder:\n{again} --script {shlex.quote(str(copy))}"
    require(saved["code"] == script.CODE or edits, f"{path} is from other code. {advice}")
    unknown = ", ".join(saved["args"].keys() - vars(script.Args()).keys())
    require(not unknown, f"{path} has settings that {script.__file__} lacks: {unknown}")
    if "env" not in flags:
        check_module(saved["args"]["env"], path.resolve().parent)
    args = script.Args(**saved["args"] | {k: v for k, v in flags.items() if hasattr(script.Args, k)})
    return Model(path, script, args, make_agent(script, args, saved["weights"]))


def check_module(env: str, folder: Path) -> None:
    """A stored `module:Id` is imported, so it must not lead to code that came with the run."""
    parts = env.rpartition(":")[0].split(".")
    spec: Any = PathFinder.find_spec(parts[0], [str(Path.cwd()), *sys.path])
    places = [Path(x).resolve() for x in spec.submodule_search_locations or [spec.origin]] if spec else []
    near = any(folder.is_relative_to(place) or place.is_relative_to(folder) for place in places)
    plain = all(part.isidentifier() and part != "__main__" for part in parts)
    require(":" not in env or (plain and not near), f"{env!r} may have come with the run. Name it with --env")
