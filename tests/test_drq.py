"""The dm-control script's losses, update and environment."""

import copy
import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from helpers import ROOT, assert_gradients, drq, learner, same_weights, spy, tiny
from torch.distributions import Normal, TanhTransform, TransformedDistribution


def log_density(mean, std, actions):
    return TransformedDistribution(Normal(mean, std), TanhTransform()).log_prob(actions).sum(1)


def convolve(critic, obs):
    return critic.encoder[0].layers(obs.double() / 255).permute(0, 2, 3, 1).flatten(1)


def q_values(critic, obs, actions):
    x = torch.cat([critic.encoder[1](convolve(critic, obs)), actions.double()], 1)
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
    monkeypatch.setattr(drq, "CPU_IMAGES", 3)  # unequal pieces
    monkeypatch.setattr(drq, "CPU_STATES", 3)
    agent, replay = distinct_learner(**settings, aux_coef=3.0)
    reference, samples = copy.deepcopy(agent).double(), spy(monkeypatch, replay, "sample")
    shifts, draws = spy(monkeypatch, drq, "random_shift"), spy(monkeypatch, drq, "squashed_sample")
    _, logs = agent.update_critic(replay)

    batch, ((_, shifted), (_, next_shifted)), noises = samples[0][1], shifts, draws[0][0][2].chunk(2)
    assert torch.equal(shifts[0][0][0], batch.obs) and torch.equal(shifts[1][0][0], batch.next_obs)
    target = 0
    for view, noise in zip([batch.next_obs, next_shifted], noises, strict=True):
        actions, log_probs = policy(reference, view, noise)
        value = torch.minimum(*q_values(reference.target, view, actions)) - 0.1 * log_probs
        target = target + (batch.rewards + batch.discounts * value).detach() / 2
    views = [batch.obs, shifted]
    loss = sum(((q - target) ** 2).mean() for view in views for q in q_values(reference.critic, view, batch.actions))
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
    reference, obs, draws = copy.deepcopy(agent).double(), replay.sample().obs, spy(monkeypatch, drq, "squashed_sample")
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
        (lambda: agent.update_actor(replay.sample().obs), {"actor", "log_alpha"}),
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
    calls = spy(monkeypatch, drq.Convolutions, "forward")
    agent.update_critic(replay)
    online, target = agent.critic.encoder[0], agent.target.encoder[0]
    assert [(module, len(obs)) for (module, obs), _ in calls] == [(online, 8), (target, 8), (online, 8)]


def test_evaluation_takes_the_mean_action():
    agent, replay = distinct_learner()
    obs = replay.sample().obs
    mean = policy(copy.deepcopy(agent).double(), obs, 0)[0].float()
    assert not torch.allclose(agent.act(obs), mean, atol=0.01)
    torch.testing.assert_close(agent.eval().act(obs), mean)


@pytest.fixture
def quick(monkeypatch):
    """Real physics, without the cost of rendering and learning."""
    monkeypatch.setattr(drq.Env, "render", lambda self: np.zeros((3, 84, 84), np.uint8))
    monkeypatch.setattr(drq, "evaluate", lambda *_: {"returns": [0]})
    monkeypatch.setattr(drq.Agent, "update_critic", lambda *_: (None, {}))
    monkeypatch.setattr(drq.Agent, "update_actor", lambda *_: {})


@pytest.mark.parametrize("task, repeat", [("Finger-Spin", 2), ("cheetah_run", 4), ("cartpole_swingup", 8)])
def test_the_budget_counts_control_steps_and_periods_count_agent_steps(task, repeat, quick, monkeypatch, tmp_path):
    drq.import_suite()
    from dm_control.rl.control import Environment

    control = spy(monkeypatch, Environment, "step")
    calls = [spy(monkeypatch, drq.Agent, name) for name in ("update_critic", "update_actor", "update_target")]
    periods = dict(learning_starts=10, policy_frequency=3, target_network_frequency=7, eval_frequency=160)
    drq.train(tiny(drq, env=task, action_repeat=None, total_timesteps=400, run_dir=tmp_path, **periods))
    result, steps = json.loads((tmp_path / "result.json").read_text()), 400 // repeat
    assert len(control) == result["steps"] == 400 and [e["step"] for e in result["evaluations"]] == [160, 320, 400]
    assert [len(each) for each in calls] == [steps - 10, steps // 3 - 10 // 3, steps // 7 - 10 // 7]


def test_there_are_evaluations_at_100k_and_500k_whatever_the_frequency(quick, monkeypatch, tmp_path):
    monkeypatch.setattr(drq.Env, "simulate", lambda self, action: self.actions.append(action) or (0.0, False))
    settings = dict(total_timesteps=501_000, eval_frequency=300_000, action_repeat=1000, learning_starts=999)
    drq.train(tiny(drq, run_dir=tmp_path, **settings))
    evaluations = json.loads((tmp_path / "result.json").read_text())["evaluations"]
    assert [e["step"] for e in evaluations] == [100_000, 300_000, 500_000, 501_000]


def test_an_episode_equals_the_suites_and_its_time_limit_keeps_the_bootstrap():
    args = tiny(drq, env="cartpole_swingup", action_repeat=200)
    env, replay = drq.Env(args, "train"), drq.Replay(args, 1, torch.device("cpu"))
    raw = drq.import_suite().load("cartpole", "swingup", task_kwargs={"random": drq.make_seeds(1, "train 0", 1)[0]})
    raw.reset()
    frames = [raw.physics.render(84, 84, 0)] * 3
    for action in [0.5, -1, 0.25, 1, 0]:
        step = env.step(np.float32([action]))
        outcomes = [raw.step([action]) for _ in range(200)]
        frames.append(raw.physics.render(84, 84, 0))
        assert step.reward == pytest.approx(sum(o.reward for o in outcomes)) and step.last == outcomes[-1].last()
        assert np.array_equal(step.next_obs.transpose(1, 2, 0), np.concatenate(frames[-3:], axis=2))
        replay.add(step)
    assert step.last and replay.discounts[4] == 0.99
    assert np.array_equal(replay.observations(replay.stacks[4, 1])[0], step.next_obs)


@pytest.mark.parametrize("task", ["quadruped_walk", "lqr_lqr_2_1"])
def test_actions_reach_the_bounds_of_other_tasks(task):
    env = drq.Env(tiny(drq, env=task, action_repeat=500), "train")
    first = env.step(np.ones(env.action_dim, np.float32))
    np.testing.assert_allclose(
        env.sim.physics.control(), np.minimum(env.sim.action_spec().maximum, 1.1 - 0.1 * ("lqr" in task))
    )
    assert not first.last and env.step(np.zeros(env.action_dim, np.float32)).last and env.obs.std() > 0


@pytest.mark.skipif(sys.platform != "linux", reason="about headless Linux")
@pytest.mark.parametrize("backend", [None, "glfw", "nonsense"])
def test_without_a_display_it_renders_or_names_the_remedy(backend):
    environment = {
        k: v for k, v in os.environ.items() if k not in ("MUJOCO_GL", "PYOPENGL_PLATFORM") and "DISPLAY" not in k
    }
    code = "import rqdia_drq_dmc as s; print(s.Env(s.Args(), 'train').obs.std())"
    environment |= {"MUJOCO_GL": backend} if backend else {}
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert "Traceback" not in done.stderr
    if backend:
        assert done.returncode == 1 and "apt install libegl1" in done.stderr
    else:
        assert float(done.stdout) > 10


def test_triton_is_loaded_before_opengl(tmp_path):
    """CUDA builds of torch come with triton. In the other order, it and Mesa crash the process."""
    (tmp_path / "triton.py").write_text("import sys; print('mujoco' in sys.modules)")
    code = f"import rqdia_drq_dmc as s, sys; sys.path.insert(0, {str(tmp_path)!r}); s.import_suite()"
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "False\n")


def test_it_learns_to_act_on_what_it_sees(monkeypatch, tmp_path):
    class Bandit:
        """Episodes of one step. The reward is the action if the frame's top is lit, and minus the action if not."""

        action_dim, episode, actions = 1, 0, [0]

        def __init__(self, *_):
            self.rng = np.random.default_rng(0)
            self.reset(0)

        def reset(self, _):
            self.sign, self.obs = int(self.rng.choice([-1, 1])), np.zeros((9, 84, 84), np.uint8)
            self.obs[:, :: self.sign][:, :42] = 255

        def step(self, action):
            self.score = self.sign * action.item()
            return drq.Step(self.obs, action, self.score, self.obs, True, True)

        def state_dict(self):
            return {}

    monkeypatch.setattr(drq, "Env", Bandit)
    settings = dict(total_timesteps=120, action_repeat=1, learning_starts=50, batch_size=8, eval_episodes=20)
    assert drq.train(tiny(drq, run_dir=tmp_path, **settings)) > 0.6  # a blind policy gets about 0
