"""The Atari 100k protocol, on the real emulator."""

from types import SimpleNamespace

import cv2
import gymnasium as gym
import numpy as np
import pytest
import torch

from helpers import CPU, der, logged, spy, tiny


def start(game, seed=1, **settings):
    env = der.make_env(tiny(der, env=game, **settings))
    return env, env.reset(seed=seed)[0]


@pytest.fixture
def played(monkeypatch):
    """(arguments, outcome) of each step of a whole environment."""
    return spy(monkeypatch, gym.wrappers.FrameStackObservation, "step")


@pytest.fixture
def short_games(monkeypatch):
    limit = gym.wrappers.TimeLimit
    monkeypatch.setattr(
        gym.wrappers, "TimeLimit", lambda env, steps: limit(env, steps // 225)
    )  # 120 for 27,000


@pytest.mark.parametrize("game, actions", [("ms_pacman", 9), ("breakout", 4)])
def test_it_equals_the_protocol_on_a_bare_emulator(game, actions):
    import ale_py

    (env, before), ale = start(game), ale_py.ALEInterface()
    ale.setFloat("repeat_action_probability", 0)
    ale.loadROM(ale_py.roms.get_rom_path(game))
    ale.reset_game()
    for _ in range(env.unwrapped.ale.getEpisodeFrameNumber()):
        ale.act(0)
    assert env.action_space.n == actions and (before == before[0]).all()
    for action in np.random.default_rng(0).integers(actions, size=300):
        obs, reward, over, *_ = env.step(action)
        frames = [(ale.act(ale.getMinimalActionSet()[action]), ale.getScreenGrayscale()) for _ in range(4)]
        frame = cv2.resize(np.maximum(frames[2][1], frames[3][1]), (84, 84), interpolation=cv2.INTER_AREA)
        assert (reward, over) == (sum(gain for gain, _ in frames), ale.game_over())
        assert np.array_equal(obs[:3], before[1:]) and (over or np.array_equal(obs[3], frame))
        before = obs
        if over:
            break


def test_no_ops_depend_on_the_seed():
    env, _ = start("breakout")
    counts = [env.reset(seed=seed)[1]["episode_frame_number"] for seed in (1, 2, 3, 4, 1)]
    assert counts[0] == counts[-1] and len(set(counts)) > 1 and 1 <= min(counts) <= max(counts) <= 30


def test_a_game_without_a_no_op_plays():
    assert start("backgammon")[0].step(0)[0].any()


def test_whole_frame_shows_the_same_screen_inside_a_border():
    plain, whole = start("breakout")[1], start("breakout", whole_frame=True)[1]
    assert np.array_equal(whole, np.pad(plain, [(0, 0), (4, 4), (4, 4)])) and plain[:, 75:78].any()


def test_a_lost_life_is_terminal_and_the_game_goes_on(played, monkeypatch, tmp_path):
    monkeypatch.setattr(der.Agent, "act", lambda *_: 1)  # FIRE
    added, started = spy(monkeypatch, der.Replay, "add"), spy(monkeypatch, der.Replay, "start_episode")
    der.train(tiny(der, env="breakout", total_timesteps=200, learning_starts=999, n_step=1, run_dir=tmp_path))
    ((end, _),), replay = logged(tmp_path)["charts/episodic_return"], added[0][0][0]
    assert len(started) == 2 and (replay.discounts[:end] == 0).sum() == 5
    first = int((replay.discounts == 0).nonzero()[0])
    assert played[first][1][4]["lives"] == 4 and replay.ages[first + 1] == first + 1


def test_logs_are_raw_replay_is_clipped_and_the_frame_cap_bootstraps(
    short_games, played, monkeypatch, tmp_path
):
    added = spy(monkeypatch, der.Replay, "add")
    score = der.train(
        tiny(der, env="ms_pacman", total_timesteps=250, learning_starts=999, n_step=1, run_dir=tmp_path)
    )
    replay, steps = added[0][0][0], [step for _, step in played[:250]]
    (end, first_score), _ = logged(tmp_path)["charts/episodic_return"]
    rewards, slots = [step[1] for step in steps], replay.priorities.nonzero()[:, 0]
    assert (
        end == 120
        and 10 in rewards[:end]
        and first_score == sum(rewards[:end])
        and score > 0
        and score % 10 == 0
    )
    assert replay.returns[slots].tolist() == [reward > 0 for reward in rewards]
    assert np.array_equal(replay.observations(replay.next_slots[slots]), [step[0] for step in steps])
    assert replay.discounts[slots[119]] == 0.99 and not np.array_equal(steps[119][0][3], steps[119][0][2])
    fresh = replay.observations(slots[120:121])[0]
    assert torch.equal(fresh, fresh[:1].expand(4, -1, -1))  # no stack crosses a reset


def test_evaluation_plays_whole_games(played):
    agent = SimpleNamespace(device=CPU, act=lambda _: 1)
    returns = der.evaluate(agent, tiny(der, env="breakout", eval_episodes=2))["returns"]
    assert len(returns) == 2 and [step[4]["lives"] for _, step in played if step[2]] == [0, 0]


@pytest.mark.parametrize("sticky", [False, True])
def test_a_seed_and_the_actions_determine_a_game_whatever_came_before(sticky):
    (used, _), (fresh, _) = start("qbert", sticky_actions=sticky), start("qbert", 5, sticky_actions=sticky)
    assert used.unwrapped.ale.getFloat("repeat_action_probability") == 0.25 * sticky
    actions = np.random.default_rng(0).integers(6, size=200)
    for action in actions:
        used.step(action)
    used.reset(seed=5)
    assert all(np.array_equal(used.step(action)[0], fresh.step(action)[0]) for action in actions)
