"""Small settings and made-up experience that several test files use."""

import json
import os
import platform
import runpy
import signal
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray

import adat_ppo_procgen as ppo
import adat_rainbow as adat
import rqdia_der_atari as der
import rqdia_drq_dmc as drq

ROOT = Path(__file__).resolve().parents[1]
CPU = torch.device("cpu")

needs_procgen = pytest.mark.skipif(
    sys.version_info >= (3, 13) or platform.machine() != "x86_64",
    reason="Procgen has no build for this platform",
)
ALL_SCRIPTS = [pytest.param(ppo, marks=needs_procgen), adat, der, drq]


def name_of(value):
    return getattr(value, "SCRIPT", None)


_ATARI = dict(total_timesteps=60, learning_starts=20, batch_size=4, n_step=3, target_network_frequency=7)
TINY = {
    ppo: dict(env="bigfish", total_timesteps=48, num_envs=2, num_steps=8, num_minibatches=2, update_epochs=1),
    adat: dict(env="qbert", **_ATARI),
    der: dict(env="qbert", **_ATARI),
    drq: dict(env="reacher_easy", total_timesteps=1600, action_repeat=100, learning_starts=6, batch_size=2),
}


CATCH = dict(
    env="examples.catch:Catch-v0",
    total_timesteps=12,
    learning_starts=8,
    n_step=2,
    batch_size=2,
    eval_episodes=1,
)


def tiny(script, **changes):
    return script.Args(**TINY[script] | {"eval_episodes": 1, "cuda": False} | changes)


def flags(settings):
    return [text for name, value in settings.items() for text in ("--" + name.replace("_", "-"), str(value))]


def result_in(folder):
    return json.loads((folder / "result.json").read_text())


def saved_step(folder):
    return torch.load(folder / "checkpoint.pt", weights_only=True)["step"]


def images(*shape):
    return torch.randint(256, shape, dtype=torch.uint8)


def same_weights(a, b):
    return a.keys() == b.keys() and all(torch.equal(a[name], b[name]) for name in a)


def weights_in(folder):
    return torch.load(folder / "model.pt", weights_only=True)["weights"]


def logged(folder):
    """{tag: [(step, value)]}, as TensorBoard shows it."""
    events = EventAccumulator(str(folder), size_guidance={"tensors": 0})
    events.Reload()
    tags = events.Tags()["tensors"]
    return {tag: [(e.step, make_ndarray(e.tensor_proto).item()) for e in events.Tensors(tag)] for tag in tags}


OBS_SHAPE = {ppo: (6, 64, 64), adat: (4, 84, 84), der: (4, 84, 84), drq: (9, 84, 84)}


def add_random_steps(script, replay, count, seed=0):
    """In one episode of several lives, or a continuation of it."""
    rng, device = np.random.default_rng(seed), replay.frames.device

    def obs():
        return torch.as_tensor(rng.integers(256, size=OBS_SHAPE[script], dtype=np.uint8), device=device)

    if replay.slot < 0:
        replay.add_frame(obs(), age=0)
    for _ in range(count):
        reward, terminal = float(rng.normal()), bool(rng.random() < 0.2)
        if script is drq:
            replay.add(
                torch.tensor(rng.uniform(-1, 1, 2), device=device).float(),
                reward,
                obs(),
                0.99 * (not terminal),
            )
        else:
            replay.add(int(rng.integers(3)), reward, obs(), terminal)


def learner(script, device=CPU, **changes):
    """An agent and its replay or rollout, with made-up experience in it. Needs no simulator."""
    args, shape = tiny(script, **changes), OBS_SHAPE[script]
    torch.manual_seed(args.seed)
    agent = script.Agent(args, shape, {ppo: 15, drq: 2}.get(script, 3), device)
    if script is ppo:
        rollout = ppo.Rollout(args.num_steps, args.num_envs, shape, device)
        rollout.obs.copy_(images(*rollout.obs.shape))
        for t, obs in enumerate(rollout.obs):
            rollout.actions[t], rollout.log_probs[t], rollout.values[t], rollout.offsets[t] = agent.act(obs)
        rollout.advantages.normal_()
        return agent, rollout
    replay = (
        drq.Replay(100, shape, 2) if script is drq else script.Replay(100, shape, args.n_step, args.gamma)
    )
    add_random_steps(script, replay.to(device), 12)
    return agent, replay


def register(name, make):
    """A Gymnasium id for a test's own environment."""
    gym.registry.pop(name, None)
    gym.register(name, lambda **options: make(**options), disable_env_checker=True)
    return name


def spy(monkeypatch, owner, name):
    """Record (arguments, result) of each call."""
    calls, original = [], getattr(owner, name)

    def recording(*args, **kwargs):
        calls.append((args, original(*args, **kwargs)))
        return calls[-1][1]

    monkeypatch.setattr(owner, name, recording)
    return calls


def stop_at(monkeypatch, script, step):
    """Save and stop, once, at the first chance from this step on."""
    checkpoint, stops = script.Run.checkpoint, [step]

    def stopping(run, now):
        if stops and now >= stops[0]:
            run.saved, stops[:] = 0, []
            checkpoint(run, now)
            raise KeyboardInterrupt

    monkeypatch.setattr(script.Run, "checkpoint", stopping)


def command_line(monkeypatch, script, *words):
    """Run a script, or a copy's path, as its command line does."""
    monkeypatch.setattr(sys, "argv", ["script", *map(str, words)])
    runpy.run_path(str(getattr(script, "__file__", script)), run_name="__main__")


def listening():
    """For a child: a process group of its own, which hears signals even under nohup or in the background."""
    os.setsid()
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


def edited(script, path, old="\nSCRIPT =", new="\n# An edit\nSCRIPT ="):
    text = Path(script.__file__).read_text()
    assert old in text
    path.write_text(text.replace(old, new))
    return path


def released(commit, name, path):
    """Write a file as an earlier release had it."""
    text = subprocess.run(["git", "show", f"{commit}:{name}"], cwd=ROOT, capture_output=True)
    if text.returncode:
        pytest.skip("needs git's history")
    path.write_bytes(text.stdout)
    return path


def assert_gradients(module, reference, loss):
    """The gradients that `module` holds are those of `loss` for its float64 copy, and no others."""
    trained = {name: p for name, p in reference.named_parameters() if p.requires_grad}
    expected = dict(
        zip(trained, torch.autograd.grad(loss, list(trained.values()), allow_unused=True), strict=True)
    )
    for name, parameter in module.named_parameters():
        if expected.get(name) is None:
            assert parameter.grad is None, name
        else:
            error = (parameter.grad - expected[name]).norm()
            assert error <= 2e-3 * expected[name].norm() + 1e-7, name


def write_package(folder):
    """`mygame:Grid-v0` is registered, defined and given its reward in three different files."""
    (folder / "mygame").mkdir()
    (folder / "mygame/__init__.py").write_text(
        "import gymnasium\ngymnasium.register('Grid-v0', 'mygame.grid:Grid')"
    )
    (folder / "mygame/rules.py").write_text("REWARD = 1")
    (folder / "mygame/grid.py").write_text(
        "import gymnasium as gym\n"
        "class Grid(gym.Env):\n"
        "    observation_space = gym.spaces.Box(0, 255, (8, 8), 'uint8')\n"
        "    action_space = gym.spaces.Discrete(2)\n"
        "    def reset(self, seed=None, options=None):\n"
        "        return self.observation_space.high.copy(), {}\n"
        "    def step(self, action):\n"
        "        from . import rules\n"
        "        return self.reset()[0], rules.REWARD, True, False, {}\n"
    )
