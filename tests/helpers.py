"""Small settings and made-up experience that several test files use."""

import json
import platform
import signal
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
    sys.version_info >= (3, 13) or platform.machine() != "x86_64", reason="Procgen has no build for this platform"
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
    env="examples.catch:Catch-v0", total_timesteps=12, learning_starts=8, n_step=2, batch_size=2, eval_episodes=1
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
        replay.start_episode(obs())
    for _ in range(count):
        action = torch.tensor(rng.uniform(-1, 1, 2), device=device).float() if script is drq else int(rng.integers(3))
        replay.add(action, float(rng.normal()), obs(), bool(rng.random() < 0.2))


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
    replay = (drq.Replay(args, shape, 2) if script is drq else script.Replay(args, shape)).to(device)
    add_random_steps(script, replay, 12)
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
    """Send SIGTERM, once, at the end of this step."""
    end_step, stops = script.Run.end_step, [step]

    def stopping(run, now, **options):
        if now in stops:
            stops.clear()
            signal.raise_signal(signal.SIGTERM)
        end_step(run, now, **options)

    monkeypatch.setattr(script.Run, "end_step", stopping)


def assert_gradients(module, reference, loss):
    """The gradients that `module` holds are those of `loss` for its float64 copy, and it holds no others."""
    trained = {name: p for name, p in reference.named_parameters() if p.requires_grad}
    expected = dict(zip(trained, torch.autograd.grad(loss, list(trained.values()), allow_unused=True), strict=True))
    for name, parameter in module.named_parameters():
        if expected.get(name) is None:
            assert parameter.grad is None, name
        else:
            error = (parameter.grad - expected[name]).norm()
            assert error <= 2e-3 * expected[name].norm() + 1e-7, name
