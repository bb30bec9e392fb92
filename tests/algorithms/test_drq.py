"""The dm-control script's losses, update and environment."""

import copy
import json
import os
import subprocess
import sys
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch.distributions import Normal, TanhTransform, TransformedDistribution

from helpers import ROOT, assert_gradients, drq, learner, logged, register, same_weights, spy, tiny


def log_density(mean, std, actions):
    return TransformedDistribution(Normal(mean, std), TanhTransform()).log_prob(actions).sum(1)


def convolve(critic, obs):
    return critic.encoder.convs(obs.double() / 255).permute(0, 2, 3, 1).flatten(1)


def q_values(critic, obs, actions):
    x = torch.cat([critic.encoder.trunk(convolve(critic, obs)), actions.double()], 1)
    return [head(x)[:, 0] for head in critic.heads]


def policy(agent, obs, noise):
    mean, raw = agent.actor.head(agent.actor.trunk(convolve(agent.critic, obs).detach())).chunk(2, 1)
    std = (-10 + (raw.tanh() + 1) / 2 * 12).exp()
    actions = (mean + std * noise).tanh()
    return actions, log_density(mean, std, actions)


def distinct_learner(**settings):
    """The target differs from the critic, and the policy's noise is large enough to matter."""
    agent, replay = learner(drq, batch_size=4, **settings)
    for parameter in agent.target.parameters():
        parameter.data *= 1 + 0.3 * torch.randn_like(parameter)
    agent.actor.head[-1].bias.data[2:] = 0.5
    return agent, replay


def test_convolutions_start_delta_orthogonal_and_linear_layers_orthogonal():
    agent = learner(drq)[0]
    for layer in [*agent.critic.encoder.convs[::2], agent.actor.head[2], agent.critic.heads[1][0]]:
        weight, gain = layer.weight.detach().clone(), 1
        if weight.dim() == 4:
            assert weight.count_nonzero() == weight[:, :, 1, 1].numel()
            weight, gain = weight[:, :, 1, 1], 2
        torch.testing.assert_close(weight.T @ weight, gain * torch.eye(weight.shape[1]), atol=1e-4, rtol=0)
        assert not layer.bias.any()


def test_squashed_log_density():
    mean, log_std, noise = torch.randn(3, 50, 2).clamp(-1.5, 1)
    actions, log_probs = drq.squashed_sample(mean, log_std, noise)
    exact = (mean.double() + log_std.double().exp() * noise).tanh()
    torch.testing.assert_close(actions, exact.float())
    torch.testing.assert_close(log_probs, log_density(mean.double(), log_std.double().exp(), exact).float())
    assert drq.squashed_sample(100 * mean, log_std, noise)[1].isfinite().all()


@pytest.mark.parametrize(
    "settings", [{"aux": "none"}, {}, {"rqdia_min_q": True, "rqdia_action_fraction": 0.5}], ids=str
)
def test_the_critic_update_follows_the_gradient_of_drq_plus_rqdia(settings, monkeypatch):
    in_pieces = drq.in_pieces
    monkeypatch.setattr(
        drq, "in_pieces", lambda function, batch, _: in_pieces(function, batch, 3)
    )  # unequal ones
    agent, replay = distinct_learner(**settings, aux_coef=3.0)
    reference, samples = copy.deepcopy(agent).double(), spy(monkeypatch, replay, "sample")
    shifts, draws = spy(monkeypatch, drq, "random_shift"), spy(monkeypatch, drq, "squashed_sample")
    _, logs = agent.update_critic(replay)

    slots, ((_, shifted), (_, next_shifted)), noises = samples[0][1], shifts, draws[0][0][2].chunk(2)
    batch = SimpleNamespace(
        **{name: getattr(replay, name)[slots] for name in ("actions", "rewards", "discounts")}
    )
    batch.obs, batch.next_obs = replay.observations(slots), replay.observations(slots + 1)
    assert torch.equal(shifts[0][0][0], batch.obs) and torch.equal(shifts[1][0][0], batch.next_obs)
    target = 0
    for view, noise in zip([batch.next_obs, next_shifted], noises, strict=True):
        actions, log_probs = policy(reference, view, noise)
        value = torch.minimum(*q_values(reference.target, view, actions)) - 0.1 * log_probs
        target = target + (batch.rewards + batch.discounts * value).detach() / 2
    views = [batch.obs, shifted]
    loss = sum(
        ((q - target) ** 2).mean() for view in views for q in q_values(reference.critic, view, batch.actions)
    )
    assert logs["qf_loss"].item() == pytest.approx(loss.item(), rel=1e-4)

    if agent.args.aux == "rqdia":
        actions, aux = batch.actions[: 2 if settings else 4], 0
        for action in actions:
            clean, augmented = (q_values(reference.critic, view, action.expand(4, -1)) for view in views)
            if settings:
                clean, augmented = [torch.minimum(*clean)], [torch.minimum(*augmented)]
            aux += sum(((a - b) ** 2).mean() for a, b in zip(clean, augmented, strict=True)) / len(actions)
        assert logs["aux_loss"].item() == pytest.approx(aux.item(), rel=1e-3)
        loss = loss + 3 * aux
    assert_gradients(agent, reference, loss)


def test_the_actor_and_temperature_follow_their_own_losses(monkeypatch):
    agent, replay = distinct_learner()
    reference, obs, draws = (
        copy.deepcopy(agent).double(),
        replay.observations(replay.sample(4)),
        spy(monkeypatch, drq, "squashed_sample"),
    )
    reference.critic.requires_grad_(False)
    logs = agent.update_actor(obs)
    actions, log_probs = policy(reference, obs, draws[0][0][2])
    actor = (0.1 * log_probs - torch.minimum(*q_values(reference.critic, obs, actions))).mean()
    alpha = (reference.log_alpha.exp() * (2 - log_probs.detach())).mean()
    assert (logs["actor_loss"].item(), logs["alpha_loss"].item()) == pytest.approx(
        (actor.item(), alpha.item()), rel=1e-4
    )
    assert_gradients(agent, reference, actor + alpha)


def test_each_update_moves_only_its_own_parameters_once():
    agent, replay = distinct_learner()
    rates = {"critic": 1e-3, "actor": 1e-3, "log_alpha": 1e-4}
    for update, owners in [
        (lambda: agent.update_critic(replay), {"critic"}),
        (lambda: agent.update_actor(replay.observations(replay.sample(4))), {"actor", "log_alpha"}),
    ]:
        before = copy.deepcopy(agent.state_dict())
        update()
        for name, p in agent.named_parameters():
            owner = name.split(".")[0]
            step = rates[owner] * p.grad / (p.grad.abs() + 1e-8) if owner in owners else 0
            torch.testing.assert_close(p.detach(), before[name] - step, rtol=0, atol=3e-7)
    before = copy.deepcopy(agent.target)
    agent.update_target()
    for part, tau in [("encoder", 0.05), ("heads", 0.01)]:
        sides = (getattr(critic, part).parameters() for critic in (agent.target, before, agent.critic))
        for new, old, online in zip(*sides, strict=True):
            torch.testing.assert_close(new, (1 - tau) * old + tau * online, rtol=0, atol=3e-7)


def test_a_coefficient_of_zero_gives_drq():
    results = []
    for settings in ({"aux_coef": 0.0}, {"aux": "none"}):
        agent, replay = learner(drq, **settings)
        agent.update_critic(replay)
        results.append(agent.state_dict())
    assert same_weights(*results)


def test_no_view_is_encoded_twice_by_the_same_weights(monkeypatch):
    agent, replay = learner(drq, batch_size=4)
    calls = spy(monkeypatch, drq.Encoder, "maps")
    agent.update_critic(replay)
    online, target = agent.critic.encoder, agent.target.encoder
    assert [(module, len(obs)) for (module, obs), _ in calls] == [(online, 8), (target, 8), (online, 8)]


def test_evaluation_takes_the_mean_action():
    agent, replay = distinct_learner()
    obs = replay.observations(replay.sample(4))
    mean = policy(copy.deepcopy(agent).double(), obs, 0)[0].float()
    assert not torch.allclose(agent.act(obs), mean, atol=0.01)
    torch.testing.assert_close(agent.eval().act(obs), mean)


@pytest.fixture
def quick(monkeypatch):
    """Real physics, without the cost of rendering and learning."""
    drq.find_game("cheetah_run")
    monkeypatch.setattr("dm_control.mujoco.Physics.render", lambda *_, **__: np.zeros((84, 84, 3), np.uint8))
    monkeypatch.setattr(drq, "evaluate", lambda *_: {"returns": [0]})
    monkeypatch.setattr(drq.Agent, "update_critic", lambda *_: (None, {}))
    monkeypatch.setattr(drq.Agent, "update_actor", lambda *_: {})


@pytest.mark.parametrize("task, repeat", [("Finger-Spin", 2), ("cheetah_run", 4), ("cartpole_swingup", 8)])
def test_the_budget_counts_control_steps_and_periods_count_agent_steps(
    task, repeat, quick, monkeypatch, tmp_path
):
    control = spy(monkeypatch, drq.Control, "step")
    calls = [spy(monkeypatch, drq.Agent, name) for name in ("update_critic", "update_actor", "update_target")]
    periods = dict(learning_starts=10, policy_frequency=3, target_network_frequency=7, eval_frequency=160)
    drq.train(tiny(drq, env=task, action_repeat=None, total_timesteps=400, run_dir=tmp_path, **periods))
    result, steps = json.loads((tmp_path / "result.json").read_text()), 400 // repeat
    assert len(control) == result["steps"] == 400 and [e["step"] for e in result["evaluations"]] == [
        160,
        320,
        400,
    ]
    assert [len(each) for each in calls] == [steps - 10, steps // 3 - 10 // 3, steps // 7 - 10 // 7]


def test_there_are_evaluations_at_100k_and_500k_whatever_the_frequency(quick, monkeypatch, tmp_path):
    monkeypatch.setattr(gym.wrappers.RepeatAction, "step", lambda *_: (0, 0.0, False, False, {}))
    settings = dict(total_timesteps=501_000, eval_frequency=300_000, action_repeat=1000, learning_starts=500)
    drq.train(tiny(drq, run_dir=tmp_path, **settings))
    evaluations = json.loads((tmp_path / "result.json").read_text())["evaluations"]
    assert [e["step"] for e in evaluations] == [100_000, 300_000, 500_000, 501_000]


def start(task, repeat):
    env = drq.make_env(tiny(drq, env=task, action_repeat=repeat, total_timesteps=1000))
    env.reset(seed=7)
    return env


def test_an_episode_equals_the_suites_and_ends_by_a_time_limit():
    env = start("cartpole_swingup", 200)
    from dm_control import suite

    raw = suite.load("cartpole", "swingup", task_kwargs={"random": 7})
    raw.reset()
    frames = [raw.physics.render(84, 84, 0)] * 3
    for action in [0.5, -1, 0.25, 1, 0]:
        obs, reward, terminated, truncated, _ = env.step(np.array([action]))
        outcomes = [raw.step([action]) for _ in range(200)]
        frames.append(raw.physics.render(84, 84, 0))
        assert reward == pytest.approx(sum(o.reward for o in outcomes)) and truncated == outcomes[-1].last()
        assert np.array_equal(obs.transpose(1, 2, 0), np.concatenate(frames[-3:], axis=2)) and not terminated
    assert truncated


def test_training_keeps_the_bootstrap_at_the_time_limit(quick, monkeypatch, tmp_path):
    added = spy(monkeypatch, drq.Replay, "add")
    drq.train(tiny(drq, run_dir=tmp_path))
    replay = added[0][0][0]
    assert replay.drawable[:18].tolist() == [True] * 10 + [False] + [True] * 6 + [False]
    assert (replay.discounts[replay.drawable] == 0.99).all()
    assert logged(tmp_path)["charts/episodic_length"] == [(1000, 1000)]


@pytest.mark.parametrize("task", ["quadruped_walk", "lqr_lqr_2_1"])
def test_actions_reach_the_bounds_of_other_tasks(task):
    env = start(task, 500)
    sim, (size,) = env.unwrapped.sim, env.action_space.shape
    assert not any(env.step(np.ones(size))[2:4])
    np.testing.assert_allclose(
        sim.physics.control(), np.minimum(sim.action_spec().maximum, 1.1 - 0.1 * ("lqr" in task))
    )
    obs, _, _, truncated, _ = env.step(np.zeros(size))
    assert truncated and obs.std() > 0


def test_unstable_physics_ends_its_episode_and_the_run_goes_on(quick, monkeypatch, tmp_path, capsys):
    step, count = drq.Control.step, iter(range(10**6))

    def exploding(env, action):
        if next(count) == 250:
            env.sim.physics.data.qvel[:] = 1e30
        return step(env, action)

    monkeypatch.setattr(drq.Control, "step", exploding)
    drq.train(tiny(drq, env="cartpole_swingup", run_dir=tmp_path))
    assert "an episode ends early" in capsys.readouterr().out
    assert logged(tmp_path)["charts/episodic_length"] == [(300, 300), (1300, 1000)]


def test_an_unstable_start_is_drawn_again(monkeypatch):
    env = start("cartpole_swingup", 8)
    task, starts = env.unwrapped.sim.task, iter([True, False])
    initialize = task.initialize_episode

    def exploding(physics):
        initialize(physics)
        if next(starts):
            physics.data.qvel[:] = 1e30
            physics.step()

    monkeypatch.setattr(task, "initialize_episode", exploding)
    env.reset()
    assert not list(starts) and not any(env.step(np.zeros(1))[2:4])


@pytest.mark.skipif(sys.platform != "linux", reason="about headless Linux")
@pytest.mark.parametrize("backend", [None, "glfw", "nonsense"])
def test_without_a_display_it_renders_or_names_the_remedy(backend):
    environment = {
        k: v
        for k, v in os.environ.items()
        if k not in ("MUJOCO_GL", "PYOPENGL_PLATFORM") and "DISPLAY" not in k
    }
    environment |= {"MUJOCO_GL": backend} if backend else {}
    code = "import rqdia_drq_dmc as s; print(s.make_env(s.Args()).reset()[0].std())"
    command = [drq.__file__] if backend else ["-c", code]
    done = subprocess.run(
        [sys.executable, *command], cwd=ROOT, env=environment, capture_output=True, text=True
    )
    assert "Traceback" not in done.stderr
    if backend:
        assert done.returncode == 1 and "apt install libegl1" in done.stderr
    else:
        assert float(done.stdout) > 10


def test_triton_is_loaded_before_opengl(tmp_path):
    """CUDA builds of torch come with triton. In the other order, it and Mesa crash the process."""
    (tmp_path / "triton.py").write_text(
        "import os, sys; print('mujoco' in sys.modules, flush=True); os._exit(0)"
    )
    code = (
        f"import sys; sys.path.insert(0, {str(tmp_path)!r}); import rqdia_drq_dmc as s; s.make_env(s.Args())"
    )
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "False\n")


def test_it_learns_to_act_on_what_it_sees(tmp_path):
    class Bandit(gym.Env):
        """One step. The reward is the action less 5 if the frame's top is lit, and minus that if not."""

        observation_space, action_space = gym.spaces.Box(0, 255, (2, 2), np.uint8), gym.spaces.Box(4, 6, (1,))

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.sign = int(self.np_random.choice([-1, 1]))
            self.obs = np.uint8([[255, 255], [0, 0]])[:: self.sign]
            return self.obs, {}

        def step(self, action):
            return self.obs, self.sign * (action.item() - 5), True, False, {}

    settings = dict(
        total_timesteps=120, action_repeat=None, learning_starts=50, batch_size=8, eval_episodes=20
    )
    score = drq.train(tiny(drq, env=register("BoxBandit-v0", Bandit), run_dir=tmp_path, **settings))
    assert score > 0.6  # a blind policy gets about 0
