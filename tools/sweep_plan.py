"""Turn presets, scripts and flags into a list of runs. The scripts themselves check the flags and name the folders."""

import importlib
import itertools
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import tyro

from sweep_job import Job, SweepError
from sweep_presets import PRESETS, SCRIPTS, Method, Preset

ROOT = Path(__file__).resolve().parents[1]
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
    presets = [known[match(Path(name).name.removesuffix(".py"), known, "preset or script")] for name in experiments]
    offered = [method.name for preset in presets for method in preset.methods]
    chosen = [match(name, offered, f"method of {' or '.join(experiments)}") for name in methods or offered]
    axes = parse_axes(flags)
    jobs: dict[Path, Job] = {}
    for preset in presets:
        for method in preset.methods:
            if method.name in chosen:
                for job in expand(method, envs or preset.envs, seeds or range(1, preset.seeds + 1), axes, out):
                    jobs.setdefault(job.folder, job)
    return sorted(jobs.values(), key=lambda job: (job.settings["seed"], job.settings["env"]))


def expand(method: Method, envs: Sequence[str], seeds: Sequence[int], axes: Axes, out: Path) -> Iterator[Job]:
    if str(ROOT) not in sys.path:
        sys.path.insert(0, str(ROOT))
    script, path = importlib.import_module(method.script), ROOT / f"{method.script}.py"
    envs = [script.find_env(name) for name in envs or [script.Args.env]]
    for choice in itertools.product(*(parse_axes(method.flags.split()) | axes).values()):
        flags = list(itertools.chain(*choice))
        # With the environment, since a script may check other flags against it.
        args = tyro.cli(script.Args, args=["--env", envs[0], *flags], prog=path.name)
        for env, seed in itertools.product(envs, seeds):
            run = script.Run(replace(args, env=env, seed=seed), script.torch.device("cpu"), {})
            folder = out / run.folder.name
            command = sys.executable, str(path), "--env", env, "--seed", str(seed), *flags, "--run-dir", str(folder)
            yield Job(args.method, command, folder, run.settings)


def parse_axes(words: Sequence[str]) -> Axes:
    """`--a 1 2 --b --no-b` has two axes, of two alternatives each."""
    groups: list[list[str]] = []
    for word in words:
        if word.startswith("--"):
            groups.append([word])
        elif groups and "=" not in groups[-1][0]:
            groups[-1].append(word)
        else:
            raise SweepError(f"{word!r} belongs to no flag. After --, write the scripts' flags as in: --aux-coef 0.1 1")
    axes: Axes = defaultdict(list)
    for flag, *values in groups:
        name = flag[2:].partition("=")[0].replace("_", "-").removeprefix("no-")
        if name in SWEEP_OPTION:
            raise SweepError(f"the sweep sets --{name} for each run. Use {SWEEP_OPTION[name]}, before the --")
        axes[name] += [[flag, value] for value in values] or [[flag]]
    return axes


def match(typed: str, names: Iterable[str], kind: str) -> str:
    """The name that was meant, whatever the case and the punctuation, bar the last character of ADAT+."""

    def key(name: str) -> tuple[str, bool]:
        return re.sub(r"[\W_]", "", name.lower()), name.strip().endswith("+")

    known = {key(name): name for name in names}
    if key(typed) not in known:
        raise SweepError(f"no {kind} is called {typed!r}. Choose from: {', '.join(known.values())}")
    return known[key(typed)]
