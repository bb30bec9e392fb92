"""CUDA graphs: what a CPU can show about capturing each step, and what only a GPU can. Needs no simulator."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
from helpers import CPU, TINY, adat, add_random_steps, der, drq, images, learner, name_of, ppo, tiny, weights_in
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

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
each_case = pytest.mark.parametrize("script, settings", CASES, ids=[f"{s.SCRIPT}-{list(x)}" for s, x in CASES])
each_script = pytest.mark.parametrize("script", [ppo, adat, der, drq], ids=name_of)


def optimizers(agent):
    return {name: value for name, value in vars(agent).items() if name.endswith("optimizer")}


def stages(script, agent, storage):
    """What `train` captures: (function, a maker of its inputs)."""
    shape = {ppo: (2, 6, 64, 64), drq: (2, 9, 84, 84)}.get(script, (1, 4, 84, 84))
    act = (agent.act, lambda: [images(*shape)])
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


@each_case
def test_no_step_needs_a_value_on_the_host(script, settings):
    """The meta device has shapes and no values, so any .item(), branch on a tensor or boolean mask fails."""
    meta, args = torch.device("meta"), tiny(script, **settings)
    if script is ppo:
        agent, storage = ppo.Agent(args, meta), ppo.Rollout(8, 2, meta)
    else:
        agent, storage = script.Agent(args, 2, meta), script.Replay(args, *[2] * (script is drq), meta)
    for optimizer in optimizers(agent).values():
        optimizer.param_groups[0]["fused"] = False  # meta has no fused Adam
    for function, make in stages(script, agent, storage):
        outputs = tree_leaves(function(*[x.to(meta) for x in make()]))
        assert outputs and all(output.is_meta and not output.requires_grad for output in outputs)


class Recorder(TorchDispatchMode):
    """Each operation with its shapes and scalars, and the addresses of the tensors that were there before."""

    def __init__(self, inputs):
        super().__init__()
        self.operations, self.outside, self.made = [], [], list(inputs)

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        if not str(operation).startswith("profiler"):
            self.operations.append((operation, tree_map_only(torch.Tensor, lambda x: x.shape, (args, kwargs))))
            inside = {x.untyped_storage().data_ptr() for x in self.made}
            given = [x.untyped_storage().data_ptr() for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)]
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


@pytest.fixture
def exact():
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        torch.set_float32_matmul_precision("highest")
        yield


@pytest.mark.gpu
@each_case
def test_replays_agree_with_eager_calls_as_everything_changes(script, settings, exact):
    """Between calls the weights, beta, the inputs and the size of replay change; noise and offsets are redrawn."""
    histories = []
    for cudagraphs in (False, True):
        agent, storage = learner(script, GPU, **settings, cudagraphs=cudagraphs, learning_rate=1e-5)
        graphed = partial(script.graphed, agent.args, GPU)
        calls = [(graphed(fn, *optimizers(agent).values()), make) for fn, make in stages(script, agent, storage)]
        histories.append([])
        for seed in range(8):
            grow(script, storage, seed)
            with torch.no_grad():
                for parameter in agent.parameters():
                    parameter *= 1.02
                    parameter += 0.002 * parameter.requires_grad  # so that keys have something to follow
            before = copy.deepcopy(agent.state_dict())
            for function, make in calls:
                histories[-1].append(copy.deepcopy(function(*[x.to(GPU) for x in make()])))
            # A step is smaller than the tolerance below, so look at it on its own.
            moved = {name for name, value in agent.state_dict().items() if not torch.equal(value, before[name])}
            assert moved == {name for name in before if not name.startswith("target")}
        histories[-1].append([agent.state_dict(), getattr(storage, "priorities", 0)])
    torch.testing.assert_close(*histories, rtol=2e-3, atol=2e-4)


@pytest.mark.gpu
def test_each_replay_draws_new_noise_and_offsets_and_sees_beta_and_new_steps():
    agent, replay = learner(adat, GPU, cudagraphs=True, n_step=1, batch_size=32)
    graphed, obs = partial(adat.graphed, agent.args, GPU), images(8, 4, 84, 84).to(GPU)
    act, sample = graphed(agent.act), graphed(replay.sample)
    augmentations = [graphed(adat.random_translate), graphed(der.random_shift)]
    replay.priorities[:6] = 4
    for _ in range(4):
        act(obs), sample(torch.ones((), device=GPU)), [augment(obs) for augment in augmentations]
    noise = agent.online.value[0].noise_in.clone()
    act(obs)
    assert not torch.equal(noise, agent.online.value[0].noise_in)
    assert not any(torch.equal(augment(obs).clone(), augment(obs)) for augment in augmentations)
    assert sample(torch.full((), 0.5, device=GPU))[1].weights.min().item() == pytest.approx(0.5)
    add_random_steps(adat, replay, 10)
    assert sample(torch.ones((), device=GPU))[0].max() >= 12


@pytest.mark.gpu
@each_script
def test_a_checkpoint_moves_between_gpu_and_cpu(script, tmp_path):
    previous = None
    for device in (GPU, CPU, GPU):
        agent, storage = learner(script, device, run_dir=tmp_path, cudagraphs=True)
        parts = {"agent": agent} | optimizers(agent) | ({} if script is ppo else {"replay": storage})
        with script.open_run(agent.args, device, parts) as run:
            if previous:
                torch.testing.assert_close(agent.state_dict(), previous, rtol=0, atol=0, check_device=False)
            for function, make in stages(script, agent, storage):
                function = script.graphed(agent.args, device, function, *optimizers(agent).values())
                for _ in range(5):
                    function(*[x.to(device) for x in make()])
            run.save(run.state())
        previous = agent.state_dict()
        saved = torch.load(tmp_path / "checkpoint.pt", weights_only=True)
        assert all(x.is_cpu for x in tree_leaves(saved) if torch.is_tensor(x))
    assert all(state["step"] == 15 for each in optimizers(agent).values() for state in each.state.values())


@pytest.mark.gpu
@each_script
def test_a_whole_run_with_graphs_and_an_evaluation_between_replays(script, monkeypatch, tmp_path):
    """`train` itself, with its TF32 and its wiring, on a stand-in for the simulator."""

    class Noise:
        action_set, action_dim, episode, score, actions = range(3), 2, 0, 0.0, ()

        def __init__(self, *_):
            self.rng, self.steps = np.random.default_rng(0), 0
            self.reset(0)

        def reset(self, _):
            shape = {ppo: (6, 64, 64), drq: (9, 84, 84)}.get(script, (4, 84, 84))
            self.obs = self.rng.integers(256, size=shape, dtype=np.uint8)

        def step(self, action):
            obs, self.steps = self.obs, self.steps + 1
            self.reset(0)
            last = self.steps % 10 == 0
            return (
                (1.0, (1.0, 10) if last else None)
                if script is ppo
                else script.Step(obs, action, 1.0, self.obs, last, last)
            )

        def state_dict(self):
            return {}

    def evaluate(agent, args):
        agent.eval().act(script.observe([Noise()] if script is ppo else Noise(), agent.device))
        agent.train()
        return {"returns": [0.0]}

    for name, value in {"Env": Noise, "find_env": str, "evaluate": evaluate}.items():
        monkeypatch.setattr(script, name, value)
    starts, steps = learner(script)[0].state_dict(), []
    for cudagraphs in (False, True):
        folder, period = tmp_path / str(cudagraphs), TINY[script]["total_timesteps"] // 3
        script.train(tiny(script, cuda=True, cudagraphs=cudagraphs, eval_frequency=period, run_dir=folder))
        steps.append(torch.cat([(value - starts[name]).flatten() for name, value in weights_in(folder).items()]))
    assert steps[0].any() and (steps[0] - steps[1]).norm() < 0.2 * steps[0].norm()
