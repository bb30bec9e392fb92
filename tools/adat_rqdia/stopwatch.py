"""Run a script's `train` with a stopwatch on its agent, in turns that another process hands out."""

import os
import resource
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple
from unittest import mock

import gymnasium as gym
import numpy as np
import torch

from adat_rqdia.scripts import CONTROL, PROCGEN, load_script

TURN_SECONDS = 1.0


class Trial(NamedTuple):
    script: str
    settings: dict[str, Any]
    threads: int
    no_simulator: bool


class Figures(NamedTuple):
    """Times are seconds. All are for one agent step, but `update`, which in PPO is for a minibatch."""

    acting: float
    rest: float  # the simulator, storing and logging
    update: float
    step: float
    steps_in_run: int
    peak: int  # bytes
    turns: int  # that had updates in them


def name_of(function: Any) -> str:
    return (function.func if isinstance(function, partial) else function).__name__


class Stopwatch:
    def __init__(self, script: Any, args: Any, end_turn: Callable[[Figures | None], None]) -> None:
        self.script, self.args, self.end_turn = script, args, end_turn
        self.gpu = args.cuda and torch.cuda.is_available()
        self.times: dict[str, list[float]] = defaultdict(list)
        self.times["rest"].append(0)  # between calls, from one action to the next
        self.turns, self.updates, self.turn_began, self.last = 0, 0, self.now(), self.now()

    def now(self) -> float:
        if self.gpu:
            torch.cuda.synchronize()
        return time.perf_counter()

    def timed(self, name: str, function: Callable) -> Callable:
        def call(*inputs: Any) -> Any:
            start = self.now()
            outputs = function(*inputs)
            end = self.now()
            self.times[name].append(end - start)
            if name == "act":
                self.times["rest"].append(0)
            self.times["rest"][-1] += start - self.last
            if end - self.turn_began > TURN_SECONDS:
                self.end_turn(self.figures())
                self.turn_began = self.now()
            self.last = self.now()
            return outputs

        return call

    def figures(self) -> Figures | None:
        """From the median of each kind of call, once each has been made."""
        args, envs, steps, updates_a_step = self.args, 1, self.args.total_timesteps, 1.0
        shares = {"update": 1.0}
        if self.script.SCRIPT == PROCGEN:
            envs, updates_a_step = (
                args.num_envs,
                args.update_epochs * args.num_minibatches / args.num_steps / args.num_envs,
            )
        elif self.script.SCRIPT == CONTROL:
            steps //= args.repeat
            shares = {"update_critic": 1, "update_actor": 1 / args.policy_frequency}
        if not all(self.times[name] for name in ["act", *shares]):
            return None
        updates = len(self.times[next(iter(shares))])
        self.turns, self.updates = self.turns + (updates > self.updates), updates
        acting, rest = (median(self.times[name]) / envs for name in ("act", "rest"))
        update = sum(share * median(self.times[name]) for name, share in shares.items())
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        peak = torch.cuda.max_memory_allocated() if self.gpu else peak
        return Figures(acting, rest, update, acting + rest + update * updates_a_step, steps, peak, self.turns)

    def attach(self) -> None:
        if self.args.cudagraphs:  # a replay calls no method, so time the graphs themselves
            graphed = self.script.Run.graphed
            self.script.Run.graphed = lambda run, f: self.timed(name_of(f), graphed(run, f))
            return
        for name in {"act", "update", "update_critic", "update_actor"} & vars(self.script.Agent).keys():
            setattr(self.script.Agent, name, self.timed(name, getattr(self.script.Agent, name)))


class RandomFrames(gym.Env):
    def __init__(self, shape: tuple[int, ...], actions: gym.Space) -> None:
        self.observation_space, self.action_space = gym.spaces.Box(0, 255, shape, np.uint8), actions
        self.frame = self.observation_space.sample()

    def reset(self, **_: Any) -> tuple[Any, dict]:  # type: ignore[override]
        return self.frame, {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        return self.frame, 0.0, False, False, {}


def replace_simulator(script: Any) -> None:
    """With the shapes of ms_pacman, bigfish or cheetah_run."""
    shape, actions, stack = {
        PROCGEN: ((3, 64, 64), gym.spaces.Discrete(15), 2),
        CONTROL: ((3, 84, 84), gym.spaces.Box(-1, 1, (6,)), 3),
    }.get(script.SCRIPT, ((1, 84, 84), gym.spaces.Discrete(9), 4))
    script.find_env, script.start_opengl = str, str
    script.make_env = lambda args, purpose: script.Episodes(RandomFrames(shape, actions), stack, args.seed, purpose)


def time_training(trial: Trial, pipe: Connection) -> None:
    def end_turn(figures: Figures | None) -> None:
        pipe.send(figures)
        pipe.recv()

    torch.set_num_threads(trial.threads)
    script = load_script(trial.script)
    script.tqdm = partial(script.tqdm, file=open(os.devnull, "w"))  # noqa: SIM115
    if trial.no_simulator:
        replace_simulator(script)
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(None), suppress(EOFError):
        args = script.Args(**trial.settings, run_dir=Path(folder))
        if "buffer_size" in trial.settings:  # replay is no larger than its run needs
            args.total_timesteps = max(args.total_timesteps, args.buffer_size * getattr(args, "repeat", 1))
        pipe.recv()
        Stopwatch(script, args, end_turn).attach()
        with mock.patch("tyro.cli", return_value=args):
            script.main()
