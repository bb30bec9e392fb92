"""Turn presets, scripts and flags into a list of runs. The scripts themselves check the flags and name the folders."""

import itertools
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from os.path import samefile
from pathlib import Path

import tyro

from adat_rqdia.errors import RunError, require
from adat_rqdia.scripts import ROOT, SCRIPTS, find_script, load_script
from adat_rqdia.sweeps.job import Job
from adat_rqdia.sweeps.presets import PRESETS, Method, Preset

SWEEP_OPTION = {"env": "--envs", "env-id": "--envs", "seed": "--seeds", "run-dir": "--out"}

Axes = dict[str, list[list[str]]]  # for each flag, its alternatives, as words of a command


def plan(
    experiments: Sequence[str],
    methods: Sequence[str] | None,
    envs: Sequence[str] | None,
    seeds: Sequence[int] | None,
    flags: Sequence[str],
    out: Path,
) -> list[Job]:
    """Every run once, by seed and then by environment, so that the runs that finish first can be compared."""
    known = PRESETS | {script: Preset([Method(script, script)], envs=[], seeds=1) for script in SCRIPTS}
    presets = [
        Preset([Method(Path(name).stem, name)], envs=[], seeds=1)
        if find_script(name) or name.endswith(".py") or "/" in name
        else known[match(name, known, "preset or script")]
        for name in experiments
    ]
    offered = [method.name for preset in presets for method in preset.methods]
    chosen = [match(name, offered, f"method of {' or '.join(experiments)}") for name in methods or offered]
    axes = parse_axes(flags)
    jobs: dict[Path, Job] = {}
    for preset in presets:
        for method in preset.methods:
            if method.name in chosen:
                for job in expand(method, envs or preset.envs, seeds or range(1, preset.seeds + 1), axes, out):
                    files = jobs.setdefault(job.folder, job).command[1], job.command[1]
                    require(samefile(*files), f"{' and '.join(files)} would share run folders. Rename the copy")
    return sorted(jobs.values(), key=lambda job: (job.settings["seed"], job.settings["env"]))


def expand(method: Method, envs: Sequence[str], seeds: Sequence[int], axes: Axes, out: Path) -> Iterator[Job]:
    script = load_script(method.script)
    path = Path(script.__file__)
    for choice in itertools.product(*(parse_axes(method.flags.split()) | axes).values()):
        flags = list(itertools.chain(*choice))
        args = tyro.cli(script.Args, args=flags, prog=path.name)
        for env, seed in itertools.product(envs or [args.env], seeds):
            run = script.Run(replace(args, env=env, seed=seed))
            run.folder = out / run.folder.name
            if not (run.folder / "checkpoint.pt").exists() or (run.folder / "result.json").exists():
                run.stored()  # refuses other code's result now; a checkpoint is large, and left to the script
            words = "--env", run.args.env, "--seed", str(seed), *flags, "--run-dir", str(run.folder)
            name = args.method if path == ROOT / f"{script.SCRIPT}.py" else f"{args.method} of {path.name}"
            source = None if args.allow_edits else script.SOURCE
            yield Job(name, (sys.executable, str(path), *words), run.folder, run.header["args"], args.cuda, source)


def parse_axes(words: Sequence[str]) -> Axes:
    """`--a 1 2 --b --no-b` has two axes, of two alternatives each."""
    groups: list[list[str]] = []
    for word in words:
        if word.startswith("--"):
            groups.append([word])
        elif groups and "=" not in groups[-1][0]:
            groups[-1].append(word)
        else:
            raise RunError(f"{word!r} belongs to no flag. After --, write the scripts' flags as in: --aux-coef 0.1 1")
    axes: Axes = defaultdict(list)
    for flag, *values in groups:
        name = flag[2:].partition("=")[0].replace("_", "-").removeprefix("no-")
        if name in SWEEP_OPTION:
            raise RunError(f"the sweep sets --{name} for each run. Use {SWEEP_OPTION[name]}, before the --")
        axes[name] += [[flag, value] for value in values] or [[flag]]
    return axes


def match(typed: str, names: Iterable[str], kind: str) -> str:
    """The name that was meant, whatever the case and the punctuation, bar the last character of ADAT+."""

    def key(name: str) -> tuple[str, bool]:
        return re.sub(r"[\W_]", "", name.lower()), name.strip().endswith("+")

    known = {key(name): name for name in names}
    if key(typed) not in known:
        raise RunError(f"no {kind} is called {typed!r}. Choose from: {', '.join(known.values())}")
    return known[key(typed)]
