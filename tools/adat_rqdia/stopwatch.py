"""Run a script's `train` with a stopwatch on its agent, in turns that another process hands out."""

import io
import resource
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from functools import partial
from importlib import import_module
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from adat_rqdia.scripts import CONTROL, PROCGEN, load_script


class Stopwatch:
    def __init__(self, gpu: bool, pipe: Any) -> None:
        self.gpu, self.pipe, self.times = gpu, pipe, defaultdict(list, rest=[0.0])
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
                peak = resource.getrusage(0).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
                self.pipe.send((self.times, torch.cuda.max_memory_allocated() if self.gpu else peak))
                self.pipe.recv()
                self.turn_began = self.now()
            self.last = self.now()
            return outputs

        return call


class StillFrame(gym.Env):
    num_repeats = 4

    def __init__(self, script: str) -> None:
        box, discrete = gym.spaces.Box, gym.spaces.Discrete
        spaces: Any = {PROCGEN: ((6, 64, 64), discrete(15)), CONTROL: ((9, 84, 84), box(-1, 1, (6,)))}
        shape, self.action_space = spaces.get(script, ((4, 84, 84), discrete(9)))
        self.observation_space = box(0, 255, shape, np.uint8)
        frame, info = self.observation_space.sample(), {"lives": 0}
        self.reset = lambda **_: (frame, info)  # type: ignore
        self.step = lambda _: (frame, 0.0, False, False, info)  # type: ignore


def time_training(path: str, settings: dict[str, Any], threads: int, no_simulator: bool, pipe: Any) -> None:
    script, watch = load_script(path), Stopwatch(settings["cuda"], pipe)
    script.tqdm = partial(script.tqdm, file=io.StringIO())
    torch.set_num_threads(threads)
    torch.set_flush_denormal(True)  # these three as on a script's command line
    torch.set_float32_matmul_precision("high")
    torch.backends.cudnn.benchmark = True
    if no_simulator:
        make, script.find_game = partial(StillFrame, script.SCRIPT), str
        script.make_env = lambda _, n=0: gym.vector.SyncVectorEnv([make] * n) if n else make()
    if settings["cudagraphs"]:  # a replay calls no method, so time the graphs themselves
        graphs: Any = import_module("tensordict.nn")
        graph = graphs.CudaGraphModule
        graphs.CudaGraphModule = lambda f, **o: watch.timed(partial(f).func.__name__, graph(f, **o))
    else:
        for name in {"act", "update", "update_critic", "update_actor"} & vars(script.Agent).keys():
            setattr(script.Agent, name, watch.timed(name, getattr(script.Agent, name)))
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(None), suppress(EOFError):
        pipe.recv()
        script.train(script.Args(**settings, run_dir=folder))
