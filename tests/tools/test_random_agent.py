import gymnasium as gym
import pytest

import random_agent
from helpers import needs_procgen, ppo, spy


def test_atari_actions_cover_their_whole_range(monkeypatch, capsys):
    steps = spy(monkeypatch, gym.wrappers.FrameStackObservation, "step")
    random_agent.main(["rqdia_der_atari.py", "--env", "Qbert", "--episodes", "1"])
    assert {args[1] for args, _ in steps} == set(range(6))
    assert f"Score {sum(step[1] for _, step in steps):g} (SD 0 over 1 episodes)" in capsys.readouterr().out


def test_forces_cover_their_whole_range_and_flags_reach_the_script(monkeypatch):
    steps = spy(monkeypatch, gym.wrappers.TransformAction, "step")
    random_agent.main(
        ["rqdia_drq_dmc", "--env", "cartpole-swingup", "--episodes", "2", "--action-repeat", "10"]
    )
    forces = [args[1][0] for args, _ in steps]
    assert len(forces) == 2 * 1000 // 10 and -1 <= min(forces) < -0.9 and 0.9 < max(forces) <= 1


@needs_procgen
def test_procgen_is_played_on_both_sets_of_levels(monkeypatch, capsys):
    taken, step = set(), ppo.Procgen.step
    monkeypatch.setattr(
        ppo.Procgen, "step", lambda envs, actions: taken.update(actions) or step(envs, actions)
    )
    random_agent.main(["adat_ppo_procgen", "--episodes", "3"])
    assert taken == set(range(15))
    assert "On the training levels" in capsys.readouterr().out


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--env pnog", "pnog"),
        ("--episodes 0", "eval_episodes"),
        ("--action-repeat 2", "--action-repeat"),
    ],
)
def test_bad_input_is_named(flags, message, capsys):
    with pytest.raises(SystemExit) as stopped:
        random_agent.main(["adat_rainbow", *flags.split()])
    assert stopped.value.code and message in f"{stopped.value.code} {capsys.readouterr().err}"
