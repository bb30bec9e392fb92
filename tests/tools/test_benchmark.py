from types import SimpleNamespace

import pytest

import benchmark
from adat_rqdia.stopwatch import Stopwatch
from helpers import der, drq, edited, name_of, ppo


@pytest.mark.parametrize(
    "script, calls, update, step",
    [
        (der, {"update": 8}, 8, 2 + 2 + 8),
        (drq, {"update_critic": 8, "update_actor": 4}, 10, 2 + 3 + 10),
        (ppo, {"update": 8}, 8, (2 + 2) / 64 + 8 * 3 / 2048),
    ],
    ids=name_of,
)
def test_figures_follow_from_the_times(script, calls, update, step, monkeypatch):
    """On a made-up clock: acting takes 2 seconds, each gap between calls 1, and waiting for a turn 1,000."""
    clock, reports = SimpleNamespace(now=0), []

    def spend(seconds):
        clock.now += seconds

    monkeypatch.setattr(Stopwatch, "now", lambda _: clock.now)
    watch = Stopwatch(False, SimpleNamespace(send=reports.append, recv=lambda: spend(1000)))
    for name, seconds in 5 * [("act", 2), *calls.items()]:
        spend(1)
        watch.timed(name, spend)(seconds)
    row = benchmark.figures(script.SCRIPT, *reports[-1])
    assert (row[2] / 1000, 1 / row[3]) == pytest.approx((update, step))


def test_a_copy_is_timed_beside_ours_with_no_simulator(tmp_path, capsys):
    copy = edited(
        der, tmp_path / "idea.py", "def make_env(args: Args) -> Any:\n", "def make_env(args):\n    1 / 0\n"
    )
    benchmark.main(
        f"--cases der --against {copy} --update-only --buffer-size 100 --rounds 1 --no-cuda".split()
    )
    ours, theirs = (line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines()[-2:])
    assert (ours[0], theirs[0]) == ("der", str(tmp_path / "idea.py"))
    assert float(theirs[7]) == pytest.approx(float(theirs[3]) / float(ours[3]), abs=0.01)
