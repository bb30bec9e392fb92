"""Turn presets, scripts and flags into a list of runs. The scripts themselves check the flags."""

import itertools
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from os.path import samefile
from pathlib import Path
from typing import Any

import tyro

from adat_rqdia.cli import require
from adat_rqdia.scripts import ROOT, SCRIPTS, find_script, load_current
from adat_rqdia.sweeps.folders import Folders, fingerprint, local_modules
from adat_rqdia.sweeps.job import Job
from adat_rqdia.sweeps.presets import PRESETS, Method, Preset

SWEEP_OPTION = {"env": "--envs", "env-id": "--envs", "seed": "--seeds", "run-dir": "--out"}

Axes = dict[str, list[list[str]]]  # for each flag, its alternatives, as words of a command


def plan(options: Any, flags: Sequence[str]) -> list[Job]:
    """Every run once, by seed and then by environment, so that those that finish first can be compared."""
    presets = list(map(find_preset, options.experiments))
    offered = [method.name for preset in presets for method in preset.methods]
    chosen = [match(name, offered, "method of these presets") for name in options.methods or offered]
    axes, folders, jobs = parse_axes(flags), Folders(options.out), dict[Path, Job]()
    for preset in presets:
        envs, seeds = options.envs or preset.envs, options.seeds or range(1, preset.seeds + 1)
        for method in (method for method in preset.methods if method.name in chosen):
            for job in expand(method, envs, seeds, axes, folders):
                files = jobs.setdefault(job.folder, job).command[1], job.command[1]
                require(samefile(*files), f"{' and '.join(files)} would share run folders. Rename the copy")
    return sorted(jobs.values(), key=lambda job: (job.settings["seed"], job.settings["env"]))


def find_preset(name: str) -> Preset:
    if find_script(name) or name.endswith(".py") or "/" in name:
        return Preset([Method(Path(name).stem, name)])
    known = PRESETS | {script: Preset([Method(script, script)]) for script in SCRIPTS}
    return known[match(name, known, "preset or script")]


def expand(method: Method, envs: Any, seeds: Any, axes: Axes, folders: Folders) -> Iterator[Job]:
    script = load_current(method.script)
    path, probed = script.__file__, cache(local_modules)
    ours = Path(path) == ROOT / f"{script.SCRIPT}.py"
    for typed in envs or [script.Args.env]:
        game = script.find_game(typed)
        env, modules = game or typed, probed(path, None if game else typed)
        for choice in itertools.product(*(parse_axes(method.flags.split()) | axes).values()):
            flags = list(itertools.chain(*choice))
            parsed = tyro.cli(script.Args, args=flags, prog=Path(path).name)
            for args in (replace(parsed, env=env, seed=seed) for seed in seeds):
                folder = folders.choose(script, args, modules)
                words = "--env", env, "--seed", str(args.seed), *flags, "--run-dir", str(folder)
                name = args.method if ours else f"{args.method} of {Path(path).name}"
                sources = modules | {path: fingerprint(path)}
                yield Job(name, (sys.executable, path, *words), folder, script.settings(args), sources)


def parse_axes(words: Sequence[str]) -> Axes:
    """`--a 1 2 --b --no-b` has two axes, of two alternatives each."""
    require(not words or words[0].startswith("--"), f"{words[:1]} belongs to no flag, such as --aux-coef")
    axes: Axes = defaultdict(list)
    starts = [i for i, word in enumerate(words) if word.startswith("--")]
    for start, end in itertools.pairwise([*starts, len(words)]):
        flag, *values = words[start:end]
        name = flag[2:].partition("=")[0].replace("_", "-").removeprefix("no-")
        require(name not in SWEEP_OPTION, f"the sweep sets --{name}. Use {SWEEP_OPTION.get(name)}, before --")
        axes[name] += [[flag, value] for value in values] or [[flag]]
    return axes


def match(typed: str, names: Iterable[str], kind: str) -> str:
    """The name that was meant, whatever the case and the punctuation, bar the last character of ADAT+."""

    def key(name: str) -> tuple[str, bool]:
        return re.sub(r"[\W_]", "", name.lower()), name.strip().endswith("+")

    known = {key(name): name for name in names}
    require(key(typed) in known, f"no {kind} is called {typed!r}. Choose from: {', '.join(known.values())}")
    return known[key(typed)]
