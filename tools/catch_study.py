"""Test each paper's claim on the example Catch, with and without its loss. docs/catch.md has the method."""

import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
import tyro
from scipy.stats import t as student
from torch import Tensor

from adat_rqdia.cli import require, tool
from adat_rqdia.files import read, replacing
from adat_rqdia.models import load_model
from adat_rqdia.reports import figures, text
from adat_rqdia.scripts import load_script
from saliency import saliency_map

DER, ADAT = load_script("rqdia_der_atari"), load_script("adat_rainbow")
METHODS: dict[str, Any] = {"DER": (DER, {"aux": "none"}), "ADAT+": (ADAT, {})}
METHODS |= {"CURL": (ADAT, {"aux": "curl", "unbiased_sampling": False}), "DER+rQdia": (DER, {})}
SETTINGS = dict(env="examples.catch:CatchDistracting-v0", total_timesteps=2000, learning_starts=300, n_step=6)
SETTINGS |= dict(target_network_frequency=200, learning_rate=5e-4, eval_frequency=100, eval_episodes=50)
UNSEEN, EPISODES, MAPS = "examples.catch:CatchUnseen-v0", 200, 10
MEASURES = dict(seen="Return, training backgrounds", unseen="Return, other backgrounds")
MEASURES |= dict(saliency="Saliency on ball and paddle", shift="Change of Q under a shift")
MEASURES |= dict(flips="Actions changed by a shift", steps="Steps to a return of 0.5")


class Args(NamedTuple):
    seeds: int = 10  # of each method, from 1
    runs: Path = Path("runs/catch")  # where the run folders go; the same command continues a stopped study
    out: Path = Path("report")  # where catch.json, catch.png and catch.md go
    measured: Path | None = None  # a catch.json to draw again, with no training


def saliency_share(q_values: Callable[[Tensor], Tensor], states: Tensor) -> float:
    """The mean share of a map that lies where its 5x5 patch touches the ball or the paddle, in any frame."""
    near = torch.max_pool2d((states == 255).any(1).float(), 5, stride=1, padding=2)  # [N, H, W]
    maps = torch.stack([saliency_map(lambda batch: q_values(batch).amax(1), obs) for obs in states])
    return ((maps * near).sum((1, 2)) / maps.sum((1, 2))).nanmean().item()


def shift_effects(q: Tensor, shifted_q: Tensor) -> dict[str, float]:
    """The change of Q [N, A] is in units of Q's own spread, so that merely smaller values do not lower it."""
    change = (shifted_q - q).square().mean().sqrt() / q.std(correction=0)
    return {"shift": change.item(), "flips": (shifted_q.argmax(1) != q.argmax(1)).float().mean().item()}


def train_and_measure(method: str, seed: int, runs: Path) -> dict[str, Any]:
    script, flags = METHODS[method]
    args = script.Args(**SETTINGS, **flags, seed=seed, cuda=False, run_dir=runs / f"{method}__{seed}")
    script.train(args)
    agent, result = (
        load_model(args.run_dir, cuda=False, env=args.env).agent,
        read(args.run_dir / "result.json"),
    )
    reached = [each["step"] for each in result["evaluations"] if np.mean(each["returns"]) >= 0.5]
    found = dict(method=method, seed=seed, code=result["code"], steps=min(reached, default=result["steps"]))
    for key, env in [("seen", args.env), ("unseen", UNSEEN)]:
        found[key] = np.mean(
            script.evaluate(agent, replace(args, env=env, eval_episodes=EPISODES))["returns"]
        )
    rng, game = np.random.default_rng(0), script.make_env(args)  # the same random play for every model
    played = [game.step(rng.integers(3)) if t else game.reset(seed=n) for n, t in np.ndindex(EPISODES, 6)]
    states = torch.as_tensor(rng.permutation(np.stack([outcome[0] for outcome in played])))
    q_values = torch.no_grad()(lambda obs: agent.online.q_values(agent.online(obs)))
    torch.manual_seed(0)
    found |= shift_effects(q_values(states), q_values(DER.random_shift(states)))
    return found | {"saliency": saliency_share(q_values, states[:MAPS])}


@tool
def main(argv: list[str]) -> None:
    args = tyro.cli(Args, args=argv, description=__doc__)
    require(args.seeds >= 2, "--seeds must be at least 2, for an interval")
    torch.set_flush_denormal(True)  # as the scripts' command lines do
    if not args.measured:
        runs = [train_and_measure(m, seed, args.runs) for seed in range(1, args.seeds + 1) for m in METHODS]
        with replacing(args.out / "catch.json") as path:
            path.write_text(json.dumps(dict(format=1, script="catch_study", args=SETTINGS, runs=runs)))
    require(runs := read(args.measured or args.out / "catch.json").get("runs", []), "that is no catch.json")
    table = pd.DataFrame(runs).set_index(["method", "seed"])[list(MEASURES)].rename(columns=MEASURES)
    seeds = {method: table.loc[method] for method in METHODS}
    seeds |= {f"{method} − DER": seeds[method] - seeds["DER"] for method in list(METHODS)[1:]}
    mean = pd.concat({name: each.mean() for name, each in seeds.items()})
    half = pd.concat({name: x.sem() * student.ppf(0.975, len(x) - 1) for name, x in seeds.items()})
    cells = mean.combine(half, text.spread).unstack(0).loc[list(MEASURES.values()), list(seeds)]
    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / "catch.md").write_text(text.table(cells.reset_index(names="")) + "\n", "utf-8")
    estimates = pd.concat([mean, mean - half, mean + half], axis=1).loc[list(METHODS)]
    figure = figures.intervals(estimates, "Means over seeds, with 95% t intervals", {})
    figure.savefig(args.out / "catch.png", bbox_inches="tight")
    print(f"{text.table(cells.reset_index(names=''))}\nFigure: {args.out / 'catch.png'}")
