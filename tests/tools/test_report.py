"""The report as a user meets it: result.json files in; JSON, a page and figures out."""

import errno
import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import report
from adat_rqdia.reports import figures
from adat_rqdia.reports.benchmarks import ATARI, DMC, PROCGEN
from adat_rqdia.reports.text import escape, number

PPO = {"script": "adat_ppo_procgen", "method": "PPO", "steps": 40_000_000}
DRQ = {"script": "rqdia_drq_dmc", "method": "DrQ", "steps": 500_000}
OWN = {"own_env": True}
COPY = {"file": "my idea.py", "trained_by": ["bbbbbbbb"], "defaults": {"idea_coef": 0.5}}


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("runs").mkdir()


@pytest.fixture
def drawn(monkeypatch):
    """The figures by file name, without the time that rendering takes."""
    found = {}

    def keep(figure, path, **options):
        found[path.name] = figure
        path.touch()

    monkeypatch.setattr(figures.Figure, "savefig", keep)
    return found


def add(env, seed, score, *, script="adat_rainbow", method="DER", steps=100_000, earlier=(), v2=None, **args):
    """Write a run of format 1, or of format 2 with the fields `v2`. Training levels score double."""
    evaluations = [
        {"step": step, "returns": [mean - 1, mean + 1]}
        | ({"train_returns": [2 * mean]} if "ppo" in script else {})
        for step, mean in (dict(earlier) | {steps: score}).items()
    ]
    args = {"env": env, "seed": seed, "exp_name": script, "total_timesteps": steps, "aux_coef": 1.0} | args
    result = dict(format=1, script=script, method=method, env=env, seed=seed, steps=steps, score=score)
    if v2 is not None:
        result |= (
            dict(format=2, trained_by=["aaaaaaaa"], file=f"{script}.py", defaults={}, own_env=False) | v2
        )
    path = Path("runs", f"{len(os.listdir('runs')):02}", "result.json")
    path.parent.mkdir()
    path.write_text(json.dumps(result | {"evaluations": evaluations, "args": args}))
    return path


def run_json(capsys, *argv):
    capsys.readouterr()
    report.main(["runs", *argv, "--json"])
    out, err = capsys.readouterr()
    return json.loads(out), err


def means(capsys, *argv):
    return {label: metrics["mean"][0] for label, metrics in run_json(capsys, *argv)[0].items()}


def run_page(*argv):
    report.main(["runs", *argv])
    return Path("report/report.md").read_text("utf-8")


def refusal(*argv):
    with pytest.raises(SystemExit) as stop:
        report.main(argv)
    return stop.value.code


def written():
    return {path.name: path.read_bytes() for path in Path("report").iterdir()}


def test_the_command_prints_json_alone_and_imports_no_torch():
    add("freeway", 1, 0.0, earlier={50_000: 900.0})  # the last evaluation counts, not the best
    add("freeway", 2, 44.4).with_name("sweep.json").write_text("{}")
    Path("runs/stopped").mkdir()
    Path("runs/stopped/settings.json").write_text("{}")
    command = [sys.executable, "-X", "importtime", report.__file__, "runs", "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    same = [0.75, 0, 1.5]
    expected = {
        "mean": same,
        "median": same,
        "iqm": same,
        "optimality_gap": [0.5, 0, 1],
        "games": ["freeway"],
    }
    assert json.loads(done.stdout) == {"DER": expected}
    assert f"Unfinished, left out: {Path('runs/stopped')}" in done.stderr
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "pandas" in imported and "torch" not in imported
    assert not Path("report").exists()


def test_an_idea_on_a_users_environment_has_digits_intervals_and_a_chance_of_improvement(capsys, drawn):
    for seed, (plain, idea) in enumerate([(0.30, 0.33), (0.35, 0.36), (0.46, 0.54)]):
        add("Catch-v0", seed, plain, v2=OWN)
        add("Catch-v0", seed, idea, v2=OWN | COPY, idea_coef=0.5)
    found, _ = run_json(capsys)
    assert list(found) == ["DER", "DER (idea_coef=0.5)"]
    # Of the 27 resamples, one is all the worst seed and one all the best: each is more than 2.5%.
    assert found["DER"] == {
        "mean": [0.37, 0.30, 0.46],
        "median": [0.35, 0.30, 0.46],
        "iqm": [0.37, 0.30, 0.46],
        "optimality_gap": [None, None, None],
        "games": ["Catch-v0"],
    }
    page = run_page()
    assert "| Catch-v0 | 0.370 ± 0.0819 (3) | 0.410 ± 0.114 (3) |" in page
    assert "| DER (idea_coef=0.5) | 0.410 (0.330, 0.540) | 0.360 (0.330, 0.540) |" in page
    assert "| DER (idea_coef=0.5) over DER | 0.667 (" in page  # it wins 6 of the 9 pairs
    assert "Optimality gap" not in page and "the paper's" not in page
    assert set(drawn) == {
        f"own_{x}.png" for x in ("curves", "aggregates", "profiles", "improvement", "ranks")
    }


def test_games_without_a_range_are_never_averaged_together(capsys):
    for env, score in {"A-v0": -900.0, "B-v0": 3.0}.items():
        add(env, 1, score, v2=OWN, method="Idea")
    add("A-v0", 2, -700.0, v2=OWN, method="Idea")
    add("freeway", 1, 14.8)
    add("tetris", 1, 77.0)
    add("bigfish", 1, 7.0, distribution_mode="hard", **PPO)
    expected = {"Idea on A-v0": -800, "Idea on B-v0": 3, "DER": 0.5, "DER on tetris": 77}
    assert means(capsys) == expected | {"PPO (distribution_mode=hard)": 7}
    assert run_json(capsys)[0]["Idea on A-v0"]["median"] == [-800, -900, -700]


@pytest.mark.parametrize(
    ("value", "text"),
    [(0.41, "0.410"), (-0.000358, "-0.000358"), (-0.0, "0.0"), (-1e-17, "0.0"), (12360.04, "12,360.0")],
)
def test_numbers_have_three_significant_digits_and_zero_has_no_sign(value, text):
    assert number(value) == text


def test_each_benchmark_has_its_normalisation(capsys):
    add("pong", 1, -3.05)
    add("plunder", 1, 9.6, **PPO)
    add("hopper_hop", 1, 700.0, earlier={100_000: 300.0}, **DRQ)
    assert means(capsys) == pytest.approx({"DER": 0.5, "PPO": 0.2, "DrQ": 0.7})
    assert means(capsys, "--train-levels") == pytest.approx({"PPO": 14.7 / 25.5})
    found, notes = run_json(capsys, "--step", "100000")
    assert {row: x["iqm"] for row, x in found.items()} == {"DER": [0.5, None, None], "DrQ": [0.3, None, None]}
    assert "no such evaluation: PPO" in notes
    assert "no run has the evaluation" in refusal("runs", "--json", "--step", "7")


def test_a_label_names_what_differs_and_a_short_trial_renames_no_row(capsys):
    add("freeway", 1, 2.96, sizes=[1, 2])
    add("freeway", 2, 5.92, sizes=[1, 2], aux_coef=0.5)
    add("freeway", 3, 8.88, sizes=[1, 2], steps=50)
    add("freeway", 4, 11.84, script="rqdia_der_atari")
    add("freeway", 5, 14.8, method="ADAT+", aux_coef=3.0, cuda=True, run_dir="a")
    add("freeway", 6, 14.8, method="ADAT+", aux_coef=3, cuda=False, run_dir="b")
    assert means(capsys) == {
        "DER (script=adat_rainbow, aux_coef=1.0)": 0.1,
        "DER (script=adat_rainbow, aux_coef=0.5)": 0.2,
        "DER (script=adat_rainbow, aux_coef=1.0, total_timesteps=50)": 0.3,
        "DER (script=rqdia_der_atari)": 0.4,
        "ADAT+": 0.5,
    }


def test_rows_whose_labels_would_be_equal_are_all_kept(capsys):
    add("freeway", 1, 0.0, aux_coef=1)
    add("freeway", 1, 29.6, aux_coef="1")
    add("bigfish", 1, 40.0, **PPO | {"method": "Idea"})
    add("hopper_hop", 1, 500.0, **DRQ | {"method": "Idea"})
    expected = {"DER (aux_coef=1)": 0, "DER (aux_coef=1) #1": 1, "Idea": 1, "Idea on dm-control": 0.5}
    assert means(capsys) == expected


@pytest.mark.parametrize(
    ("file", "pooled"),
    [("my idea.py", {"DER": 0, "DER (idea_coef=0.5)": 1}), ("adat_rainbow.py", {"DER": 0.5})],
)
def test_a_flag_that_only_an_edit_has_is_shown_even_at_its_default(capsys, drawn, file, pooled):
    add("freeway", 1, 0.0, v2={})
    add("freeway", 2, 29.6, v2=COPY | {"file": file}, idea_coef=0.5)
    assert means(capsys) == {"DER": 0, "DER (idea_coef=0.5)": 1}
    assert means(capsys, "--allow-edits") == pooled
    commands = [shlex.split(line) for line in run_page().splitlines() if line.startswith("    python")]
    assert [(words[1], words[-2]) for words in commands] == [
        ("adat_rainbow.py", "--aux-coef"),
        (file, "--idea-coef"),
    ]


def test_other_code_is_pooled_only_when_allowed_and_a_later_flag_splits_nothing(capsys):
    add("freeway", 1, 0.0)
    add("freeway", 2, 14.8, v2={"trained_by": ["format-1", "aaaaaaaa"]}, whole_frame=False)
    add("freeway", 3, 29.6, v2={}, v_min=-10, v_max=10.0)
    codes = {"format-1": 0, "format-1 then aaaaaaaa": 0.5, "aaaaaaaa": 1}
    assert means(capsys) == {f"DER (code={code})": mean for code, mean in codes.items()}
    assert run_json(capsys)[1].count("--allow-edits pools them") == 1
    assert means(capsys, "--allow-edits") == {"DER": 0.5}
    add("freeway", 4, 0.0, v2={}, v_min=-50.0, v_max=10.0)
    assert means(capsys, "--allow-edits") == {"DER (v_min=-10.0)": 0.5, "DER (v_min=-50.0)": 0}


def test_a_repeated_run_counts_once_by_the_newest_and_the_page_says_so(capsys, drawn):
    first, second = add("freeway", 1, 2.96, v2={}), add("freeway", 1, 5.92, v2={})
    assert means(capsys) == {"DER": 0.1}  # neither has a time, so the first by path
    report.main([str(second.parent), str(first.parent), "--json"])
    assert json.loads(capsys.readouterr().out)["DER"]["mean"][0] == 0.1
    now = 1_800_000_000
    _, newest, _ = (
        add("freeway", 1, 2.96 * n, v2={"id": str(now + t / 10)}) for n, t in ((3, 0), (4, 2), (5, 1))
    )
    assert means(capsys) == {"DER": 0.4}
    page = run_page()
    assert "| freeway | 11.8 (1) |" in page
    assert escape(f"Doubled: DER, freeway, seed 1: the newest, {newest} (score 11.84), counts") in page


def test_a_missing_run_is_named_and_its_game_weighs_no_less(capsys):
    add("freeway", 1, 0.0)
    add("freeway", 2, 29.6)
    add("boxing", 1, 12.1)
    found, notes = run_json(capsys)
    assert found["DER"]["mean"] == [0.75, None, None]
    assert notes == "Missing: DER has no run with seed 2 on boxing\n"


def test_a_file_reached_twice_is_one_run(capsys):
    path = add("freeway", 1, 0.0)
    elsewhere = shutil.move(add("freeway", 2, 29.6).parent, "elsewhere")
    Path("runs/linked").symlink_to(Path(elsewhere).resolve())
    Path("runs/loop").symlink_to(Path("runs").resolve())
    Path("runs/alias").mkdir()
    Path("runs/alias/result.json").symlink_to(path.resolve())
    found, notes = run_json(capsys, str(path.parent.resolve()), "runs")
    assert (found["DER"]["mean"], notes) == ([0.5, 0, 1], "")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (b'{"format": 1, "scr', "JSONDecodeError"),
        (b"\x80\x81\x82\x83", "can't decode"),
        (b"[]", "list"),
        ({"format": 4}, "format is 4"),
        ({"script": "dqn"}, "dqn"),
        ({"score": float("nan")}, "not finite"),
        ({"score": "3"}, "not str"),
        ({"seed": True}, "seed"),
        ({"id": 12}, "id"),
        ({"args": None}, "args"),
        ({"evaluations": [{"step": 5, "returns": []}]}, "at least one"),
        ({"evaluations": [{"step": 5, "returns": [None]}]}, "NoneType"),
    ],
)
def test_a_damaged_run_is_named_and_left_out(capsys, damage, cause):
    add("freeway", 1, 29.6)
    path = add("freeway", 2, 0.0)
    if isinstance(damage, dict):
        damage = json.dumps(json.loads(path.read_text()) | damage).encode()
    path.write_bytes(damage)
    found, notes = run_json(capsys)
    assert found["DER"]["mean"] == [1, None, None]
    assert notes.startswith(f"Damaged, left out: {path}: ") and cause in notes


def test_rows_and_published_scores_are_aggregated_over_the_same_games(drawn):
    for method in ("DER", "ADAT+"):
        add("freeway", 1, 14.8, method=method)
        add("freeway", 2, 14.8, method=method)
    add("boxing", 1, 12.1)
    page = run_page()
    own, shared = page.split("Human-normalised score over ")[1:]
    assert own.startswith("boxing, freeway.") and "| DER | 0.750 |" in own and "| ADAT+ |" not in own
    assert "Probability" not in own  # one seed on boxing
    assert shared.startswith("freeway.") and "| ADAT+ over DER | 0.500 (0.500, 0.500) |" in shared
    assert f"| Published: DER, 20-step | {27.9 / 29.6:.3f} | {27.9 / 29.6:.3f} | – | – |" in shared
    assert "SPR" not in page and "Published: SPR" in run_page("--all-published")
    assert {"atari_aggregates.png", "atari_2_aggregates.png"} < set(drawn)


def test_each_pair_of_rows_is_compared_on_the_games_that_it_shares(drawn):
    for method, envs in {"A": "amidar boxing freeway", "B": "boxing freeway pong", "C": "hero krull"}.items():
        for env in envs.split():
            add(env, 1, 5.0, method=method)
    tables = run_page().split("Human-normalised score over ")[1:]
    compared = {x.partition(".")[0]: [row for row in "ABC" if f"| {row} |" in x] for x in tables}
    assert compared == {
        "amidar, boxing, freeway": ["A"],
        "boxing, freeway, pong": ["B"],
        "boxing, freeway": ["A", "B"],
        "hero, krull": ["C"],
    }


def test_a_longer_run_is_compared_at_the_shorter_budget(drawn):
    add("freeway", 1, 1.0, method="A")
    add("freeway", 1, 9.0, method="B", steps=200_000, earlier={100_000: 2.0})
    long, short = run_page().split("### Atari, at ")[1:]
    assert long.startswith("200,000") and "| freeway | 9.00 (1) |\n" in long
    assert "| freeway | 1.00 (1) | 2.00 (1) |" in short
    assert set(drawn) == {"atari_curves.png", "atari_2_curves.png"}


def test_the_page_has_each_benchmarks_tables_and_says_what_is_not_the_papers(drawn):
    add("bigfish", 1, 5.0, translate_rl=False, num_levels=0, **PPO | {"steps": 1_000_000})
    add("maze", 1, 5.0, translate_rl=False, num_levels=0, **PPO | {"steps": 1_000_000})
    add("cheetah_run", 1, 700.0, earlier={100_000: 300.0}, batch_size=32, action_repeat=None, **DRQ)
    add("freeway", 1, 1.0)
    Path("preface.md").write_text("# Our *runs*\n")
    page = run_page("--preface", "preface.md")
    sections = {part.partition("\n")[0]: part for part in page.split("\n### ")[1:]}
    assert "| bigfish | 5.00 (1) | 3.80 |" in sections["Procgen, test levels, at 1,000,000 agent steps"]
    assert "| bigfish | 10.0 (1) | 11.6 |" in sections["Procgen, training levels, at 1,000,000 agent steps"]
    assert "| cheetah_run | 300.0 (1) | 361.0 |" in sections["dm-control, at 100,000 control steps"]
    assert "| cheetah_run | 700.0 (1) | 679.9 |" in sections["dm-control, at 500,000 control steps"]
    assert "| Game | PPO (num_levels=0), scaled | Published: PPO, at 40,000,000 |" in page
    assert "\n| Published: PPO" not in page  # it lacks maze, so it has no aggregate
    assert "| scaled: total_timesteps=1000000; other protocol: num_levels=0 |" in page
    assert "| DrQ | scaled: batch_size=32 |" in page and "| DER | the paper's |" in page
    assert "\n# Our *runs*\n" in page
    assert "--no-translate-rl --num-levels 0\n" in page and "--aux-coef 1.0 --batch-size 32\n" in page
    assert {"procgen_test_aggregates.png", "procgen_train_aggregates.png"} < set(drawn)


def test_figures_show_the_means_sds_and_ranks(drawn):
    for seed, score in enumerate((4.0, 8.0)):
        add("bigfish", seed, score, earlier={10: 1.0}, **PPO)
        add("bigfish", seed, 1.0, **PPO | {"method": "Worse"})
    run_page()
    (curves,) = drawn["procgen_curves.png"].axes
    assert {x.get_linestyle(): list(x.get_ydata()) for x in curves.lines[:2]} == {"-": [1, 6], "--": [2, 12]}
    assert curves.collections[0].get_paths()[0].vertices[:, 1].max() == pytest.approx(6 + 8**0.5)
    (ranks,) = drawn["procgen_test_ranks.png"].axes
    assert [line.get_xydata().tolist() for line in ranks.lines] == [[[1, 1], [2, 0]], [[1, 0], [2, 1]]]
    (bar,) = drawn["procgen_test_aggregates.png"].axes[0].collections[0].get_segments()
    assert bar[:, 0] == pytest.approx([3 / 39, 7 / 39])


def test_users_text_stays_text():
    odd = "$\\bad{$ |<b>*_\n[a](b)"  # as mathematics in a figure, it would raise
    for name in (odd, "plain"):
        for seed in (1, 2):
            add("$\\bad{$-v0", seed, float(seed), v2=OWN, exp_name=name)
    page = run_page()
    assert r"| DER (exp_name=\$\\bad{\$ \|&lt;b&gt;\*\_ [a\](b)) | 1.50 (1.00, 2.00) |" in page
    assert "--exp-name '$\\bad{$ |<b>*_\n    [a](b)' " in page
    assert [content[:4] for name, content in written().items() if name != "report.md"] == [b"\x89PNG"] * 5


def test_a_second_report_replaces_its_own_and_empty_files_alone():
    first = add("A-v0", 1, 1.0, v2=OWN)
    run_page()
    shutil.copy("report/own_curves.png", "report/kept.png")
    Path("report/atari_curves.png").touch()
    first.unlink()
    add("tetris", 1, 1.0)
    assert "A-v0" not in run_page()
    heads = {name: content[:4] for name, content in written().items()}
    assert heads == {"report.md": b"<!--", "atari_curves.png": b"\x89PNG", "kept.png": b"\x89PNG"}


def test_a_full_disk_leaves_the_last_report_whole(monkeypatch):
    def fill_up(path, *_):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    add("tetris", 1, 1.0)
    run_page()
    before = written()
    add("zaxxon", 1, 3.0)
    monkeypatch.setattr(Path, "write_text", fill_up)
    assert "No space left on device" in refusal("runs")
    assert written() == before


@pytest.mark.parametrize("name", ["report.md", "atari_curves.png"])
def test_a_users_file_is_never_overwritten(name, drawn):
    add("tetris", 1, 1.0)
    Path("report").mkdir()
    Path("report", name).write_text("mine")
    assert f"{name} exists" in refusal("runs")
    assert written() == {name: b"mine"}


@pytest.mark.parametrize(
    ("argv", "cause"),
    [
        (["nowhere"], "nowhere is not a folder"),
        (["runs"], "no finished run"),
        (["runs", "--out", __file__], "is not a folder"),
        (["runs", "--preface", "absent.md"], "absent.md"),
        (["runs", "--preface", "wide.md"], "wide.md is not UTF-8"),
        (["runs", "--step", "5"], "add --json"),
        (["runs", "--json", "--all-published"], "only with --out"),
    ],
)
def test_bad_input_names_its_cause(argv, cause):
    Path("wide.md").write_text("# Title", "utf-16")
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
def test_published_atari_scores_give_the_means_that_the_papers_print(label, printed):
    (entry,) = (entry for entry in ATARI.published if entry.label == label)
    assert len(entry.mean) == 26
    assert np.mean([ATARI.normalise(*x) for x in entry.mean.items()]) == pytest.approx(printed, abs=0.001)


def test_published_scores_have_a_source_and_known_games():
    for benchmark in (ATARI, PROCGEN, DMC):
        for entry in benchmark.published:
            assert entry.source and entry.measures
            assert np.isfinite([benchmark.normalise(*x) for x in entry.mean.items()]).all()
            assert entry.sd.keys() <= entry.mean.keys()
