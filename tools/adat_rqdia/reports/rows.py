"""Group runs into rows, which differ in game and seed alone, and name the rows."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from adat_rqdia.reports.benchmarks import BENCHMARKS, OWN_ENVS, Benchmark
from adat_rqdia.reports.runs import Run


@dataclass
class Row:
    """Two rows are equal if their runs belong together."""

    benchmark: Benchmark
    method: str
    script: str
    steps: int
    settings: dict[str, Any]  # with the default of each setting that only other runs have
    code: str | None  # None if edits are allowed
    runs: list[Run] = field(default_factory=list, compare=False)  # in the order of their seeds
    label: str = field(default="", compare=False)

    @property
    def file(self) -> str:
        return " or ".join(sorted({run.file for run in self.runs}))

    @property
    def title(self) -> str:
        return f"{self.label}, scaled" if self.departures(self.benchmark.paper_scale) else self.label

    def departures(self, paper: dict[str, tuple[Any, ...]]) -> dict[str, Any]:
        """The settings that have none of the values in `paper`."""
        settings = {"total_timesteps": self.steps} | self.settings
        return {name: value for name, value in settings.items() if name in paper and value not in paper[name]}


def group(runs: Sequence[Run], allow_edits: bool, notes: list[str]) -> list[list[Row]]:
    """The rows of each benchmark that has any. Doubled and missing runs, and edits, are added to `notes`."""
    defaults: defaultdict[object, dict[str, Any]] = defaultdict(dict)
    for run in runs:
        defaults[run.script] |= run.defaults
        defaults[run.script, run.file] |= run.defaults
    rows: list[Row] = []
    for run in sorted(runs, key=lambda run: run.seed):
        protocol = {name: values[0] for name, values in run.benchmark.paper_protocol.items()}
        settings = defaults[run.script] | defaults[run.script, run.file] | protocol | run.settings
        row = Row(run.benchmark, run.method, run.script, run.steps, settings, None if allow_edits else run.code)
        if row not in rows:
            rows.append(row)
        rows[rows.index(row)].runs.append(run)
    groups = [own for benchmark in BENCHMARKS if (own := [row for row in rows if row.benchmark is benchmark])]
    for own in groups:
        for row in own:
            name = label(row, own)  # may be taken: the settings 1 and "1" print alike
            row.label = f"{name} #{own.index(row) + 1}" if any(other.label == name for other in own) else name
            notes.extend(drop_doubles(row))
        own.sort(key=lambda row: (row.method, row.steps, row.label))
        for row in own:
            notes.extend(missing_runs(row, own))
            twins = [other.label for other in own if replace(other, code=row.code) == row]
            if len(twins) > 1 and row.label == twins[0]:
                notes.append(f"Edited: {listed(twins)} differ in their code alone; --allow-edits pools them")
    return groups


def budgets(rows: Sequence[Row]) -> list[int]:
    """The rows' numbers of steps. The one that most training went into is first, so short trials are last."""
    trained: Counter[int] = Counter()
    for row in rows:
        trained[row.steps] += row.steps * len(row.runs)
    return [steps for steps, _ in trained.most_common()]


def label(row: Row, rows: Sequence[Row]) -> str:
    """The method, and what tells this row from the method's others. Rows of a lesser budget have no say in it."""
    rank = budgets(rows).index
    peers = [other for other in rows if other.method == row.method and rank(other.steps) <= rank(row.steps)]
    # Scripts have different flags, so settings are compared within a script.
    siblings = [other for other in peers if other.script == row.script]
    telling: dict[str, Any] = {"script": row.script} if len(siblings) < len(peers) else {}
    protocol = row.benchmark.paper_protocol
    usual = {name for name, values in protocol.items() if row.settings[name] == values[0]}
    for name in sorted({name for run in row.runs for name in run.settings} - usual):
        if any(name not in other.settings or other.settings[name] != row.settings[name] for other in siblings):
            telling[name] = row.settings[name]
    telling |= row.departures(protocol)
    alike = [other for other in siblings if other.settings == row.settings]
    for name in ("steps", "file", "code"):
        if any(getattr(other, name) != getattr(row, name) for other in alike):
            telling[name] = getattr(row, name)
            alike = [other for other in alike if getattr(other, name) == telling[name]]
    return f"{row.method} ({assignments(telling)})" if telling else row.method


def drop_doubles(row: Row) -> Iterator[str]:
    """Of two runs with the same game and seed, keep the first found, and name both."""
    kept: dict[tuple[str, int], Run] = {}
    for run in row.runs:
        if (first := kept.setdefault((run.env, run.seed), run)) is not run:
            used, unused = (f"{twin.path} (score {twin.curve[row.steps]:g})" for twin in (first, run))
            yield f"Doubled: {row.label}, {run.env}, seed {run.seed}: {used} counts, {unused} is left out"
    row.runs = list(kept.values())


def missing_runs(row: Row, rows: Sequence[Row]) -> Iterator[str]:
    """Name a row's gaps in its budget's grid of games and seeds. Users' own environments form no common grid."""
    grid = row.runs if row.benchmark is OWN_ENVS else [r for peer in rows if peer.steps == row.steps for r in peer.runs]
    gaps = defaultdict(list)
    for env in sorted({run.env for run in grid}):
        if absent := {run.seed for run in grid} - {run.seed for run in row.runs if run.env == env}:
            gaps[f"seed{'s' * (len(absent) > 1)} {listed(sorted(absent))}"].append(env)
    for which, where in gaps.items():
        yield f"Missing: {row.label} has no run with {which} on {listed(where)}"


def assignments(settings: dict[str, Any]) -> str:
    return listed(f"{name}={value}" for name, value in settings.items())


def listed(items: Iterable[object]) -> str:
    return ", ".join(map(str, items))
