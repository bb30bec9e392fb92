import json

import numpy as np
import pytest
import torch
from scipy import stats

import catch_study as study
from helpers import ROOT


def test_saliency_is_shared_out_by_what_the_value_reads():
    states = torch.full((1, 2, 30, 30), 100, dtype=torch.uint8)
    states[0, 0, 4:8, 4:8] = 255

    def reading(*pixels):
        return lambda batch: sum(batch[:, 1:, row, column].float() for row, column in pixels)

    assert study.saliency_share(reading((5, 5)), states) == 1
    assert study.saliency_share(reading((20, 20)), states) == 0
    assert study.saliency_share(reading((5, 5), (20, 20)), states) == pytest.approx(0.5)


def test_the_effect_of_a_shift_does_not_depend_on_the_scale_of_q():
    q, shifted = torch.tensor([[1.0, -1], [-1, 1]]), torch.tensor([[1.0, -1], [3, 1]])
    assert study.shift_effects(q, shifted) == {"shift": 2, "flips": 0.5}
    assert study.shift_effects(q / 8 + 1, shifted / 8 + 1) == {"shift": 2, "flips": 0.5}


def test_the_published_table_has_students_intervals_of_differences_by_seed(tmp_path):
    study.main(["--measured", str(ROOT / "results/catch.json"), "--out", str(tmp_path)])
    table, runs = (
        (tmp_path / "catch.md").read_text(),
        json.loads((ROOT / "results/catch.json").read_text())["runs"],
    )
    der, rqdia = ([run["steps"] for run in runs if run["method"] == name] for name in ("DER", "DER+rQdia"))
    low, high = stats.ttest_rel(rqdia, der).confidence_interval()
    mean, half = map(float, table.splitlines()[-1].strip("| ").split(" | ")[-1].split(" ± "))
    assert (mean - half, mean + half) == pytest.approx((low, high), abs=0.1)
    assert table == (ROOT / "docs/results/catch.md").read_text()


def test_a_small_study_is_drawn_again_from_its_measurements(monkeypatch, tmp_path):
    small = dict(total_timesteps=12, learning_starts=10, eval_frequency=6, eval_episodes=2)
    monkeypatch.setattr(study, "SETTINGS", study.SETTINGS | small)
    monkeypatch.setattr(study, "METHODS", dict(list(study.METHODS.items())[:2]))
    monkeypatch.setattr(study, "EPISODES", 3)
    monkeypatch.setattr(study, "MAPS", 1)
    study.main(["--seeds", "2", "--runs", str(tmp_path / "runs"), "--out", str(tmp_path / "first")])
    runs = json.loads((tmp_path / "first/catch.json").read_text())["runs"]
    assert [(run["method"], run["seed"]) for run in runs] == [
        ("DER", 1),
        ("ADAT+", 1),
        ("DER", 2),
        ("ADAT+", 2),
    ]
    assert all(np.isfinite(run[key]) for run in runs for key in study.MEASURES)

    study.main(["--measured", str(tmp_path / "first/catch.json"), "--out", str(tmp_path / "second")])
    for name in ("catch.md", "catch.png"):
        assert (tmp_path / "first" / name).read_bytes() == (tmp_path / "second" / name).read_bytes()
