"""Open a saved model.pt with the script that trained it, and watch it play."""

import importlib
import sys
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

PROCGEN, CONTROL = "adat_ppo_procgen", "rqdia_drq_dmc"
SCRIPTS = {name: importlib.import_module(name) for name in [PROCGEN, "adat_rainbow", "rqdia_der_atari", CONTROL]}
require = SCRIPTS[PROCGEN].require


@dataclass
class Model:
    path: Path
    script: ModuleType
    args: Any
    agent: Any


def load_model(path: Path, cuda: bool = True, **overrides: Any) -> Model:
    """`path` is a model.pt or its run folder. `overrides` replace stored settings, unless they are None."""
    path = path.expanduser()
    path = path / "model.pt" if path.is_dir() else path
    require(path.is_file(), f"there is no file {path}. A run writes model.pt when it finishes")
    try:
        with zipfile.ZipFile(path) as archive:
            require(archive.testzip() is None, f"{path} is damaged (wrong checksum)")
        saved = torch.load(path, weights_only=True, map_location="cpu")
        version, script = saved["format"], SCRIPTS[saved["script"]]
    except Exception as error:
        sys.exit(f"error: {path} is damaged, or not a model of these scripts ({type(error).__name__})")
    require(version == script.FORMAT, f"{path} has format {version}, and this code reads {script.FORMAT}. Update it")
    require("weights" in saved, f"{path} is a checkpoint. Finish its run, which then writes model.pt")
    unknown = saved["args"].keys() - {field.name for field in fields(script.Args)}
    require(not unknown, f"{path} has settings that {script.SCRIPT}.py lacks: {', '.join(sorted(unknown))}")

    args = replace(script.Args(**saved["args"], cuda=cuda), **{k: v for k, v in overrides.items() if v is not None})
    device = script.set_up(args)
    if script.SCRIPT == PROCGEN:
        agent = script.Agent(args, device)
    elif script.SCRIPT == CONTROL:
        agent = script.Agent(args, script.Env(args, "evaluate").action_dim, device)
    else:
        agent = script.Agent(args, len(script.Env(args.env, args.seed, "evaluate").action_set), device)
    try:
        agent.load_state_dict(saved["weights"])
    except RuntimeError as error:
        sys.exit(f"error: the weights in {path} do not fit the network in {script.SCRIPT}.py. {error}")
    return Model(path, script, args, agent.eval())


def watch(model: Model) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """One episode as in evaluation: for each agent step, its observation [C, H, W] and a picture [H, W, RGB]."""
    script, args, agent = model.script, model.args, model.agent.eval()
    if script.SCRIPT == PROCGEN:
        seed = script.make_seeds(args.seed, "evaluate test", 1)[0]
        env = script.Env(args.env, "test", seed, render_mode="rgb_array")
        rng, ended = torch.Generator(agent.device).manual_seed(args.seed), False
        while not ended:
            yield env.obs, env.game.get_info()[0]["rgb"]
            ended = env.step(int(agent.act(script.observe([env], agent.device), rng)[0]))[1] is not None
    elif script.SCRIPT == CONTROL:
        env, ended = script.Env(args, "evaluate"), False
        while not ended:
            yield env.obs, env.render(256).transpose(1, 2, 0)
            ended = env.step(agent.act(script.observe(env, agent.device))[0].cpu().numpy()).last
    else:
        env, explorer, ended = script.Env(args.env, args.seed, "evaluate"), np.random.default_rng(args.seed), False
        while not ended:
            yield env.obs, env.ale.getScreenRGB()
            ended = env.step(script.evaluation_action(agent, env, explorer)).last
