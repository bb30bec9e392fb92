"""Small settings and made-up experience that several test files use."""

import platform
import sys
from pathlib import Path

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


def tiny(script, **changes):
    return script.Args(**TINY[script] | {"eval_episodes": 1, "cuda": False} | changes)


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


def add_random_steps(script, replay, count, seed=0):
    rng = np.random.default_rng(seed)
    for _ in range(count):
        obs, next_obs = rng.integers(256, size=(2, 9 if script is drq else 4, 84, 84), dtype=np.uint8)
        action = rng.uniform(-1, 1, 2).astype(np.float32) if script is drq else int(rng.integers(3))
        terminal = bool(rng.random() < 0.2)
        replay.add(script.Step(obs, action, float(rng.normal()), next_obs, terminal, terminal))


def learner(script, device=CPU, **changes):
    """An agent and its replay or rollout, with made-up experience in it. Needs no simulator."""
    args = tiny(script, **changes)
    torch.manual_seed(args.seed)
    if script is ppo:
        agent, rollout = ppo.Agent(args, device), ppo.Rollout(args.num_steps, args.num_envs, device)
        rollout.obs.copy_(images(*rollout.obs.shape))
        for t, obs in enumerate(rollout.obs):
            rollout.actions[t], rollout.log_probs[t], rollout.values[t], rollout.offsets[t] = agent.act(obs)
        rollout.advantages.normal_()
        return agent, rollout
    agent = script.Agent(args, 2 if script is drq else 3, device)
    replay = drq.Replay(args, 2, device) if script is drq else script.Replay(args, device)
    add_random_steps(script, replay, 12)
    return agent, replay


def spy(monkeypatch, owner, name):
    """Record (arguments, result) of each call."""
    calls, original = [], getattr(owner, name)

    def recording(*args, **kwargs):
        calls.append((args, original(*args, **kwargs)))
        return calls[-1][1]

    monkeypatch.setattr(owner, name, recording)
    return calls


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
