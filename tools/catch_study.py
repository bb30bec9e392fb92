"""Test each paper's claim on the example Catch, with and without its loss. docs/catch.md has the method."""

import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
import numpy as np
import torch
import torch.nn.functional as F
import tyro
from matplotlib.figure import Figure
from scipy.stats import t as student
from torch import Tensor

from adat_rqdia.errors import one_line_errors, require
from adat_rqdia.files import read, replacing
from adat_rqdia.models import load_model
from adat_rqdia.reports.figures import STYLE
from adat_rqdia.scripts import load_script
from saliency import saliency_map

METHODS: dict[str, tuple[str, dict[str, Any]]] = {  # the first is the baseline
    "DER": ("rqdia_der_atari", {"aux": "none"}),
    "ADAT+": ("adat_rainbow", {}),
    "CURL": ("adat_rainbow", {"aux": "curl", "unbiased_sampling": False}),
    "DER+rQdia": ("rqdia_der_atari", {}),
}
SETTINGS = dict(env="examples.catch:CatchDistracting-v0", total_timesteps=2000, learning_starts=300, n_step=6)
SETTINGS |= dict(target_network_frequency=200, learning_rate=5e-4, eval_frequency=100, eval_episodes=50)
UNSEEN, EPISODES, MAPS, GOAL = "examples.catch:CatchUnseen-v0", 200, 10, 0.5
MEASURES = {
    "seen": "Return, training backgrounds",
    "unseen": "Return, other backgrounds",
    "saliency": "Saliency on ball and paddle",
    "shift": "Change of Q under a shift",
    "flips": "Actions changed by a shift",
    "steps": f"Steps to a return of {GOAL}",
}


class Args(NamedTuple):
    seeds: int = 10  # of each method, from 1
    runs: Path = Path("runs/catch")  # where the run folders go; the same command continues a stopped study
    out: Path = Path("report")  # where catch.json, catch.png and catch.md go
    measured: Path | None = None  # a catch.json to draw again, with no training


def saliency_share(q_values: Callable[[Tensor], Tensor], states: Tensor) -> float:
    """The mean share of a map that lies where its 5x5 patch touches the ball or the paddle, in any frame."""
    near = F.max_pool2d((states == 255).any(1).float(), 5, stride=1, padding=2)  # [N, H, W]
    maps = torch.stack([saliency_map(lambda batch: q_values(batch).amax(1), obs) for obs in states])
    return ((maps * near).sum((1, 2)) / maps.sum((1, 2))).nanmean().item()


def shift_effects(q: Tensor, shifted_q: Tensor) -> dict[str, float]:
    """The change of Q [N, A] is in units of Q's own spread, so that merely smaller values do not lower it."""
    change = (shifted_q - q).square().mean().sqrt() / q.std(correction=0)
    return {"shift": change.item(), "flips": (shifted_q.argmax(1) != q.argmax(1)).float().mean().item()}


def random_states(script: Any, args: Any) -> Tensor:
    """The same states of random play for every model: [N, C, H, W]."""
    rng, states = np.random.default_rng(0), []
    with script.make_env(args) as env:
        for episode in range(EPISODES):
            obs, done = env.reset(seed=episode)[0], False
            while not done:
                states.append(obs)
                obs, _, done, _, _ = env.step(int(rng.integers(3)))
    return torch.as_tensor(rng.permutation(np.stack(states)))


def train_and_measure(method: str, seed: int, runs: Path) -> dict[str, Any]:
    name, flags = METHODS[method]
    script = load_script(name)
    args = script.Args(**SETTINGS, **flags, seed=seed, cuda=False, run_dir=runs / f"{method}__{seed}")
    script.train(args)
    result, agent = (
        read(args.run_dir / "result.json"),
        load_model(args.run_dir, cuda=False, env=args.env).agent,
    )
    curve = [[each["step"], np.mean(each["returns"])] for each in result["evaluations"]]
    found = dict(method=method, seed=seed, code=result["code"], curve=curve)
    found["steps"] = next((step for step, score in curve if score >= GOAL), args.total_timesteps)
    for key, env in [("seen", args.env), ("unseen", UNSEEN)]:
        other = replace(args, env=env, eval_episodes=EPISODES)
        found[key] = np.mean(script.evaluate(agent, other)["returns"])
    states = random_states(script, args)

    def q_values(obs: Tensor) -> Tensor:
        return agent.online.q_values(agent.online(obs)).detach()

    torch.manual_seed(0)
    found |= shift_effects(q_values(states), q_values(load_script("rqdia_der_atari").random_shift(states)))
    return found | {"saliency": saliency_share(q_values, states[:MAPS])}


def interval(values: np.ndarray) -> tuple[Any, Any]:
    """The mean over seeds, which are the first axis, and the half-width of its 95% t interval."""
    n = len(values)
    return values.mean(0), student.ppf(0.975, n - 1) * values.std(0, ddof=1) / np.sqrt(n)


def by_method(runs: list[dict[str, Any]], key: str) -> dict[str, np.ndarray]:
    return {method: np.array([run[key] for run in runs if run["method"] == method]) for method in METHODS}


def table(runs: list[dict[str, Any]]) -> str:
    baseline, *others = METHODS
    lines = [
        ["", *METHODS, *(f"{method} − {baseline}" for method in others)],
        ["---"] + ["--:"] * (2 * len(others) + 1),
    ]
    for key, title in MEASURES.items():
        values, digits = by_method(runs, key), 0 if key == "steps" else 2
        columns = [
            *values.values(),
            *(values[method] - values[baseline] for method in others),
        ]  # seed by seed
        lines.append(
            [title, *(f"{mean:.{digits}f} ± {half:.{digits}f}" for mean, half in map(interval, columns))]
        )
    return "".join("| " + " | ".join(line) + " |\n" for line in lines)


@matplotlib.rc_context(STYLE)
def draw(runs: list[dict[str, Any]], path: Path) -> None:
    figure = Figure((12, 5), layout="constrained")
    keys = list(MEASURES)
    panels = figure.subplot_mosaic([["curve", *keys[:3]], ["curve", *keys[3:]]], width_ratios=[1.3, 1, 1, 1])
    for i, (method, curves) in enumerate(by_method(runs, "curve").items()):
        steps, (mean, half) = curves[0, :, 0], interval(curves[:, :, 1])
        panels["curve"].plot(steps, mean, color=f"C{i}", label=method)
        panels["curve"].fill_between(steps, mean - half, mean + half, color=f"C{i}", alpha=0.15, linewidth=0)
    panels["curve"].set(title=MEASURES["seen"], xlabel="Agent steps")
    panels["curve"].legend(frameon=False)
    for key, title in MEASURES.items():
        for i, values in enumerate(by_method(runs, key).values()):
            panels[key].plot(i + np.linspace(-0.2, 0.2, len(values)), values, ".", color=f"C{i}", alpha=0.5)
            panels[key].errorbar(i, *interval(values), fmt="_", color="black", capsize=3)
        panels[key].set(title=title, xticks=range(len(METHODS)), xticklabels=list(METHODS))
    figure.suptitle("Catch with distracting backgrounds: each seed, and the mean with its 95% interval")
    figure.savefig(path, dpi=120)


@one_line_errors()
def main(args: Args) -> None:
    require(args.seeds >= 2, "--seeds must be at least 2, for an interval")
    torch.set_flush_denormal(True)  # as the scripts' command lines do
    out = args.out.expanduser()
    if args.measured:
        runs = read(args.measured.expanduser()).get("runs", [])
        require(runs, f"{args.measured} is not a catch.json")
    else:
        runs = [train_and_measure(m, seed, args.runs) for seed in range(1, args.seeds + 1) for m in METHODS]
        with replacing(out / "catch.json") as path:
            path.write_text(json.dumps(dict(format=1, script="catch_study", args=SETTINGS, runs=runs)) + "\n")
    with replacing(out / "catch.png") as path:
        draw(runs, path)
    with replacing(out / "catch.md") as path:
        path.write_text(table(runs), "utf-8")
    print(f"{table(runs)}\nFigure: {out / 'catch.png'}")


if __name__ == "__main__":
    main(tyro.cli(Args))
