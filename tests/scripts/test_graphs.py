"""The GPU path, with no simulator. Each test runs on a stand-in, and on a real GPU if there is one."""

import copy
import itertools
from contextlib import nullcontext
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from tensordict.nn import CudaGraphModule
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import stand_in_gpu
from helpers import (
    OBS_SHAPE,
    adat,
    add_random_steps,
    der,
    drq,
    images,
    learner,
    name_of,
    ppo,
    register,
    result_in,
    saved_step,
    stop_at,
    tiny,
    weights_in,
)

pytestmark = pytest.mark.filterwarnings("ignore:This instance was constructed with capturable")
GPU = torch.device("cuda")
CASES = [
    (ppo, {}),
    (der, {}),
    (der, {"augmentation": "shift-intensity", "rqdia_target": "q"}),
    (adat, {}),
    (adat, {"aux": "curl", "unbiased_sampling": False, "translate_rl": True}),
    (drq, {}),
    (drq, {"rqdia_min_q": True, "rqdia_action_fraction": 0.5}),
]
each_case = pytest.mark.parametrize(
    "script, settings", CASES, ids=[f"{s.SCRIPT}-{list(x)}" for s, x in CASES]
)
each_script = pytest.mark.parametrize("script", [ppo, adat, der, drq], ids=name_of)


def stages(script, agent, storage):
    """What `train` captures: (function, a maker of its inputs)."""
    act = (agent.act, lambda: [images(2, *OBS_SHAPE[script])])
    if script is ppo:
        return [act, (partial(agent.update, storage), lambda: [torch.randperm(16)[:8]])]
    if script is drq:
        return [act, (partial(agent.update_critic, storage), list), (agent.update_actor, act[1])]
    return [act, (partial(agent.update, storage), lambda: [torch.rand(())])]


def grow(script, storage, seed):
    if script is ppo:
        storage.advantages.copy_(torch.randn(8, 2, generator=torch.Generator().manual_seed(seed)))
    else:
        add_random_steps(script, storage, 2, seed)


class Recorder(TorchDispatchMode):
    """Each operation with its shapes and scalars, and the addresses of the tensors that were there before."""

    def __init__(self, inputs):
        super().__init__()
        self.operations, self.outside, self.made = [], [], list(inputs)

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        if not str(operation).startswith("profiler"):
            self.operations.append(
                (operation, tree_map_only(torch.Tensor, lambda x: x.shape, (args, kwargs)))
            )
            inside = {x.untyped_storage().data_ptr() for x in self.made}
            given = [
                x.untyped_storage().data_ptr() for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)
            ]
            self.outside += [address for address in given if address not in inside]
            new = [x for x in tree_leaves(result) if torch.is_tensor(x)]
            self.made += [x for x in new if x.untyped_storage().data_ptr() not in given]
        return result


@each_case
def test_every_call_is_the_same_operations_on_the_same_memory(script, settings):
    agent, storage = learner(script, **settings)
    records = []
    for seed in range(3):
        grow(script, storage, seed)
        records.append([])
        for function, make in stages(script, agent, storage):
            inputs = make()
            with Recorder(inputs) as recorder:
                function(*inputs)
            records[-1].append((recorder.operations, recorder.outside))
            waits = {str(operation) for operation, _ in recorder.operations}
            assert not waits & {"aten._local_scalar_dense.default", "aten.lift_fresh.default"}
    assert records[1] == records[2] and all(operations and outside for operations, outside in records[2])


@pytest.fixture(params=["stand-in", pytest.param("real", marks=pytest.mark.gpu)])
def gpu(request):
    """The tolerance that the device needs: a real GPU's sums come in no fixed order."""
    real = request.param == "real"
    exact = torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False)
    with exact if real else stand_in_gpu.stand_in_gpu():
        yield 2e-4 * real


def graphed(function, cudagraphs=True):
    return CudaGraphModule(function, warmup=3) if cudagraphs else function


@each_case
def test_replays_agree_with_eager_calls_as_everything_changes(script, settings, gpu):
    """Between calls the weights, beta, inputs and replay's size change; noise and offsets are redrawn."""
    histories = []
    for cudagraphs in (False, True):
        agent, storage = learner(script, GPU, **settings, cudagraphs=cudagraphs, learning_rate=1e-5)
        calls = [(graphed(fn, cudagraphs), make) for fn, make in stages(script, agent, storage)]
        histories.append([])
        for seed in range(5):
            grow(script, storage, seed)
            with torch.no_grad():
                for parameter in agent.parameters():
                    parameter *= 1.02
                    parameter += 0.002 * parameter.requires_grad  # so that keys have something to follow
            before = copy.deepcopy(agent.state_dict())
            for function, make in calls:
                histories[-1].append(function(*[x.to(GPU) for x in make()]))
            # A step is smaller than the tolerance below, so look at it on its own.
            moved = {
                name for name, value in agent.state_dict().items() if not torch.equal(value, before[name])
            }
            assert moved == {name for name in before if not name.startswith("target")}
        histories[-1].append([agent.state_dict(), getattr(storage, "priorities", 0)])
    torch.testing.assert_close(*histories, rtol=10 * gpu, atol=gpu)


def test_each_replay_draws_new_noise_and_offsets_and_sees_beta_and_new_steps(gpu):
    agent, replay = learner(adat, GPU, cudagraphs=True, n_step=1)
    obs = images(8, 4, 84, 84).to(GPU)
    act, sample = graphed(agent.act), graphed(partial(replay.sample, 32))
    augmentations = [graphed(adat.random_translate), graphed(der.random_shift)]
    replay.priorities[:6] = 4
    for _ in range(4):
        act(obs), sample(torch.ones((), device=GPU)), [augment(obs) for augment in augmentations]
    noise = agent.online.value[0].noise_in.clone()
    act(obs)
    assert not torch.equal(noise, agent.online.value[0].noise_in)
    assert not any(torch.equal(augment(obs).clone(), augment(obs)) for augment in augmentations)
    assert sample(torch.full((), 0.5, device=GPU))[1].min().item() == pytest.approx(0.5)
    add_random_steps(adat, replay, 10)
    assert sample(torch.ones((), device=GPU))[0].max() >= 12


class Noise(gym.Env):
    """Random frames, and episodes of 4 steps that end by a time limit."""

    observation_space = gym.spaces.Box(0, 255, (12, 12), np.uint8)

    def __init__(self, action_space):
        self.action_space = action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = 5
        return self.step(0)[0], {}

    def step(self, action):
        self.left -= 1
        return (
            self.np_random.integers(256, size=(12, 12), dtype=np.uint8),
            float(np.sum(action)) / 2,
            False,
            not self.left,
            {},
        )


SIZES = {
    ppo: dict(num_steps=4, num_minibatches=4, total_timesteps=24, eval_frequency=8),
    drq: dict(
        total_timesteps=16, action_repeat=None, learning_starts=2, eval_frequency=7, policy_frequency=1
    ),
    der: dict(total_timesteps=16, learning_starts=3, batch_size=2, eval_frequency=7),
}


@pytest.fixture
def train(monkeypatch, tmp_path):
    def run(script, name, stop=None, **settings):
        actions = gym.spaces.Box(-1, 1, (2,)) if script is drq else gym.spaces.Discrete(3)
        settings = (
            {"env": register("Noise-v0", lambda: Noise(actions)), "cuda": True}
            | SIZES.get(script, SIZES[der])
            | settings
        )
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt) if stop else nullcontext():
            stop_at(patch, script, stop or 10**9)
            patch.setattr(script, "find_game", lambda _: None)  # which would need the simulator
            script.train(tiny(script, **settings, run_dir=tmp_path / name))
        return tmp_path / name

    return run


@each_script
def test_graphs_and_a_stop_change_nothing_in_a_whole_run(script, gpu, train):
    if script is ppo:  # whose episodes begin anew after a stop
        train(script, "eager", stop=8)
    eager = train(script, "eager")
    train(script, "graphs", stop=8, cudagraphs=True)
    stand_in_gpu.counts.clear()
    graphs = train(script, "graphs", cudagraphs=True)
    assert result_in(graphs)["device"] == "cuda" and (gpu or stand_in_gpu.counts["replays"] > 8)
    ours, theirs = (
        torch.cat([w.flatten() for w in weights_in(folder).values()]) for folder in (graphs, eager)
    )
    assert (ours - theirs).abs().mean() <= gpu / 10


@each_script
def test_a_run_moves_from_an_eager_gpu_to_the_cpu_and_on_to_graphs(script, gpu, train):
    first, second = (8, 16) if script is ppo else (8, 12)
    folder = train(script, "run", stop=first)
    saved = torch.load(folder / "checkpoint.pt", "cpu", weights_only=True)
    assert saved_step(train(script, "run", stop=second, cuda=False)) == second
    later = torch.load(folder / "checkpoint.pt", weights_only=True)["parts"]
    for name in (name for name in later if name.endswith("optimizer")):
        steps = [parts[name]["state"][0]["step"] for parts in (saved["parts"], later)]
        assert steps[1] - steps[0] == 4 and steps[0] > 0
    assert result_in(train(script, "run", cudagraphs=True))["device"] == "cuda"
    assert all(weight.is_cpu for weight in weights_in(folder).values())


@pytest.mark.parametrize("script", [adat, der, drq], ids=name_of)
def test_storing_never_waits_and_a_step_waits_for_its_frame_and_its_action(script, train, monkeypatch):
    def waits():
        return stand_in_gpu.counts["host to device"] + stand_in_gpu.counts["device to host"]

    def counting(method, record):
        def call(*args, **kwargs):
            before, result = waits(), method(*args, **kwargs)
            record.append((before, waits()))
            return result

        return call

    adds = []
    monkeypatch.setattr(script.Replay, "add", counting(script.Replay.add, adds))
    with stand_in_gpu.stand_in_gpu():
        train(script, "run", total_timesteps=8, eval_frequency=99)
    assert all(before == after for before, after in adds)
    assert np.diff([before for before, _ in adds]).tolist() == [2, 2, 2, 3, 2, 2, 2]  # and for a first frame


@pytest.mark.parametrize("script, update", [(der, "update"), (drq, "update_critic")], ids=name_of)
def test_the_simulator_steps_before_the_host_waits_for_the_update(script, update, train, monkeypatch):
    events, step, original = [], Noise.step, getattr(script.Agent, update)

    def note(name, result):
        events.append((name, stand_in_gpu.counts["host to device"] + stand_in_gpu.counts["device to host"]))
        return result

    monkeypatch.setattr(Noise, "step", lambda *a: note("step", step(*a)))
    monkeypatch.setattr(script.Agent, update, lambda *a: note("update", original(*a)))
    with stand_in_gpu.stand_in_gpu():
        train(script, "run", total_timesteps=8, eval_frequency=99)
    pairs = [(one, other) for one, other in itertools.pairwise(events) if one[0] == "update"]
    assert len(pairs) > 3 and all(other == ("step", one[1]) for one, other in pairs)


def test_a_step_of_ppo_waits_for_its_frames_actions_rewards_and_ends(train, monkeypatch):
    waits, step = [], gym.vector.SyncVectorEnv.step

    def counting(*arguments):
        waits.append(stand_in_gpu.counts["host to device"] + stand_in_gpu.counts["device to host"])
        return step(*arguments)

    monkeypatch.setattr(gym.vector.SyncVectorEnv, "step", counting)
    with stand_in_gpu.stand_in_gpu():
        train(ppo, "run", total_timesteps=8)
    assert np.diff(waits[:4]).tolist() == [4, 4, 4]
