from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import ALL_SCRIPTS, CPU, der, drq, name_of, ppo, spy, tiny

import random_agent


class Fixed:
    """Stands in for the random numbers, with one action always."""

    def integers(self, _):
        return 1

    def uniform(self, _low, _high, size):
        return np.full(size, 0.5)

    def random(self):
        return 1.0


@pytest.mark.parametrize("script", ALL_SCRIPTS, ids=name_of)
def test_given_the_same_actions_it_plays_the_scripts_own_evaluation(script, monkeypatch):
    changes = {ppo: {"eval_episodes": 12}, drq: {"env": "cartpole_swingup"}}.get(script, {"env": "ms_pacman"})
    args = tiny(script, **{"eval_episodes": 2, "seed": 3} | changes)
    action = {ppo: lambda n: (torch.ones(n, dtype=torch.long),), drq: lambda n: torch.full((n, 1), 0.5)}
    act = action.get(script, torch.ones)
    agent = SimpleNamespace(act=lambda obs, *_: act(len(obs)), device=CPU, eval=list, train=list)
    real = np.random.default_rng
    monkeypatch.setattr(np.random, "default_rng", lambda seed: Fixed() if seed == args.seed else real(seed))
    expected = script.evaluate(agent, args)
    assert random_agent.random_returns(script, args) == expected and any(map(any, expected.values()))


def test_actions_cover_their_whole_range(monkeypatch, capsys):
    pressed, applied = spy(monkeypatch, der.Env, "step"), spy(monkeypatch, drq.Env, "simulate")
    random_agent.main(["./rqdia_der_atari.py", "--env", "Qbert", "--episodes", "1"])
    assert {args[1] for args, _ in pressed} == set(range(6))
    assert f"Score {sum(step.reward for _, step in pressed):g} (SD 0 over 1 episodes)" in capsys.readouterr().out
    random_agent.main(["rqdia_drq_dmc", "--env", "cartpole-swingup", "--episodes", "2"])
    forces = [args[1][0] for args, _ in applied]
    assert len(forces) == 2 * 1000 // 8 and -1 <= min(forces) < -0.9 and 0.9 < max(forces) <= 1


@pytest.mark.parametrize(
    "flags, message",
    [("--env pnog", "pong"), ("--episodes 0", "--eval-episodes must be"), ("--action-repeat 2", "applies only to")],
)
def test_bad_input_is_named(flags, message):
    with pytest.raises(SystemExit, match=message):
        random_agent.main(["adat_rainbow", *flags.split()])
