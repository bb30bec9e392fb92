"""The Procgen script's losses, update and environment."""

import copy
import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import CPU, assert_gradients, learner, logged, needs_procgen, ppo, spy, tiny
from hypothesis import given
from hypothesis import strategies as st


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
    agent, rollout = learner(ppo, aux_coef=0.7, aux_batch_size=6, vf_coef=0.3, ent_coef=0.2, max_grad_norm=1e9)
    rollout.log_probs += 0.3 * torch.randn(8, 2)  # so that both clips bite
    rollout.values += 0.3 * torch.randn(8, 2)
    reference, samples = copy.deepcopy(agent).double(), torch.randperm(16)[:12].tolist()
    translations = spy(monkeypatch, ppo, "random_translate")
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
    for name, expected in {"policy_loss": policy, "value_loss": value, "entropy": entropy, "aux_loss": aux}.items():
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
    assert (agent.act(rollout.obs[0], torch.Generator())[3] == 4).all()
    assert (learner(ppo, translate_rl=False)[1].offsets == 4).all()


@needs_procgen
def test_ratios_are_one_at_the_first_update_of_each_rollout(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.nn.init, "orthogonal_", lambda w, _: w.data.normal_(0, 0.2))  # a policy that looks
    calls = spy(monkeypatch, ppo, "policy_loss")
    ppo.train(tiny(ppo, run_dir=tmp_path))
    largest = [log_ratios.abs().max().item() for (log_ratios, *_), _ in calls]
    assert len(largest) == 6 and max(largest[::2]) < 1e-5 and min(largest[1::2]) > 1e-3


@needs_procgen
def test_repeat_and_stack_stop_at_an_episodes_end():
    from procgen import ProcgenGym3Env

    env, rng = ppo.Env("bigfish", "train", 3), np.random.default_rng(0)
    raw = ProcgenGym3Env(1, "bigfish", distribution_mode="easy", rand_seed=3, num_levels=200, num_threads=0)
    frames, rewards, endings = [raw.observe()[1]["rgb"][0]] * 2, [], []
    for action in rng.integers(15, size=1500):
        np.testing.assert_array_equal(env.obs.transpose(1, 2, 0), np.concatenate(frames[-2:], axis=2))
        reward, episode = env.step(action)
        rewards.append(0)
        for repeat in range(2):
            raw.act(np.array([action]))
            gain, obs, first = raw.observe()
            rewards[-1] += gain[0]
            if first[0]:
                endings.append(repeat)
                break
        assert reward == rewards[-1] and episode == ((sum(rewards), len(rewards)) if first[0] else None)
        frames, rewards = ([obs["rgb"][0]] * 2, []) if first[0] else ([*frames, obs["rgb"][0]], rewards)
    assert set(endings) == {0, 1}


@needs_procgen
def test_levels_depend_on_the_seed_and_test_levels_are_unseen():
    def levels(seed, which):
        return [ppo.Env("maze", which, s).game.get_info()[0]["level_seed"] for s in ppo.make_seeds(seed, which, 12)]

    assert levels(1, "train") == levels(1, "train") != levels(2, "train")
    assert max(levels(1, "train")) < 200 <= min(levels(1, "test"))


@needs_procgen
@pytest.mark.parametrize("game", ppo.GAMES)
def test_every_game_plays_and_resumes(game):
    env, other = ppo.Env(game, "train", 1), ppo.Env(game, "train", 2)
    env.step(7)
    other.load_state_dict(env.state_dict())
    for action in range(15):
        assert env.step(action) == other.step(action)
    assert env.obs.shape == (6, 64, 64) and env.obs.std() > 0 and np.array_equal(env.obs, other.obs)


class Bandit:
    """Episodes of one step: 10 points for action 1 on a dark frame, or for action 2 on a bright one."""

    def __init__(self, game, levels, seed):
        self.rng = np.random.default_rng(seed)
        self.obs = np.zeros((6, 64, 64), np.uint8)

    def step(self, action):
        reward = 10.0 * (action == (2 if self.obs.any() else 1))
        self.obs = np.full((6, 64, 64), 255 * self.rng.integers(2), np.uint8)
        return reward, (reward, 1)

    def state_dict(self):
        return {}


def test_rewards_are_clipped_for_learning_only_and_episodes_that_end_together_are_all_logged(monkeypatch, tmp_path):
    monkeypatch.setattr(ppo, "Env", Bandit)
    calls = spy(monkeypatch, ppo, "compute_gae")
    ppo.train(tiny(ppo, run_dir=tmp_path, num_envs=3, num_steps=16, total_timesteps=50))
    (((rewards, _, dones, *_), _),) = calls
    assert rewards.max() == 1 and dones.all()
    assert logged(tmp_path)["charts/episodic_return"] == list(enumerate((10 * rewards).flatten().tolist(), 1))
    assert json.loads((tmp_path / "result.json").read_text())["steps"] == 48


def test_it_learns_to_act_on_what_it_sees(monkeypatch, tmp_path):
    monkeypatch.setattr(ppo, "Env", Bandit)
    settings = dict(num_envs=8, num_steps=8, update_epochs=2, total_timesteps=960, aux_batch_size=4)
    ppo.train(tiny(ppo, run_dir=tmp_path, **settings))
    returns = [value for _, value in logged(tmp_path)["charts/episodic_return"]]
    assert np.mean(returns[-100:]) > 7  # a blind policy gets at most 5


def test_evaluation_waits_for_long_episodes(monkeypatch):
    class Countdown:
        def __init__(self, game, levels, seed):
            self.left, self.obs = 1 + seed % 9, np.zeros(1)

        def step(self, action):
            self.left -= 1
            return 1.0, None if self.left else (0, 0)

    monkeypatch.setattr(ppo, "Env", Countdown)
    agent = SimpleNamespace(device=CPU, act=lambda obs, rng: [torch.zeros(len(obs))])
    results = ppo.evaluate(agent, tiny(ppo, eval_episodes=70))
    for key, levels in [("returns", "test"), ("train_returns", "train")]:
        assert results[key] == [1 + seed % 9 for seed in ppo.make_seeds(1, f"evaluate {levels}", 70)]
