"""Replay in the Atari and dm-control scripts, against a plain list of everything that happened."""

import numpy as np
import pytest
import torch
from helpers import CPU, add_random_steps, der, drq, learner, tiny
from hypothesis import example, given
from hypothesis import strategies as st

TIME_LIMIT = 6  # no made-up game runs out of time sooner


def atari_steps(games):
    """Games are (lengths of their lives, whether time runs out). Every frame has a number of its own."""
    steps, rng, number = [], np.random.default_rng(0), 0

    def frame():
        nonlocal number
        number += 1
        return np.tile(np.array([number // 256, number % 256], np.uint8), (84, 42))

    for lives, timed_out in games:
        frames, ends = [frame()] * 4, np.cumsum(lives)
        for t in range(1, ends[-1] + 1):
            frames.append(frame())
            last = t == ends[-1]
            terminal = t in ends and not (last and timed_out and t >= TIME_LIMIT)
            action, reward = len(steps), float(rng.choice([-5, 0, 0.5, 1, 10]))
            steps.append(der.Step(np.stack(frames[-5:-1]), action, reward, np.stack(frames[-4:]), terminal, last))
    return steps


def n_step(steps, t, n, gamma):
    """None until enough has happened."""
    total = 0.0
    for k, step in enumerate(steps[t : t + n]):
        total += gamma**k * np.clip(step.reward, -1, 1)
        if step.terminal or step.last or k == n - 1:
            game_over = step.terminal and step.last  # which has no next state
            return total, 0 if step.terminal else gamma ** (k + 1), None if game_over else step.next_obs
    return None


games = st.lists(st.tuples(st.lists(st.integers(1, 30), min_size=1, max_size=3), st.booleans()), min_size=1, max_size=6)


@given(games, st.sampled_from([1, 3, 20]), st.integers(2, 60))
@example([([TIME_LIMIT], True)] * 20, 3, 40)  # the most frames that steps can need
@example([([1], False)] * 50, 20, 5)
def test_atari_replay_equals_brute_force(games, n, capacity):
    args = tiny(der, n_step=n, buffer_size=capacity, batch_size=capacity, total_timesteps=10_000, gamma=0.9)
    replay, steps = der.Replay(args, CPU, TIME_LIMIT), atari_steps(games)
    for now, step in enumerate(steps, 1):
        replay.add(step)
        if now % 5 and now < len(steps):
            continue
        ready = [t for t in range(now) if n_step(steps[:now], t, n, 0.9)][-capacity:]
        assert min(replay.steps_added, capacity) == len(ready)
        if ready:
            batch = replay.sample(torch.tensor(1.0))[1]
            assert set(batch.actions.tolist()) <= set(ready)
            assert len(ready) < capacity or sorted(batch.actions.tolist()) == ready
            for obs, t, total, discount, next_obs, weight in zip(*batch, strict=True):
                expected = n_step(steps, t, n, 0.9)
                assert np.array_equal(obs, steps[t].obs)
                assert expected[2] is None or np.array_equal(next_obs, expected[2])
                assert (total.item(), discount.item(), weight.item()) == pytest.approx((*expected[:2], 1), abs=1e-6)


def test_all_of_a_life_is_learnt_from():
    replay = der.Replay(tiny(der, n_step=20, batch_size=50), CPU)
    for step in atari_steps([([50, 5], False)])[:50]:
        replay.add(step._replace(reward=float(step.terminal)))
    batch = replay.sample(torch.tensor(1.0))[1]
    assert batch.actions.tolist() == list(range(50)) and (batch.returns > 0).sum() == 20


def test_sampling_follows_priority_and_weights_correct_for_it():
    _, replay = learner(der, n_step=1, batch_size=8)
    losses = torch.arange(1.0, 13) ** 2
    replay.set_priorities(torch.arange(12), losses)
    draws = [replay.sample(torch.tensor(0.7)) for _ in range(300)]
    probs = np.arange(1, 13) / 78
    np.testing.assert_allclose(torch.cat([slots for slots, _ in draws]).bincount() / 2400, probs, atol=0.015)
    slots, batch = draws[0]
    weights = (12 * probs[slots]) ** -0.7
    np.testing.assert_allclose(batch.weights, weights / weights.max(), rtol=1e-6)
    replay.set_priorities(torch.arange(12), torch.ones(12))
    add_random_steps(der, replay, 1)
    assert replay.priorities[12] == 12  # the highest so far, though no step has it now


def test_sampling_returns_when_the_newest_steps_have_nearly_all_priority():
    replay = der.Replay(tiny(der, n_step=20, total_timesteps=100), CPU)
    for t, step in enumerate(atari_steps([([99], False)])[:80]):
        replay.add(step)
        if t == 59:
            replay.set_priorities(torch.arange(41), torch.zeros(41))
    assert set(replay.sample(torch.tensor(1.0))[1].actions.tolist()) <= set(range(41, 61))


@pytest.mark.parametrize("draw", [0.0, 1 - 2**-53, 1.0, 1 + 1e-9])
@pytest.mark.parametrize("loss", [1.0, 0.01, 0.0])
def test_draws_on_every_boundary_give_written_slots(draw, loss, monkeypatch):
    _, replay = learner(der, n_step=1, batch_size=12)
    replay.set_priorities(torch.arange(12), torch.full([12], loss))
    monkeypatch.setattr(torch, "rand", lambda n, **options: torch.full([n], draw, **options))
    slots, batch = replay.sample(torch.tensor(1.0))
    assert slots.min() >= 0 and slots.max() < 12 and (batch.weights == 1).all()


@given(st.lists(st.integers(1, 8), min_size=1, max_size=12), st.integers(1, 25))
@example([5] * 12, 20)
def test_control_replay_equals_brute_force(lengths, capacity):
    """Episodes run out of time after 5 steps; shorter ones end in a terminal."""
    args = tiny(drq, action_repeat=200, total_timesteps=10**6, buffer_size=capacity, batch_size=capacity)
    replay, steps, rng = drq.Replay(args, 1, CPU), [], np.random.default_rng(0)
    for length in np.minimum(lengths, 5):
        frames = list(rng.integers(256, size=(length + 1, 3, 84, 84), dtype=np.uint8))
        frames = frames[:1] * 2 + frames
        for t in range(length):
            obs, next_obs, last = (
                np.concatenate(frames[t : t + 3]),
                np.concatenate(frames[t + 1 : t + 4]),
                t == length - 1,
            )
            steps.append(drq.Step(obs, np.float32([len(steps)]), t / 4, next_obs, last and length < 5, last))
            replay.add(steps[-1])
            for obs, action, reward, discount, next_obs in zip(*replay.sample(), strict=True):
                step = steps[int(action)]
                assert action >= len(steps) - capacity and np.array_equal(obs, step.obs) and reward == step.reward
                assert discount == 0 if step.terminal else discount == 0.99 and np.array_equal(next_obs, step.next_obs)
    seen = {int(action) for _ in range(25) for action in replay.sample().actions}
    assert seen == set(range(len(steps))[-capacity:])


def test_replay_holds_each_frame_once_and_is_no_larger_than_the_run():
    meta = torch.device("meta")
    assert der.Replay(der.Args(), meta).frames.nbytes == pytest.approx(100_000 * 84 * 84, rel=0.001)
    assert drq.Replay(drq.Args(), 6, meta).frames.nbytes == pytest.approx(100_000 * 3 * 84 * 84, rel=0.005)
    assert len(der.Replay(der.Args(total_timesteps=500), meta).frames) < 550
    assert len(drq.Replay(drq.Args(total_timesteps=2000), 6, meta).frames) < 550
