import pytest

import random_agent
from helpers import der, drq, needs_procgen, ppo, spy


def test_atari_actions_cover_their_whole_range(monkeypatch, capsys):
    steps = spy(monkeypatch, der.Episodes, "step")
    random_agent.main(["rqdia_der_atari.py", "--env", "Qbert", "--episodes", "1"])
    assert {args[1] for args, _ in steps} == set(range(6))
    assert f"Score {sum(step[1] for _, step in steps):g} (SD 0 over 1 episodes)" in capsys.readouterr().out


def test_forces_cover_their_whole_range_and_flags_reach_the_script(monkeypatch):
    steps = spy(monkeypatch, drq.Episodes, "step")
    random_agent.main(["rqdia_drq_dmc", "--env", "cartpole-swingup", "--episodes", "2", "--action-repeat", "10"])
    forces = [args[1][0] for args, _ in steps]
    assert len(forces) == 2 * 1000 // 10 and -1 <= min(forces) < -0.9 and 0.9 < max(forces) <= 1


@needs_procgen
def test_procgen_is_played_on_both_sets_of_levels(monkeypatch, capsys):
    steps = spy(monkeypatch, ppo.Episodes, "step")
    random_agent.main(["adat_ppo_procgen", "--episodes", "3"])
    assert {args[1] for args, _ in steps} == set(range(15)) and sum(step[2] for _, step in steps) == 6
    assert "On the training levels" in capsys.readouterr().out


@pytest.mark.parametrize(
    "flags, message",
    [("--env pnog", "pong"), ("--episodes 0", "--eval-episodes must be"), ("--action-repeat 2", "--action-repeat")],
)
def test_bad_input_is_named(flags, message, capsys):
    with pytest.raises(SystemExit) as stopped:
        random_agent.main(["adat_rainbow", *flags.split()])
    assert stopped.value.code and message in f"{stopped.value.code} {capsys.readouterr().err}"
