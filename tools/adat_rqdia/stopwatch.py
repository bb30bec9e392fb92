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
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch

from adat_rqdia.scripts import CONTROL, PROCGEN, load_script


class Figures(NamedTuple):
    """Times are seconds. All are for one agent step, but `update`, which in PPO is for a minibatch."""

    acting: float
    rest: float  # the simulator, storing and logging
    update: float
    step: float
    peak: int  # bytes
    updates: int  # so far


class Stopwatch:
    def __init__(self, args: Any, end_turn: Callable[[Figures | None], object]) -> None:
        self.args, self.end_turn, self.gpu = args, end_turn, args.cuda and torch.cuda.is_available()
        self.times: dict[str, list[float]] = defaultdict(list, rest=[0.0])
        self.turn_began = self.last = self.now()

    def now(self) -> float:
        if self.gpu:
            torch.cuda.synchronize()
        return time.perf_counter()

    def timed(self, name: str, function: Callable) -> Callable:
        def call(*inputs: Any) -> Any:
            start = self.now()
            outputs = function(*inputs)
            self.times[name].append(self.now() - start)
            self.times["rest"][-1] += start - self.last
            self.times["rest"] += [0.0] * (name == "act")  # it runs from one action to the next
            if self.now() - self.turn_began > 1:
                self.end_turn(self.figures())
                self.turn_began = self.now()
            self.last = self.now()
            return outputs

        return call

    def figures(self) -> Figures | None:
        """From the mean of each kind of call, without the first fifth, once each has been made."""
        args, envs, updates_a_step, shares = self.args, 1, 1.0, {"update": 1.0}
        if hasattr(args, "num_envs"):
            envs = args.num_envs
            updates_a_step = args.update_epochs * args.num_minibatches / args.num_steps / envs
        if hasattr(args, "policy_frequency"):
            shares = {"update_critic": 1, "update_actor": 1 / args.policy_frequency}
        if not all(name in self.times for name in ["act", *shares]):
            return None
        times = self.times | {"rest": self.times["rest"][1:-1] or [0.0]}
        means = {name: fmean(each[len(each) // 5 :]) for name, each in times.items()}
        acting, rest = means["act"] / envs, means["rest"] / envs
        update = sum(share * means[name] for name, share in shares.items())
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        peak = torch.cuda.max_memory_allocated() if self.gpu else peak
        return Figures(
            acting, rest, update, acting + rest + update * updates_a_step, peak, len(times[max(shares)])
        )


class StillFrame(gym.Env):
    """Stands in for ms_pacman, bigfish or cheetah_run."""

    num_repeats = 4

    def __init__(self, script: str) -> None:
        box, discrete = gym.spaces.Box, gym.spaces.Discrete
        spaces: Any = {PROCGEN: ((6, 64, 64), discrete(15)), CONTROL: ((9, 84, 84), box(-1, 1, (6,)))}
        shape, self.action_space = spaces.get(script, ((4, 84, 84), discrete(9)))
        self.observation_space = box(0, 255, shape, np.uint8)
        self.frame = self.observation_space.sample()

    def reset(self, **_: Any) -> Any:
        return self.frame, {}

    def step(self, action: Any) -> Any:
        return self.frame, 0.0, False, False, {}


def time_training(
    path: str, settings: dict[str, Any], threads: int, simulate: bool, pipe: Connection
) -> None:
    def end_turn(figures: Figures | None) -> None:
        pipe.send(figures)
        pipe.recv()

    script = load_script(path)
    script.tqdm = partial(script.tqdm, file=open(os.devnull, "w"))  # noqa: SIM115
    torch.set_num_threads(threads)
    torch.set_flush_denormal(True)  # these three as on a script's command line
    torch.set_float32_matmul_precision("high")
    torch.backends.cudnn.benchmark = True
    if not simulate:
        make, script.find_game = partial(StillFrame, script.SCRIPT), str
        script.make_env = lambda _, n=0: gym.vector.SyncVectorEnv([make] * n) if n else make()
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(None), suppress(EOFError):
        args = script.Args(**settings, run_dir=Path(folder))
        watch = Stopwatch(args, end_turn)
        if args.cudagraphs:  # a replay calls no method, so time the graphs themselves
            graphs: Any = import_module("tensordict.nn")
            graph = graphs.CudaGraphModule
            graphs.CudaGraphModule = lambda f, **o: watch.timed(partial(f).func.__name__, graph(f, **o))
        else:
            for name in {"act", "update", "update_critic", "update_actor"} & vars(script.Agent).keys():
                setattr(script.Agent, name, watch.timed(name, getattr(script.Agent, name)))
        pipe.recv()
        script.train(args)
