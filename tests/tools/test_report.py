"""tools/report.py as a user meets it: result.json files in; JSON, a page and figures out."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import report
from reports import figures
from reports.benchmarks import ATARI, DMC, PROCGEN
from reports.comparisons import Comparison
from reports.page import escape
from reports.runs import read_rows

PPO = {"script": "adat_ppo_procgen", "method": "PPO", "steps": 40_000_000}
DRQ = {"script": "rqdia_drq_dmc", "method": "DrQ", "steps": 500_000}


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch) -> None:
    monkeypatch.chdir(tmp_path)
    Path("runs").mkdir()


def add(env, seed, score, *, script="adat_rainbow", method="DER", steps=100_000, earlier=None, **args) -> Path:
    """Write a finished run. `earlier` maps steps to mean returns; training levels score double."""
    evaluations = [
        {"step": step, "returns": [mean - 1, mean + 1]} | ({"train_returns": [2 * mean]} if "ppo" in script else {})
        for step, mean in {**(earlier or {}), steps: score}.items()
    ]
    args = {"env": env, "seed": seed, "exp_name": script, "total_timesteps": steps, "aux_coef": 1.0} | args
    result = {"format": 1, "script": script, "method": method, "env": env, "seed": seed, "steps": steps}
    path = Path("runs") / f"{len(list(Path('runs').iterdir())):02}" / "result.json"
    path.parent.mkdir()
    path.write_text(json.dumps(result | {"score": score, "evaluations": evaluations, "args": args}))
    return path


def run_json(capsys, *argv) -> tuple[dict, str]:
    report.main(["runs", *argv, "--json"])
    out, err = capsys.readouterr()
    return json.loads(out), err


def means(capsys, *argv) -> dict[str, float]:
    return {label: metrics["mean"][0] for label, metrics in run_json(capsys, *argv)[0].items()}


def run_page(*argv) -> str:
    report.main(["runs", *argv])
    return Path("report/report.md").read_text(encoding="utf-8")


def refusal(*argv) -> str:
    with pytest.raises(SystemExit) as stop:
        report.main(argv)
    return stop.value.code


def test_command_prints_json_alone_and_writes_nothing() -> None:
    add("freeway", 1, 0.0, earlier={50_000: 900.0})  # the last evaluation counts, not the best
    add("freeway", 2, 44.4)
    Path("runs/stopped").mkdir()
    Path("runs/stopped/settings.json").write_text("{}")
    command = [sys.executable, "-X", "importtime", report.__file__, "runs", "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    spread = pytest.approx([0.75, 0, 1.5])
    assert json.loads(done.stdout) == {
        "DER": {"mean": spread, "median": spread, "iqm": spread, "optimality_gap": pytest.approx([0.5, 0, 1])}
    }
    assert f"Unfinished, left out: {Path('runs/stopped')}" in done.stderr
    assert "torch" not in {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert not Path("report").exists()


def test_each_benchmark_has_its_normalisation(capsys) -> None:
    add("pong", 1, -3.05)
    add("plunder", 1, 9.6, **PPO)
    add("hopper_hop", 1, 700.0, earlier={100_000: 300.0}, **DRQ)
    assert means(capsys) == pytest.approx({"DER": 0.5, "PPO": 0.2, "DrQ": 0.7})
    assert means(capsys, "--train-levels") == pytest.approx({"PPO": 14.7 / 25.5})
    assert means(capsys, "--step", "100000") == pytest.approx({"DER": 0.5, "DrQ": 0.3})
    aggregates, notes = run_json(capsys, "--step", "100000")
    assert aggregates["DER"]["iqm"][1:] == [None, None]
    assert "No interval for DER" in notes
    assert "no evaluation at step 100,000: PPO" in notes


def test_other_settings_make_another_row(capsys) -> None:
    add("freeway", 1, 2.96)
    add("freeway", 2, 5.92, aux_coef=0.5)
    add("freeway", 3, 8.88, steps=50_000)
    add("freeway", 4, 11.84, script="rqdia_der_atari")
    add("freeway", 5, 14.8, method="ADAT+", aux_coef=3.0)
    assert means(capsys) == pytest.approx(
        {
            "DER (script=adat_rainbow, aux_coef=1.0, total_timesteps=100000)": 0.1,
            "DER (script=adat_rainbow, aux_coef=0.5, total_timesteps=100000)": 0.2,
            "DER (script=adat_rainbow, aux_coef=1.0, total_timesteps=50000)": 0.3,
            "DER (script=rqdia_der_atari)": 0.4,
            "ADAT+": 0.5,
        }
    )
    assert "Budgets differ" in run_json(capsys)[1]


def test_steps_and_absent_settings_tell_rows_apart(capsys) -> None:
    add("freeway", 1, 0.0, steps=10, total_timesteps=20)
    add("freeway", 1, 0.0, steps=20)
    add("freeway", 1, 0.0, steps=20, new_flag=None)
    assert set(means(capsys)) == {"DER (steps=10)", "DER (steps=20)", "DER (new_flag=None)"}


def test_device_and_folder_are_not_settings(capsys) -> None:
    add("freeway", 1, 0.0, cuda=True, cudagraphs=True, run_dir="a")
    add("freeway", 2, 29.6, cuda=False, cudagraphs=False, run_dir=None)
    assert means(capsys) == {"DER": 0.5}


def test_missing_and_doubled_runs_are_named(capsys) -> None:
    first = add("freeway", 1, 0.0)
    add("freeway", 2, 29.6)
    double = add("freeway", 1, 1000.0)
    add("boxing", 1, 12.1)
    aggregates, notes = run_json(capsys)
    assert aggregates["DER"]["mean"][0] == pytest.approx(0.75)
    assert f"Doubled: DER, freeway, seed 1: {first} (score 0) counts, {double} (score 1000) is left out" in notes
    assert "Missing: DER has no run with seed 2 on boxing\n" in notes


def test_a_file_reached_twice_is_one_run(capsys) -> None:
    path = add("freeway", 1, 0.0)
    elsewhere = shutil.move(add("freeway", 2, 29.6).parent, "elsewhere")
    Path("runs/linked").symlink_to(Path(elsewhere).resolve())
    Path("runs/loop").symlink_to(Path("runs").resolve())
    Path("runs/alias").mkdir()
    Path("runs/alias/result.json").symlink_to(path.resolve())
    aggregates, notes = run_json(capsys, str(path.parent.resolve()), "runs")
    assert (aggregates["DER"]["mean"], notes) == ([0.5, 0, 1], "")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (b"", "not JSON"),
        (b'{"format": 1, "scr', "not JSON"),
        (b"\x80\x81\x82\x83", "not JSON"),
        (b"[]", "format is missing"),
        ({"format": 2}, "format is 2"),
        ({"script": "dqn"}, "script is 'dqn'"),
        ({"score": float("nan")}, "score is nan"),
        ({"score": "3"}, "score is '3'"),
        ({"seed": True}, "seed is True"),
        ({"args": None}, "args is None"),
        ({"evaluations": [{"step": 5, "returns": []}]}, "returns at step 5 is empty"),
        ({"evaluations": [{"step": 5, "returns": [None]}]}, "one of the returns at step 5 is None"),
        ({"script": "adat_ppo_procgen"}, "train_returns is missing"),
    ],
)
def test_a_damaged_run_is_named_and_left_out(capsys, damage, cause) -> None:
    add("freeway", 1, 29.6)
    path = add("freeway", 2, 0.0)
    if isinstance(damage, dict):
        damage = json.dumps(json.loads(path.read_text()) | damage).encode()
    path.write_bytes(damage)
    aggregates, notes = run_json(capsys)
    assert aggregates["DER"]["mean"] == [1, None, None]
    assert f"Damaged, left out: {path}: {cause}" in notes


def test_rows_and_published_scores_are_aggregated_over_the_same_games() -> None:
    for method in ("DER", "ADAT+"):
        add("freeway", 1, 14.8, method=method)
        add("freeway", 2, 14.8, method=method)
        add("tetris", 1, 77.0, method=method)
    add("boxing", 1, 12.1)
    page = run_page()
    assert "no normalising constants: tetris" in page
    assert "not every row has them: boxing (see ADAT+)" in page
    assert "| tetris | 77.0 (1) | 77.0 (1) |" in page
    assert "| DER | 100,000 |" + " 0.500 (0.500, 0.500) |" * 4 in page
    assert f"| DER, 20-step [2] | 100,000 | {27.9 / 29.6:.3f} | {27.9 / 29.6:.3f} | – | – |" in page
    assert "| DER, 20-step [2] | ADAT (Kim et al. 2022), Table 3" in page
    assert "SPR" not in page


def test_games_without_constants_have_a_page_and_no_json() -> None:
    add("tetris", 1, 77.0)
    assert "nothing to aggregate" in refusal("runs", "--json")
    assert "| tetris | 77.0 (1) |" in run_page()


def test_published_scores_that_lack_a_game_have_no_aggregate() -> None:
    add("bigfish", 1, 5.0, **PPO)
    add("maze", 1, 5.0, **PPO)
    comparison = Comparison(read_rows([Path("runs")], []), train=True)
    (entry,) = comparison.published(every_method=False)
    assert entry.mean["bigfish"] == 11.6
    assert comparison.published_aggregates(entry) == {}


def test_page_has_each_benchmarks_tables_and_says_what_is_scaled() -> None:
    add("bigfish", 1, 5.0, translate_rl=False, **PPO | {"steps": 1_000_000})
    add("cheetah_run", 1, 700.0, earlier={100_000: 300.0}, batch_size=32, action_repeat=None, **DRQ)
    Path("preface.md").write_text("# Our *runs*\n")
    page = run_page("--preface", "preface.md", "--all-published")
    sections = {part.partition("\n")[0]: part for part in page.split("\n### ")[1:]}
    assert "| bigfish | 5.0 (1) | 6.6 | 3.8 |" in sections["Procgen, test levels, at 1,000,000 agent steps"]
    assert "| bigfish | 10.0 (1) | 9.2 | 11.6 |" in sections["Procgen, training levels, at 1,000,000 agent steps"]
    assert "| cheetah_run | 300.0 (1) | 372.0 | 502.8 |" in sections["dm-control, at 100,000 control steps"]
    assert "| cheetah_run | 700.0 (1) | 777.3 |" in sections["dm-control, at 500,000 control steps"]
    assert "| Game | PPO, scaled | PPO+ADAT, at 40,000,000 steps [1] |" in page
    assert "| DrQ | scaled: batch_size=32 |" in page
    assert "\n# Our *runs*\n" in page
    assert "--total-timesteps 1000000 --aux-coef 1.0 --no-translate-rl\n" in page
    assert "--aux-coef 1.0 --batch-size 32\n" in page


def test_every_figure_is_written_and_users_text_stays_text() -> None:
    for name, scores in ((r"$\bad{$ |<b>*_", (1.0, 5.0)), ("plain", (3.0, 9.0))):
        for seed, score in enumerate(scores):
            add("freeway", seed, score, exp_name=name)  # as mathematics, the first name would raise
    page = run_page()
    odd = r"DER (exp_name=\$\\bad{\$ \|&lt;b&gt;\*\_)"
    assert "| freeway | 3.0 ± 2.8 (2) | 6.0 ± 4.2 (2) |" in page
    assert f"| DER (exp_name=plain) | {odd} | 0.750 (" in page
    for kind in ("curves", "aggregates", "profiles", "improvement", "ranks"):
        assert f"](atari_{kind}.png)" in page
        assert Path(f"report/atari_{kind}.png").read_bytes().startswith(b"\x89PNG")


def test_escape_disarms_links_and_line_breaks() -> None:
    assert escape("[a](b) `c`\n__d__ ms_pacman") == r"[a\](b) \`c\` \_\_d\_\_ ms_pacman"


def test_turning_a_pair_round_turns_its_interval() -> None:
    for seed, (worse, better) in enumerate([(1.0, 2.0), (3.0, 9.0)]):
        add("freeway", seed, worse, method="ADAT")
        add("freeway", seed, better, method="DER")
    ((x, y, chance),) = Comparison(read_rows([Path("runs")], [])).improvements
    assert (x.label, y.label, chance) == ("DER", "ADAT", (0.75, 0, 1))


def test_learning_curves_show_the_mean_and_sd_of_both_level_sets() -> None:
    add("bigfish", 1, 4.0, earlier={10: 1.0}, **PPO)
    add("bigfish", 2, 8.0, earlier={10: 1.0}, **PPO)
    rows = read_rows([Path("runs")], [])
    (axes,) = figures.learning_curves(rows, figures.colours_of(rows)).axes
    assert {line.get_linestyle(): list(line.get_ydata()) for line in axes.lines} == {"-": [1, 6], "--": [2, 12]}
    assert axes.collections[0].get_paths()[0].vertices[:, 1].max() == pytest.approx(6 + 8**0.5)


def test_many_rows_give_a_matrix_of_improvement() -> None:
    for n in range(7):
        add("freeway", 1, float(n), aux_coef=n)
    rows = read_rows([Path("runs")], [])
    (axes,) = figures.improvement(Comparison(rows), figures.colours_of(rows)).axes
    assert (axes.images[0].get_array().filled(0) == np.tri(7, k=-1)).all()


def test_a_single_run_is_not_aggregated() -> None:
    add("freeway", 1, 14.8)
    page = run_page()
    assert "| freeway | 0.500 |" in page and "IQM" not in page
    assert {path.name for path in Path("report").iterdir()} == {"report.md", "atari_curves.png"}
    add("amidar", 1, 5.8)
    assert "| DER | 100,000 | 0.250 |" in run_page()


def test_one_seed_gives_no_chance_of_winning_and_promises_no_interval() -> None:
    def add_seed(seed):
        for env in ("amidar", "freeway"):
            add(env, seed, 27.0, method="DER")
            add(env, seed, 26.8, method="ADAT")

    claims = ("Probability that", "atari_improvement.png", "atari_ranks.png", "bootstrap intervals")
    add_seed(1)
    page = run_page()
    assert "Aggregates over amidar, freeway." in page
    assert [claim for claim in claims if claim in page] == []
    add("freeway", 3, 27.0, method="DER")
    assert "Probability that" not in run_page()  # one second seed is not enough
    add_seed(2)
    page = run_page()
    assert [claim for claim in claims if claim not in page] == []


def test_a_second_report_replaces_its_own_files_alone() -> None:
    add("freeway", 1, 1.0)
    add("freeway", 2, 2.0)
    run_page()
    shutil.copy("report/atari_aggregates.png", "report/kept.png")
    shutil.rmtree("runs")
    Path("runs").mkdir()
    add("tetris", 1, 1.0)
    assert "freeway" not in run_page()
    assert {path.name for path in Path("report").iterdir()} == {"report.md", "atari_curves.png", "kept.png"}


@pytest.mark.parametrize("name", ["report.md", "atari_curves.png"])
def test_a_users_file_is_never_overwritten(name) -> None:
    add("tetris", 1, 1.0)
    Path("report").mkdir()
    Path("report", name).write_text("mine")
    assert f"{name} exists" in refusal("runs")
    assert {path.name: path.read_text() for path in Path("report").iterdir()} == {name: "mine"}


@pytest.mark.parametrize(
    ("argv", "cause"),
    [
        (["nowhere"], "nowhere is not a folder"),
        (["runs"], "no finished run"),
        (["runs", "--out", __file__], "is not a folder"),
        (["runs", "--preface", "absent.md"], "absent.md"),
        (["runs", "--step", "5"], "add --json"),
        (["runs", "--json", "--all-published"], "only with --out"),
    ],
)
def test_bad_input_names_its_cause(argv, cause) -> None:
    assert cause in refusal(*argv)
    assert not Path("report").exists()


@pytest.mark.parametrize(
    ("label", "printed"),
    [
        ("ADAT", 0.410),  # ADAT, Table 3
        ("CURL, best evaluation", 0.381),
        ("DER, 20-step", 0.285),
        ("OTRainbow", 0.264),
        ("DER+rQdia, best episode", 0.591),  # rQdia, Table 2
        ("CURL, rerun", 0.261),
        ("DrQ", 0.369),
    ],
)
def test_published_atari_scores_give_the_means_that_the_papers_print(label, printed) -> None:
    (entry,) = (entry for entry in ATARI.published if entry.label == label)
    assert len(entry.mean) == 26
    assert np.mean([ATARI.normalise(*score) for score in entry.mean.items()]) == pytest.approx(printed, abs=0.001)


def test_published_scores_have_a_source_and_known_games() -> None:
    for benchmark in (ATARI, PROCGEN, DMC):
        for entry in benchmark.published:
            assert entry.source and entry.measures
            assert all(benchmark.range(env) for env in entry.mean)
            assert entry.sd.keys() <= entry.mean.keys()
