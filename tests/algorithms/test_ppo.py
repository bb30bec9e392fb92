"""The Procgen script's losses, update and environment."""

import copy
import json
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from helpers import CPU, assert_gradients, learner, logged, needs_procgen, ppo, register, spy, tiny


@given(st.integers(1, 8), st.sampled_from([0, 0.9, 1]), st.sampled_from([0, 0.7, 1]))
def test_gae_is_the_discounted_sum_of_td_errors_within_an_episode(steps, gamma, lam):
    rewards, values, dones = torch.randn(steps, 3), torch.randn(steps + 1, 3), torch.rand(steps, 3) < 0.3
    r, v, expected = rewards.double().numpy(), values.double().numpy(), np.zeros((steps, 3))
    for start, n in np.ndindex(steps, 3):
        for t in range(start, steps):
            delta = r[t, n] + (0 if dones[t, n] else gamma * v[t + 1, n]) - v[t, n]
            expected[start, n] += (gamma * lam) ** (t - start) * delta
            if dones[t, n]:
                break
    np.testing.assert_allclose(
        ppo.compute_gae(rewards, values[:-1], dones, values[-1], gamma, lam), expected, atol=1e-5
    )


def test_the_update_follows_the_gradient_of_ppo_plus_adat(monkeypatch):
    monkeypatch.setattr(ppo, "CPU_CHUNK", 5)  # unequal chunks
    agent, rollout = learner(
        ppo, aux_coef=0.7, aux_batch_size=6, vf_coef=0.3, ent_coef=0.2, max_grad_norm=1e9
    )
    rollout.log_probs += 0.3 * torch.randn(8, 2)  # so that both clips bite
    rollout.values += 0.3 * torch.randn(8, 2)
    reference, samples = copy.deepcopy(agent).double(), torch.randperm(16)[:12].tolist()
    translations = spy(monkeypatch, agent.contrast, "augment")
    logs = agent.update(rollout, torch.tensor(samples))

    def encode(encoder, pixels):
        return encoder.linear(encoder.convs(pixels.double() / 255).relu().flatten(1))

    old = {name: value.flatten(0, 1) for name, value in vars(rollout).items()}
    advantages = old["advantages"][samples].double()
    terms, clipped = [], 0
    for i, advantage in zip(samples, (advantages - advantages.mean()) / advantages.std(), strict=True):
        canvas, (y, x) = torch.zeros(1, 6, 72, 72), old["offsets"][i]
        canvas[0, :, y : y + 64, x : x + 64] = old["obs"][i]
        hidden = reference.hidden(encode(reference.encoder, canvas))[0].relu()
        probs, value = reference.policy(hidden).softmax(0), reference.critic(hidden)[0]
        ratio, before = probs[old["actions"][i]] / old["log_probs"][i].exp(), old["values"][i].double()
        target = before + old["advantages"][i]
        gain = advantage * (min(ratio, 1.2) if advantage > 0 else max(ratio, 0.8))
        error = max((value - target) ** 2, (min(max(value, before - 0.2), before + 0.2) - target) ** 2) / 2
        terms.append(torch.stack([-gain, error, -(probs * probs.log()).sum()]))
        clipped += abs(ratio.item() - 1) > 0.2
    policy, value, entropy = torch.stack(terms).mean(0)

    ((query_input,), query_view), ((key_input,), key_view) = translations[-2:]
    assert torch.equal(query_input, old["obs"][samples[:6]]) and torch.equal(key_input, query_input)
    assert not torch.equal(query_view, key_view)
    keys = encode(reference.contrast.key_encoder, key_view)
    p = (encode(reference.encoder, query_view) @ reference.contrast.W @ keys.T).sigmoid()
    actions = old["actions"][samples[:6]]
    aux = -torch.where(actions[:, None] == actions, p, 1 - p).log().mean()

    assert 0 < clipped < 12 and logs["clipfrac"].item() == pytest.approx(clipped / 12)
    for name, expected in {
        "policy_loss": policy,
        "value_loss": value,
        "entropy": entropy,
        "aux_loss": aux,
    }.items():
        assert logs[name].item() == pytest.approx(expected.item(), rel=1e-4), name
    assert_gradients(agent, reference, policy + 0.3 * value - 0.2 * entropy + 0.7 * aux)


def test_the_step_is_one_clipped_adam_step_and_keys_follow_by_momentum():
    agent, rollout = learner(ppo, key_tau=0.25, max_grad_norm=1e-3)
    before = copy.deepcopy(agent)
    assert agent.update(rollout, torch.arange(16))["grad_norm"] > 1e-2
    assert torch.cat([p.grad.flatten() for p in agent.trained]).norm().item() == pytest.approx(1e-3, rel=1e-3)
    for new, old in zip(agent.trained, before.trained, strict=True):
        torch.testing.assert_close(new, old - 5e-4 * new.grad / (new.grad.abs() + 1.5e-5), rtol=0, atol=1e-7)
    for name, key in agent.contrast.key_encoder.named_parameters():
        assert key.grad is None
        expected = 0.75 * before.encoder.get_parameter(name) + 0.25 * agent.encoder.get_parameter(name)
        torch.testing.assert_close(key, expected, rtol=0, atol=1e-7)


def test_a_coefficient_of_zero_gives_plain_ppo():
    (agent, rollout), (plain, _) = learner(ppo, aux_coef=0.0), learner(ppo, aux="none")
    for each in (agent, plain):
        each.update(rollout, torch.arange(16))
    for name, expected in plain.state_dict().items():
        torch.testing.assert_close(agent.state_dict()[name], expected, rtol=0, atol=1e-8)


def test_actions_follow_the_policy_and_only_training_translates(monkeypatch):
    agent, rollout = learner(ppo)
    probs = torch.arange(15) / 105
    monkeypatch.setattr(agent, "forward", lambda obs, _: (probs.log().expand(len(obs), -1), None))
    actions, log_probs, _, offsets = agent.act(torch.zeros(20_000))
    np.testing.assert_allclose(actions.bincount() / 20_000, probs, atol=0.01)
    assert torch.equal(log_probs, probs.log()[actions]) and len(offsets.unique(dim=0)) == 81
    assert (agent.eval().act(rollout.obs[0])[3] == 4).all()
    assert (learner(ppo, translate_rl=False)[1].offsets == 4).all()


@needs_procgen
def test_ratios_are_one_at_the_first_update_of_each_rollout(monkeypatch, tmp_path):
    monkeypatch.setattr(
        torch.nn.init, "orthogonal_", lambda w, _: w.data.normal_(0, 0.2)
    )  # a policy that looks
    calls = spy(monkeypatch, ppo, "policy_loss")
    ppo.train(tiny(ppo, run_dir=tmp_path))
    largest = [log_ratios.abs().max().item() for (log_ratios, *_), _ in calls]
    assert len(largest) == 6 and max(largest[::2]) < 1e-5 and min(largest[1::2]) > 1e-3


@pytest.fixture
def start(request):
    def started(game="bigfish", seed=1, test=False, count=3, **settings):
        envs = ppo.make_env(tiny(ppo, env=game, **settings), count, test)
        request.addfinalizer(envs.close)
        return envs, envs.reset(seed=seed)[0]

    return started


@needs_procgen
@pytest.mark.parametrize("repeat, stack, mode", [(2, 2, "easy"), (1, 1, "hard"), (3, 4, "easy")])
def test_no_action_reward_or_frame_runs_on_into_the_next_episode(repeat, stack, mode, start):
    envs, obs = start(action_repeat=repeat, frame_stack=stack, distribution_mode=mode)
    from procgen import ProcgenGym3Env

    raw = ProcgenGym3Env(3, "bigfish", distribution_mode=mode, rand_seed=1, num_levels=200, num_threads=0)
    frames, scores, endings = [[frame] * stack for frame in raw.observe()[1]["rgb"]], [0] * 3, set()
    for actions in np.random.default_rng(0).integers(15, size=(700, 3)):
        assert np.array_equal(obs.permute(0, 2, 3, 1), [np.concatenate(each[-stack:], 2) for each in frames])
        obs, _, terminated, truncated, info = envs.step(actions)
        ended = {}
        for frame in range(repeat):
            raw.act(np.array([4 if n in ended else actions[n] for n in range(3)]))
            gains, seen, first = raw.observe()
            for n in set(range(3)) - ended.keys():
                scores[n] += gains[n]
                ended |= {n: frame} if first[n] else {}
        assert set(np.flatnonzero(terminated)) == ended.keys() and not truncated.any()
        frames = [[new] * stack if n in ended else [*frames[n], new] for n, new in enumerate(seen["rgb"])]
        for n in ended:
            assert info["episode"]["r"][n] == scores[n]
            scores[n] = 0
        endings |= set(ended.values())
    raw.close()
    assert endings == set(range(repeat))


@needs_procgen
def test_levels_depend_on_the_seed_and_test_levels_have_other_seeds(start):
    def levels(seed, **settings):
        games = start("maze", seed, count=12, **settings)[0].unwrapped.games
        return [info["level_seed"] for info in games.get_info()]

    assert levels(1) == levels(1) != levels(2)
    assert 50 < max(levels(1)) < 200 <= min(levels(1, test=True))
    assert max(levels(1, num_levels=3)) < 3 and max(levels(1, num_levels=0)) > 100_000


@needs_procgen
def test_games_are_made_for_training_and_evaluation_alone_and_with_no_mpi(start, monkeypatch, tmp_path):
    """Each batch that is made leaks memory, and one that is left to the garbage collector can hang."""
    start()
    from gym3.libenv import CEnv

    monkeypatch.setattr("procgen.env.create_random_seed", lambda: pytest.fail("this imports mpi4py"))
    made = spy(monkeypatch, CEnv, "__init__")
    ppo.train(tiny(ppo, run_dir=tmp_path, num_envs=4, num_steps=64, total_timesteps=256, update_epochs=1))
    assert logged(tmp_path)["charts/episodic_return"]
    assert len(made) == 3 and all(arguments[0].closed for arguments, _ in made)


@needs_procgen
def test_procgens_rewards_are_clipped_for_learning_and_its_threads_change_nothing(
    start, monkeypatch, tmp_path
):
    step, calls = ppo.Procgen.step, spy(monkeypatch, ppo, "compute_gae")
    monkeypatch.setattr(ppo.Procgen, "step", lambda *a: (lambda o, r, *rest: (o, r + 7, *rest))(*step(*a)))
    ppo.train(tiny(ppo, run_dir=tmp_path, total_timesteps=16))
    assert (calls[0][0][0] == 1).all()
    alone = start()[0]
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    threaded = start()[0]
    for actions in np.random.default_rng(0).integers(15, size=(200, 3)):
        assert torch.equal(alone.step(actions)[0], threaded.step(actions)[0])


@needs_procgen
@pytest.mark.parametrize("game", ppo.GAMES)
def test_every_game_plays(game, start):
    envs, first = start(game, count=1)
    for action in (7, 1, 9, 5, 3):
        obs = envs.step(np.array([action]))[0]
    assert obs.shape == (1, 6, 64, 64) and obs.float().std() > 0 and first.dtype == torch.uint8


class Bandit(gym.Env):
    """Episodes of one step: 10 points for action 1 on a dark frame, or for action 2 on a bright one."""

    observation_space, action_space = gym.spaces.Box(0, 255, (8, 8), np.uint8), gym.spaces.Discrete(15)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.obs = np.full((8, 8), 255 * self.np_random.integers(2), np.uint8)
        return self.obs, {}

    def step(self, action):
        return self.obs, 10.0 * (action == (2 if self.obs.any() else 1)), True, False, {}


def test_episodes_that_end_together_are_all_logged_with_their_raw_returns(monkeypatch, tmp_path):
    calls, settings = spy(monkeypatch, ppo.RewardScaler, "forward"), dict(num_envs=3, num_steps=16)
    ppo.train(tiny(ppo, env=register("Bandit-v0", Bandit), run_dir=tmp_path, total_timesteps=50, **settings))
    rewards = torch.cat([arguments[1] for arguments, _ in calls]).tolist()
    assert logged(tmp_path)["charts/episodic_return"] == list(enumerate(rewards, 1)) and max(rewards) == 10
    assert json.loads((tmp_path / "result.json").read_text())["steps"] == 48


def test_normalised_rewards_equal_a_running_sd_of_the_discounted_return():
    scaler, running = ppo.RewardScaler(3, 0.9), gym.wrappers.utils.RunningMeanStd()
    returns, rng = np.zeros(3), np.random.default_rng(0)
    for t in range(200):
        rewards, dones = rng.normal(1, 2, 3) * (1000 if t == 190 else 1), rng.random(3) < 0.1
        running.update(returns := 0.9 * returns + rewards)
        returns = returns * ~dones
        scaled = scaler(torch.tensor(rewards), torch.tensor(dones))
        np.testing.assert_allclose(scaled, rewards / np.sqrt(running.var + 1e-8), rtol=1e-6)


def test_a_users_rewards_are_normalised_and_never_clipped(monkeypatch, tmp_path):
    calls, scaled = spy(monkeypatch, ppo, "compute_gae"), spy(monkeypatch, ppo.RewardScaler, "forward")
    settings = dict(num_steps=24, seed=2, latent_size=0, aux="none")
    ppo.train(tiny(ppo, env=register("Bandit-v0", Bandit), run_dir=tmp_path, **settings))
    assert (
        torch.equal(calls[0][0][0], torch.stack([x for _, x in scaled]).float()) and calls[0][0][0].max() > 1
    )


def test_a_time_limit_bootstraps_from_the_final_frame(monkeypatch, tmp_path):
    class Timed(Bandit):
        def step(self, action):
            return np.full((8, 8), 77, np.uint8), 0.0, False, True, {}

    monkeypatch.setattr(ppo.Agent, "value", lambda _, obs: torch.tensor(obs)[:, -1, 0, 0].float())
    calls = spy(monkeypatch, ppo, "compute_gae")
    ppo.train(tiny(ppo, env=register("Timed-v0", Timed), run_dir=tmp_path, total_timesteps=16))
    (((rewards, _, dones, *_), _),) = calls
    assert dones.all() and rewards.flatten().tolist() == pytest.approx([0.99 * 77] * 16)


def test_it_learns_to_act_on_what_it_sees(tmp_path):
    settings = dict(num_envs=8, num_steps=8, update_epochs=2, total_timesteps=1600, aux_batch_size=4)
    ppo.train(tiny(ppo, env=register("Bandit-v0", Bandit), run_dir=tmp_path, **settings))
    returns = [value for _, value in logged(tmp_path)["charts/episodic_return"]]
    assert np.mean(returns[-100:]) > 7  # a blind policy gets at most 5


def test_evaluation_waits_for_long_episodes():
    lengths = []

    class Countdown(Bandit):
        def reset(self, *, seed=None, options=None):
            self.left = 1 if seed is None else 1 + seed % 9
            lengths.extend([self.left] * (seed is not None))
            return super().reset(seed=seed)

        def step(self, action):
            self.left -= 1
            return self.obs, 1.0, self.left == 0, False, {}

    agent = SimpleNamespace(device=CPU, act=lambda obs: [torch.zeros(len(obs))])
    results = ppo.evaluate(agent, tiny(ppo, env=register("Countdown-v0", Countdown), eval_episodes=70))
    assert results == {"returns": lengths} and len(lengths) == 70 and len(set(lengths)) == 9
