"""tools/report.py as a user meets it: result.json files in; JSON, a page and figures out."""

import errno
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import report
from adat_rqdia.reports import figures
from adat_rqdia.reports.benchmarks import ATARI, DMC, PROCGEN
from adat_rqdia.reports.comparisons import Evaluation
from adat_rqdia.reports.page import escape
from adat_rqdia.reports.rows import group
from adat_rqdia.reports.runs import find_runs

RESULTS = Path(__file__).parents[2] / "results"
PPO = {"script": "adat_ppo_procgen", "method": "PPO", "steps": 40_000_000}
DRQ = {"script": "rqdia_drq_dmc", "method": "DrQ", "steps": 500_000}


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch) -> None:
    monkeypatch.chdir(tmp_path)
    Path("runs").mkdir()


@pytest.fixture
def undrawn(monkeypatch) -> None:
    """Saves the time that drawing takes, for tests of the page's text."""
    monkeypatch.setattr(figures.Figure, "savefig", lambda *args, **kwargs: None)


def add(env, seed, score, *, script="adat_rainbow", method="DER", steps=100_000, earlier=None, v2=None, **args) -> Path:
    """Write a finished run. `earlier` maps steps to mean returns; training levels score double.

    With `v2`, a dict of fields to set, the run has format 2.
    """
    levels = "ppo" in script and not (v2 or {}).get("own_env")
    evaluations = [
        {"step": step, "returns": [mean - 1, mean + 1]} | ({"train_returns": [2 * mean]} if levels else {})
        for step, mean in {**(earlier or {}), steps: score}.items()
    ]
    args = {"env": env, "seed": seed, "exp_name": script, "total_timesteps": steps, "aux_coef": 1.0} | args
    result = {"format": 1, "script": script, "method": method, "env": env, "seed": seed, "steps": steps}
    if v2 is not None:
        result |= {"format": 2, "trained_by": ["aaaaaaaa"], "file": f"{script}.py", "defaults": {}, "own_env": False}
        result |= v2
    path = Path("runs") / f"{len(list(Path('runs').iterdir())):02}" / "result.json"
    path.parent.mkdir()
    path.write_text(json.dumps(result | {"score": score, "evaluations": evaluations, "args": args}))
    return path


def evaluation_at(step, train=False) -> Evaluation:
    (rows,) = group(list(find_runs([Path("runs")], [])), False, [])
    return Evaluation(rows, step, train)


def written(folder="report") -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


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
    gap = pytest.approx([0.5, 0, 1])
    assert json.loads(done.stdout) == {
        "DER": {"mean": spread, "median": spread, "iqm": spread, "optimality_gap": gap, "games": ["freeway"]}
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
            "DER (script=adat_rainbow, aux_coef=1.0)": 0.1,
            "DER (script=adat_rainbow, aux_coef=0.5)": 0.2,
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
    assert set(means(capsys)) == {"DER (steps=10)", "DER", "DER (new_flag=None)"}


def test_rows_whose_labels_would_be_equal_are_all_kept(capsys) -> None:
    add("freeway", 1, 0.0, aux_coef=1)
    add("freeway", 1, 29.6, aux_coef="1")
    add("bigfish", 1, 40.0, **PPO | {"method": "Idea"})
    add("hopper_hop", 1, 500.0, **DRQ | {"method": "Idea"})
    assert means(capsys) == {"DER (aux_coef=1)": 0, "DER (aux_coef=1) #2": 1, "Idea": 1, "Idea on dm-control": 0.5}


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
        ({"format": 3}, "format is 3"),
        ({"format": 2}, "own_env is missing"),
        ({"format": 2, "own_env": False, "file": "a.py", "trained_by": "a"}, "trained_by is 'a'"),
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


def test_rows_and_published_scores_are_aggregated_over_the_same_games(undrawn) -> None:
    for method in ("DER", "ADAT+"):
        add("freeway", 1, 14.8, method=method)
        add("freeway", 2, 14.8, method=method)
        add("tetris", 1, 77.0, method=method)
    add("boxing", 1, 12.1)
    page = run_page()
    assert "no normalising constants: tetris" in page
    own, shared = page.split("Aggregates over ")[1:]
    assert own.startswith("boxing, freeway.") and "| DER | 100,000 | 0.750 |" in own and "| ADAT+ | 100" not in own
    assert shared.startswith("freeway,") and "| ADAT+ | DER | 0.500 (" in shared
    assert "| tetris | 77.0 (1) | 77.0 (1) |" in page
    assert "| DER | 100,000 |" + " 0.500 (0.500, 0.500) |" * 4 in shared
    assert f"| DER, 20-step [2] | 100,000 | {27.9 / 29.6:.3f} | {27.9 / 29.6:.3f} | – | – |" in shared
    assert "| DER, 20-step [2] | ADAT (Kim et al. 2022), Table 3" in page
    assert "SPR" not in page


def test_games_without_constants_have_a_page_and_no_json() -> None:
    add("tetris", 1, 77.0)
    assert "nothing to aggregate" in refusal("runs", "--json")
    assert "| tetris | 77.0 (1) |" in run_page()


def test_published_scores_that_lack_a_game_have_no_aggregate() -> None:
    add("bigfish", 1, 5.0, **PPO)
    add("maze", 1, 5.0, **PPO)
    evaluation = evaluation_at(40_000_000, train=True)
    (comparison,), (entry,) = evaluation.comparisons(), evaluation.published(every_method=False)
    assert entry.mean["bigfish"] == 11.6
    assert comparison.published_aggregates(entry) == {}


def test_page_has_each_benchmarks_tables_and_says_what_is_scaled(undrawn) -> None:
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


@pytest.mark.parametrize(("fraction", "size"), [(1.0, "the paper's"), (0.15, "scaled: rqdia_action_fraction=0.15")])
def test_pairing_fewer_actions_is_scaled(fraction, size, undrawn) -> None:
    add("cheetah_run", 1, 700.0, batch_size=128, rqdia_action_fraction=fraction, **DRQ)
    assert f"| DrQ | {size} |" in run_page()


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
    ((x, y, chance),) = evaluation_at(100_000).comparisons()[0].improvements()
    assert (x.label, y.label, chance) == ("DER", "ADAT", (0.75, 0, 1))


def test_learning_curves_show_the_mean_and_sd_of_both_level_sets() -> None:
    add("bigfish", 1, 4.0, earlier={10: 1.0}, **PPO)
    add("bigfish", 2, 8.0, earlier={10: 1.0}, **PPO)
    evaluation = evaluation_at(40_000_000)
    (axes,) = figures.learning_curves(evaluation, figures.colours_of(evaluation.rows)).axes
    assert {line.get_linestyle(): list(line.get_ydata()) for line in axes.lines} == {"-": [1, 6], "--": [2, 12]}
    assert axes.collections[0].get_paths()[0].vertices[:, 1].max() == pytest.approx(6 + 8**0.5)


def test_many_rows_give_a_matrix_of_improvement() -> None:
    for n in range(7):
        add("freeway", 1, float(n), aux_coef=n)
        add("freeway", 2, float(n), aux_coef=n)
    (comparison,) = evaluation_at(100_000).comparisons()
    (axes,) = figures.improvement(comparison, comparison.improvements(), figures.colours_of(comparison.rows)).axes
    assert (axes.images[0].get_array().filled(0) == np.tri(7, k=-1)).all()


def test_a_single_run_is_not_aggregated(undrawn) -> None:
    add("freeway", 1, 14.8)
    page = run_page()
    assert "| freeway | 0.500 |" in page and "IQM" not in page
    assert {path.name for path in Path("report").iterdir()} == {"report.md", "atari_curves.png"}
    add("amidar", 1, 5.8)
    assert "| DER | 100,000 | 0.250 |" in run_page()


def test_one_seed_gives_no_chance_of_winning_and_promises_no_interval(undrawn) -> None:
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


def test_a_stray_trial_changes_nothing_about_the_published_rows(capsys) -> None:
    def atari_section(page) -> str:
        return page.partition("### Atari, at 100,000 agent steps")[2].partition("\n#")[0]

    for folder in [*RESULTS.glob("*__adat_rainbow__*"), *RESULTS.glob("*__rqdia_der_atari__*")]:
        if json.loads((folder / "result.json").read_bytes())["format"] == 1:  # a set that new runs do not join
            shutil.copytree(folder, Path("runs", folder.name))
    before, section = run_json(capsys, "--out", "before")[0], atari_section(Path("before/report.md").read_text("utf-8"))
    assert [round(before[row]["mean"][0], 3) for row in ("ADAT+", "DER")] == [0.519, 0.431]
    assert before["DER"]["games"] == ["amidar", "assault", "freeway", "kangaroo"]
    assert "| ADAT+ | DER | 0.594 (" in section
    drawn = {name: content for name, content in written("before").items() if name != "report.md"}
    assert len(drawn) == 5
    for env, method, v2 in (("freeway", "ADAT+", None), ("ms_pacman", "DER", {"defaults": {"whole_frame": False}})):
        trial = add(env, 3, 0.0, method=method, steps=6, v2=v2)
        after, notes = run_json(capsys, "--out", env)
        assert {row: after.pop(row) for row in before} == before
        assert [values["games"] for values in after.values()] == [[env]]
        assert atari_section(Path(env, "report.md").read_text("utf-8")) == section
        assert [name for name in drawn if written(env)[name] != drawn[name]] == []
        assert "Missing" not in notes
        shutil.rmtree(trial.parent)


def test_each_pair_of_rows_is_compared_on_the_games_that_it_shares(capsys) -> None:
    games = {"A": ["amidar", "boxing", "freeway"], "B": ["boxing", "freeway", "pong"], "C": ["freeway"], "D": ["hero"]}
    for method, envs in games.items():
        for env in envs:
            add(env, 1, 5.0, method=method)
    assert {row: values["games"] for row, values in run_json(capsys)[0].items()} == games
    compared = {" ".join(found.games): "".join(found.scores) for found in evaluation_at(100_000).comparisons()}
    assert compared == {
        "amidar boxing freeway": "A",
        "boxing freeway pong": "B",
        "boxing freeway": "AB",
        "freeway": "ABC",
        "hero": "D",
    }


def test_a_row_with_one_seed_takes_nothing_from_the_others() -> None:
    for seed, method in ((1, "B"), (2, "B"), (1, "C"), (2, "C"), (1, "A")):
        add("freeway", seed, 5.0, method=method)
    (comparison,) = evaluation_at(100_000).comparisons()
    assert [(x.label, y.label) for x, y, _ in comparison.improvements()] == [("B", "C")]
    assert figures.colours_of(comparison.rows).items() > figures.colours_of(comparison.repeated).items()
    ranks = figures.ranks(comparison, figures.colours_of(comparison.rows))
    assert ranks.get_suptitle() == "Atari, at 100,000 agent steps: freeway"
    assert [text.get_text() for text in ranks.legends[0].texts] == ["B", "C"]


def test_a_longer_run_is_compared_at_the_shorter_budget(undrawn) -> None:
    add("freeway", 1, 1.0, method="A")
    add("freeway", 1, 9.0, method="B", steps=200_000, earlier={100_000: 2.0})
    long, short = run_page().split("### Atari, at ")[1:]
    assert long.startswith("200,000") and "| freeway | 9.0 (1) | 0.0 |" in long and "(atari_curves.png)" in long
    assert "| freeway | 1.0 (1) | 2.0 (1) |" in short and "(atari_2_curves.png)" in short


def test_runs_of_other_code_are_pooled_only_when_allowed(capsys, undrawn) -> None:
    add("freeway", 1, 0.0)
    add("freeway", 2, 14.8, v2={"trained_by": ["format-1", "aaaaaaaa"]})
    add("freeway", 3, 29.6, v2={})
    assert means(capsys) == {
        "DER (code=format-1)": 0,
        "DER (code=format-1 then aaaaaaaa)": 0.5,
        "DER (code=aaaaaaaa)": 1,
    }
    assert run_json(capsys)[1].count("--allow-edits pools them") == 1
    assert means(capsys, "--allow-edits") == {"DER": 0.5}
    page = run_page("--allow-edits")
    assert "adat_rainbow.py, format-1 (1 of the runs); adat_rainbow.py, format-1 then aaaaaaaa (1 of" in page
    assert "pools them" not in page


@pytest.mark.parametrize(
    ("exp_name", "labels"),
    [
        ("idea", {"DER (exp_name=adat_rainbow)", "DER (exp_name=idea)"}),
        ("adat_rainbow", {"DER (file=adat_rainbow.py)", "DER (file=my idea.py)"}),
    ],
)
def test_a_copy_is_named_readably_and_has_its_own_command(capsys, undrawn, exp_name, labels) -> None:
    add("freeway", 1, 0.0, v2={})
    copy = {"file": "my idea.py", "trained_by": ["bbbbbbbb"], "defaults": {"idea_coef": 0.5}}
    add("freeway", 2, 29.6, v2=copy, exp_name=exp_name, idea_coef=0.5)
    assert set(means(capsys)) == labels
    assert "| the paper's | my idea.py, bbbbbbbb |" in run_page()
    for flags in ([], ["--allow-edits"]):
        commands = [line for line in run_page(*flags).splitlines() if line.startswith("    python")]
        assert {line.partition(" --env")[0].strip(): "--idea-coef 0.5" in line for line in commands} == {
            "python adat_rainbow.py": False,
            "python 'my idea.py'": True,
        }


def test_a_setting_that_an_older_run_lacks_counts_as_its_default(capsys) -> None:
    new = {"defaults": {"env": "hopper_hop", "seed": 1, "bf16": False}}
    add("hopper_hop", 1, 100.0, **DRQ)
    add("hopper_hop", 2, 300.0, v2=new, bf16=False, **DRQ)
    assert set(means(capsys)) == {"DrQ (code=format-1)", "DrQ (code=aaaaaaaa)"}
    assert means(capsys, "--allow-edits") == pytest.approx({"DrQ": 0.2})
    add("hopper_hop", 3, 900.0, v2=new, bf16=True, **DRQ)
    add("hopper_hop", 4, 500.0, v2={"file": "idea.py", "defaults": {"bf16": True}}, bf16=True, **DRQ)
    assert means(capsys, "--allow-edits") == pytest.approx({"DrQ (bf16=False)": 0.2, "DrQ (bf16=True)": 0.7})


@pytest.mark.parametrize(
    ("env", "run", "name", "value"),
    [("freeway", {}, "sticky_actions", True), ("freeway", {}, "whole_frame", True), ("maze", PPO, "num_levels", 0)],
)
def test_another_protocol_is_never_called_the_papers(capsys, undrawn, env, run, name, value) -> None:
    add(env, 1, 5.0, v2={"defaults": {name: value}}, **run, **{name: value})  # a copy with another default
    method = run.get("method", "DER")
    assert set(means(capsys)) == {f"{method} ({name}={value})"}
    add(env, 2, 5.0, **run)
    page = run_page("--allow-edits")
    assert f"| {method} ({name}={value}) | other protocol: {name}={value} |" in page
    assert f"| {method} | the paper's |" in page


def test_hard_mode_is_not_normalised_with_easy_ranges(capsys, undrawn) -> None:
    add("bigfish", 1, 40.0, v2={}, distribution_mode="easy", **PPO)
    add("bigfish", 1, 7.0, v2={}, distribution_mode="hard", **PPO)
    assert means(capsys) == {"PPO": 1}
    hard = run_page().partition("## Procgen outside easy mode")[2]
    assert "| Game | PPO (distribution_mode=hard) |\n| --- | --: |\n| bigfish | 7.0 (1) |\n" in hard
    assert "| bigfish | 14.0 (1) |" in hard and "Normalised" not in hard


def test_own_environments_have_returns_and_curves(capsys) -> None:
    own = {"own_env": True}
    add("freeway", 1, 29.6, v2={})
    add("examples.catch:Catch-v0", 1, 0.5, v2=own)
    add("examples.catch:Catch-v0", 2, 1.5, v2=own)
    add("me/Cart-v1", 1, 20.0, v2=own, **PPO | {"steps": 100_000})
    add("Pendulum-v1", 1, -900.0, v2=own, **DRQ | {"steps": 100_000})
    assert means(capsys) == {"DER": 1}
    page = run_page()
    section = page.partition("## Own environments")[2]
    assert "| Game | DER | DrQ | PPO |\n" in section and "| Pendulum-v1 | – | -900.0 (1) | – |\n" in section
    assert "| examples.catch:Catch-v0 | 1.0 ± 0.7 (2) | – | – |\n| me/Cart-v1 | – | – | 20.0 (1) |\n" in section
    assert [word for word in ("the paper's", "scaled", "Aggregates over", "Min") if word in section] == []
    assert "Missing" not in page
    assert set(written()) == {"report.md", "atari_curves.png", "own_curves.png"}


def test_a_full_disk_leaves_the_last_report_whole(monkeypatch) -> None:
    def fill_up(path, content) -> None:
        with path.open("wb") as file:
            file.write(content[:20] if path.name == "report.md" else content)
        if path.name == "report.md":
            raise OSError(errno.ENOSPC, "No space left on device")

    add("tetris", 1, 1.0)
    run_page()
    before = written()
    add("tetris", 2, 3.0)
    with monkeypatch.context() as full:
        full.setattr(Path, "write_bytes", fill_up)
        assert refusal("runs") == "error: cannot write to report: No space left on device"
    assert written() == before
    assert "| tetris | 2.0 ± 1.4 (2) |" in run_page()


def test_empty_files_under_the_reports_names_are_replaced() -> None:
    add("tetris", 1, 1.0)
    Path("report").mkdir()
    for name in ("report.md", "atari_curves.png", "mine.png"):
        Path("report", name).touch()
    run_page()
    heads = {name: content[:4] for name, content in written().items()}
    assert heads == {"report.md": b"<!--", "atari_curves.png": b"\x89PNG", "mine.png": b""}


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
