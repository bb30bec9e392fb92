"""The Atari 100k protocol, on the real emulator."""

from types import SimpleNamespace

import ale_py
import gymnasium
import numpy as np
import pytest
from helpers import CPU, der, logged, spy, tiny


def play(env, count, seed=0):
    steps = []
    for action in np.random.default_rng(seed).integers(len(env.action_set), size=count):
        steps.append(env.step(int(action)))
        if steps[-1].last:
            break
    return steps


@pytest.mark.parametrize("game, name", [("ms_pacman", "MsPacman"), ("breakout", "Breakout")])
def test_it_equals_gymnasiums_preprocessing(game, name):
    gymnasium.register_envs(ale_py)
    env = der.Env(game, 1, "train")
    raw = gymnasium.make(f"ALE/{name}-v5", frameskip=1, repeat_action_probability=0)
    theirs = gymnasium.wrappers.AtariPreprocessing(raw, noop_max=0)
    theirs.reset(seed=0)
    for _ in range(env.ale.getEpisodeFrameNumber()):  # our no-ops
        raw.step(0)
    assert theirs.action_space.n == len(env.action_set) and (env.obs == env.obs[0]).all()
    for step in play(env, 300):
        frame, reward, over, _, _ = theirs.step(step.action)
        assert (step.reward, step.last) == (reward, over)
        assert np.array_equal(step.next_obs[:3], step.obs[1:]) and (over or np.array_equal(step.next_obs[3], frame))


def test_no_ops_depend_on_seed_and_episode():
    def no_ops(seed):
        env = der.Env("breakout", seed, "train")
        return [env.reset(episode) or env.ale.getEpisodeFrameNumber() for episode in range(5)]

    first = no_ops(1)
    assert first == no_ops(1) != no_ops(2) and len(set(first)) > 1 and 1 <= min(first) <= max(first) <= 30


def test_a_lost_life_is_terminal_and_the_game_goes_on():
    env = der.Env("breakout", 1, "train")
    while not (step := env.step(1)).terminal:
        pass
    assert env.ale.lives() == 4 and not step.last
    rest = play(env, 3000)
    assert sum(step.terminal for step in rest) == 4 and rest[-1].terminal and rest[-1].last


def test_the_frame_cap_bootstraps_from_the_true_final_frame(monkeypatch):
    uncapped = der.Env("freeway", 1, "train")
    no_ops = uncapped.ale.getEpisodeFrameNumber()
    monkeypatch.setattr(der, "MAX_FRAMES", no_ops + 4 * 9 + 2)
    steps, replay = play(der.Env("freeway", 1, "train"), 99), der.Replay(tiny(der, gamma=0.5), CPU)
    assert len(steps) == 10 and steps[-1].last and not steps[-1].terminal
    assert not np.array_equal(steps[-1].next_obs[3], steps[-1].obs[3])
    for step in steps:
        replay.add(step)
    assert replay.discounts[6:10].tolist() == [0.125, 0.125, 0.25, 0.5]
    assert np.array_equal(replay.observations(replay.stacks[9, 1])[0], steps[-1].next_obs)


def test_a_pellet_is_1_in_replay_and_10_in_the_log_and_no_step_crosses_a_reset(monkeypatch, tmp_path):
    monkeypatch.setattr(der, "MAX_FRAMES", 500)
    added = spy(monkeypatch, der.Replay, "add")
    score = der.train(tiny(der, env="ms_pacman", total_timesteps=300, learning_starts=999, n_step=1, run_dir=tmp_path))
    replay, steps = added[0][0][0], [step for (_, step), _ in added]
    (end, first_score), _ = logged(tmp_path)["charts/episodic_return"]
    rewards = [step.reward for step in steps]
    assert 10 in rewards[:end] and first_score == sum(rewards[:end])
    assert replay.returns.tolist() == [reward > 0 for reward in rewards]
    assert score > 0 and score % 10 == 0
    for t, step in enumerate(steps):
        assert np.array_equal(replay.observations(replay.stacks[t]), [step.obs, step.next_obs])


def test_evaluation_plays_whole_games(monkeypatch):
    steps = spy(monkeypatch, der.Env, "step")
    agent = SimpleNamespace(device=CPU, act=lambda _: 1, eval=lambda: None, train=lambda: None)
    returns = der.evaluate(agent, tiny(der, env="breakout", eval_episodes=2))["returns"]
    assert len(returns) == sum(step.last for _, step in steps) == 2 and sum(step.terminal for _, step in steps) == 10


def test_qbert_resumes_in_a_later_game_for_the_rest_of_that_game():
    env, other = der.Env("qbert", 1, "train"), der.Env("qbert", 1, "train")
    play(env, 2000)
    env.reset(1)
    play(env, 150)
    other.load_state_dict(env.state_dict())
    for ours, theirs in zip(play(env, 2000, seed=1), play(other, 2000, seed=1), strict=True):
        assert np.array_equal(ours.next_obs, theirs.next_obs)
    assert env.score == other.score > 0
