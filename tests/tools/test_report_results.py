"""docs/results/report.md against the runs in results/."""

import json
import random
import re
import runpy
import shutil
from collections import defaultdict
from pathlib import Path
from statistics import fmean, median

import pytest

from adat_rqdia.reports.benchmarks import ATARI

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/results/report.md").read_text("utf-8")
RUNS = [json.loads(path.read_bytes()) for path in ROOT.glob("results/*__*/result.json")]


@pytest.fixture
def sections():
    return runpy.run_path(str(ROOT / "results/refresh.py"))["sections"]


def lines_of(text):
    header, _, *lines = (line[2:-2].split(" | ") for line in text.splitlines() if line.startswith("|"))
    return [dict(zip(header, line, strict=True)) for line in lines]


def section(heading):
    return PAGE.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]


def shown(cell):
    return pytest.approx(float(cell.split()[0].replace(",", "")), rel=0.005)


def newest(runs):
    return {
        run["seed"]: run
        for run in sorted(runs, key=lambda run: float(run["id"]) if run["format"] == 3 else 0)
    }.values()


def atari_means(method):
    games = defaultdict(list)
    for run in RUNS:
        if run["method"] == method:
            games[run["env"]].append(run)
    return {env: fmean(run["score"] for run in newest(runs)) for env, runs in games.items()}


def test_the_tables_are_those_that_refreshing_makes(sections):
    tables = {key: cells for key, (cells, _) in sections().items()}
    assert list(tables) == ["atari", "procgen", "dmc"]
    assert [key for key in tables if f"-->\n\n{tables[key]}\n\n" not in PAGE] == [], "run results/refresh.py"


@pytest.mark.parametrize("method", ["DER", "DER+rQdia", "ADAT+"])
def test_the_atari_table_has_each_games_mean_and_their_aggregates(method):
    *games, mean_line, median_line, _, _ = lines_of(section("Atari"))
    means = atari_means(method)
    assert means == {line["Game"]: shown(line[method]) for line in games if line[method] != "–"}
    normalised = [ATARI.normalise(x["Game"], means[x["Game"]]) for x in games if "–" not in x.values()]
    assert (fmean(normalised), median(normalised)) == (shown(mean_line[method]), shown(median_line[method]))


@pytest.mark.parametrize("method", ["DER+rQdia", "ADAT+"])
@pytest.mark.parametrize(("average", "line"), [(fmean, -2), (median, -1)])
def test_a_lead_over_der_has_the_interval_of_resampled_games(method, average, line):
    lines, ours, der = lines_of(section("Atari")), atari_means(method), atari_means("DER")
    games, rng = [x["Game"] for x in lines[:-4] if "–" not in x.values()], random.Random(0)

    def lead(games):
        x, y = (average([ATARI.normalise(env, means[env]) for env in games]) for means in (ours, der))
        return x - y

    leads = sorted(lead(rng.choices(games, k=len(games))) for _ in range(10_000))
    value, low, high = map(float, re.findall(r"-?[\d.]+", lines[line][method]))
    assert value == pytest.approx(lead(games), rel=0.005)
    # A median's resamples leave gaps, so an end is checked by its rank: 2.5% +- 0.75%, give or take rounding.
    assert leads[175] - 0.001 <= low <= leads[325] + 0.001
    assert leads[-325] - 0.001 <= high <= leads[-175] + 0.001


@pytest.mark.parametrize(("method", "claim"), [("DER+rQdia", "it has {:.2f},"), ("DER", "and DER {:.2f}.")])
def test_the_remark_on_boxing_holds(method, claim):
    games = [x["Game"] for x in lines_of(section("Atari")) if "–" not in x.values() and x["Game"] != "boxing"]
    others = [ATARI.normalise(env, atari_means(method)[env]) for env in games]
    assert claim.format(fmean(others)) in " ".join(section("Atari").split())


@pytest.mark.parametrize(("heading", "column"), [("Procgen", "Training / test"), ("dm-control", "Return")])
def test_each_line_is_the_mean_of_the_runs_that_it_names(heading, column):
    lines = lines_of(section(heading))
    assert lines
    for line in lines:
        method, _, flags = line["Agent"].partition(" (")
        named = dict(flag.split("=") for flag in flags.partition(")")[0].split(", ") if flag)
        about = (line["Game"], method, line["Steps"], line["Code"])
        runs = [
            x for x in RUNS if (x["env"], x["method"], f"{x['steps']:,}", x.get("code", "format-1")) == about
        ]
        runs = newest(x for x in runs if all(str(x["args"].get(k, v)) == v for k, v in named.items()))
        assert len(runs) == int(line["Seeds"])
        assert fmean(run["score"] for run in runs) == shown(line[column].split(" / ")[-1])


def test_a_longer_run_by_newer_code_gets_a_line_and_a_curve_of_its_own(sections, tmp_path):
    path = min(ROOT.glob("results/starpilot__*/result.json"))
    shutil.copytree(path.parent, tmp_path / "old__run")
    run = json.loads(path.read_bytes()) | {"trained_by": ["newer"], "steps": 10_000_000, "score": 20.0}
    run["evaluations"] = [{"step": 10_000_000, "returns": [20.0], "train_returns": [25.0]}]
    (tmp_path / "new__run").mkdir()
    (tmp_path / "new__run/result.json").write_text(json.dumps(run))
    cells, curves = sections(tmp_path)["procgen"]
    _, new = lines_of(cells)
    assert (new["Training / test"], new["OpenAI's PPO"]) == ("25.0 / 20.0", "22.53 / 18.48 at 10,000,000")
    assert len({agent for _, agent, _ in curves}) == 3
