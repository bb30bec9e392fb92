"""Replay in the Atari and dm-control scripts, against a plain list of everything that happened."""

from collections import namedtuple

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from helpers import add_random_steps, der, drq, learner

Step = namedtuple("Step", "obs action reward next_obs terminal first last")


def made_up_steps(games, stack=4):
    """Games are (lengths of their lives, whether time runs out). Each frame is a number of its own."""
    steps, rng, numbers = [], np.random.default_rng(0), iter(range(10**6))

    def frame():
        return torch.tensor(divmod(next(numbers), 256), dtype=torch.uint8).view(2, 1, 1)

    for lives, timed_out in games:
        frames, ends = [frame()] * stack, np.cumsum(lives)
        for t in range(1, ends[-1] + 1):
            frames.append(frame())
            last = t == ends[-1]
            obs, next_obs = torch.cat(frames[-stack - 1 : -1]), torch.cat(frames[-stack:])
            reward = float(rng.choice([-5, 0, 0.5, 1, 10]))
            steps.append(
                Step(obs, len(steps), reward, next_obs, t in ends and not (last and timed_out), t == 1, last)
            )
    return steps


def store(replay, step):
    if isinstance(replay, drq.Replay):
        if step.first:
            replay.add_frame(step.obs, age=0)
        return replay.add(torch.tensor([step.action]), step.reward, step.next_obs, 0.99 * (not step.terminal))
    if step.first:
        replay.start_episode(step.obs)
    replay.add(step.action, step.reward, step.next_obs, step.terminal)


def still_held(steps, capacity, stack):
    """The steps whose frames are among the newest, with room for a whole stack before them."""
    slots = np.cumsum([1 + step.first for step in steps]) - 2
    return {t for t, slot in enumerate(slots) if slot - (stack - 1) > slots[-1] + 1 - capacity}


def n_step(steps, t, n, gamma):
    """None until enough has happened. That time has run out is known when the next game starts."""
    total = 0.0
    for k, step in enumerate(steps[t : t + n]):
        total += gamma**k * step.reward
        if step.terminal or (step.last and step is not steps[-1]) or k == n - 1:
            return total, 0 if step.terminal else gamma ** (k + 1), step.next_obs
    return None


lives = st.lists(st.integers(1, 30), min_size=1, max_size=3)
games = st.lists(st.tuples(lives, st.booleans()), min_size=1, max_size=6)


@given(games, st.sampled_from([1, 3, 20]), st.integers(2, 60))
@example([([1], True)] * 50, 20, 2)
@example([([1], False)] * 50, 3, 5)
@example([([50], True)] * 4, 20, 60)
def test_atari_replay_equals_brute_force(games, n, size):
    replay, steps = der.Replay(size, (8, 1, 1), n, 0.9), made_up_steps(games)
    for now, step in enumerate(steps, 1):
        store(replay, step)
        ready = {t for t in still_held(steps[:now], replay.capacity, 4) if n_step(steps[:now], t, n, 0.9)}
        slots = replay.priorities.nonzero()[:, 0]
        assert sorted(replay.actions[slots].tolist()) == sorted(ready) and (ready or now < n)
        if ready and (now % 5 == 0 or now == len(steps)):
            drawn, weights = replay.sample(size, torch.tensor(1.0))
            assert set(drawn.tolist()) <= set(slots.tolist()) and (weights == 1).all()
            stacks = replay.observations(slots), replay.observations(replay.next_slots[slots])
            for slot, obs, next_obs in zip(slots, *stacks, strict=True):
                total, discount, expected = n_step(steps, t := int(replay.actions[slot]), n, 0.9)
                assert torch.equal(obs, steps[t].obs) and torch.equal(next_obs, expected)
                assert (replay.returns[slot], replay.discounts[slot]) == pytest.approx(
                    (total, discount), abs=1e-5
                )


def test_all_of_a_life_is_learnt_from():
    replay = der.Replay(100, (8, 1, 1), 20, 0.99)
    for step in made_up_steps([([50, 5], False)])[:50]:
        store(replay, step._replace(reward=float(step.terminal)))
    slots, _ = replay.sample(50, torch.tensor(1.0))
    assert replay.actions[slots].tolist() == list(range(50)) and (replay.returns[slots] > 0).sum() == 20


def test_sampling_follows_priority_and_weights_correct_for_it():
    _, replay = learner(der, n_step=1)
    losses = torch.arange(1.0, 13) ** 2
    replay.set_priorities(torch.arange(12), losses, 0.5)
    draws = [replay.sample(8, torch.tensor(0.7)) for _ in range(300)]
    probs = np.arange(1, 13) / 78
    np.testing.assert_allclose(torch.cat([slots for slots, _ in draws]).bincount() / 2400, probs, atol=0.015)
    slots, drawn = draws[0]
    weights = (12 * probs[slots]) ** -0.7
    np.testing.assert_allclose(drawn, weights / weights.max(), rtol=1e-6)
    replay.set_priorities(torch.arange(12), torch.ones(12), 0.5)
    add_random_steps(der, replay, 1)
    assert replay.priorities[12] == 12  # the highest so far, though no step has it now


def test_sampling_returns_when_the_newest_steps_have_nearly_all_priority():
    replay = der.Replay(200, (8, 1, 1), 20, 0.99)
    for t, step in enumerate(made_up_steps([([99], False)])[:80]):
        store(replay, step)
        if t == 59:
            replay.set_priorities(torch.arange(41), torch.zeros(41), 0.5)
    assert set(replay.actions[replay.sample(12, torch.tensor(1.0))[0]].tolist()) <= set(range(41, 61))


@pytest.mark.parametrize("draw", [0.0, 1 - 2**-53, 1.0, 1 + 1e-9])
@pytest.mark.parametrize("loss", [1.0, 0.01, 0.0, float("inf"), float("nan")])
def test_draws_on_every_boundary_give_written_slots(draw, loss, monkeypatch):
    _, replay = learner(der, n_step=1)
    replay.set_priorities(torch.arange(12), torch.full([12], loss), 0.5)
    replay.priorities[[0, 5, 6]] = 0
    monkeypatch.setattr(torch, "rand", lambda n, **options: torch.full([n], draw, **options))
    slots, weights = replay.sample(12, torch.tensor(1.0))
    assert (replay.priorities[slots] > 0).all() and (weights == 1).all()


@given(
    st.lists(st.tuples(st.tuples(st.integers(1, 9)), st.booleans()), min_size=1, max_size=12),
    st.integers(1, 25),
)
@example([((1,), True)] * 12, 1)
def test_control_replay_equals_brute_force(games, size):
    replay, steps = drq.Replay(size, (6, 1, 1), 1), made_up_steps(games, stack=3)
    for now, step in enumerate(steps, 1):
        store(replay, step)
        slots = replay.sample(400).unique()
        numbers = replay.actions[slots, 0].long().tolist()
        assert sorted(numbers) == sorted(still_held(steps[:now], replay.capacity, 3))
        stacks = replay.observations(slots), replay.observations((slots + 1) % replay.capacity)
        for slot, t, obs, next_obs in zip(slots, numbers, *stacks, strict=True):
            assert torch.equal(obs, steps[t].obs) and torch.equal(next_obs, steps[t].next_obs)
            assert replay.rewards[slot] == steps[t].reward and replay.discounts[slot] == 0.99 * (
                not steps[t].terminal
            )


def test_replay_holds_each_frame_once():
    with torch.device("meta"):
        assert der.Replay(100_000, (4, 84, 84), 20, 0.99).frames.nbytes == pytest.approx(
            100_000 * 84**2, rel=0.001
        )
        assert drq.Replay(100_000, (9, 84, 84), 6).frames.nbytes == pytest.approx(300_000 * 84**2, rel=0.001)
