"""What the report knows about each benchmark: its normalisation, the papers' scale and the published scores."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_DATA = json.loads(Path(__file__).with_name("published_scores.json").read_bytes())


@dataclass(frozen=True)
class Published:
    """One method's published scores at one step: a mean for each game, and an SD where the source has one."""

    method: str
    label: str
    source: str
    measures: str
    step: int
    train: bool
    mean: dict[str, float]
    sd: dict[str, float]


@dataclass(frozen=True, eq=False)
class Benchmark:
    key: str
    title: str
    scripts: tuple[str, ...]
    unit: str
    normalised: str  # the normalised score's name
    ends: tuple[str, str]  # what a normalised 0 and 1 stand for
    paper_scale: dict[str, tuple[int, ...]]  # a run with another value of one of these settings is "scaled"
    report_steps: tuple[int, ...] = ()  # the steps that the benchmark reports at; without any, a run's last step
    common_range: tuple[float, float] | None = None

    def range(self, env: str) -> tuple[float, float] | None:
        """The returns that normalise to 0 and 1, if they are known."""
        return _DATA[self.key]["ranges"].get(env, self.common_range)

    def normalise(self, env: str, score: Any) -> Any:
        """Normalise a return, or an array of them."""
        ends = self.range(env)
        if ends is None:
            raise KeyError(env)
        return (score - ends[0]) / (ends[1] - ends[0])

    @property
    def ranges_source(self) -> str:
        return _DATA[self.key]["ranges_source"]

    @property
    def published(self) -> list[Published]:
        return [
            Published(
                **{field: entry[field] for field in ("method", "label", "source", "measures")},
                **{"train": False, "sd": {}, **table},
            )
            for entry in _DATA[self.key]["published"]
            for table in entry["tables"]
        ]


ATARI = Benchmark(
    key="atari",
    title="Atari",
    scripts=("adat_rainbow", "rqdia_der_atari"),
    unit="agent steps",
    normalised="Human-normalised score",
    ends=("Random", "Human"),
    paper_scale={"total_timesteps": (100_000,), "batch_size": (32,)},
)
PROCGEN = Benchmark(
    key="procgen",
    title="Procgen",
    scripts=("adat_ppo_procgen",),
    unit="agent steps",
    normalised="Normalised return",
    ends=("Min", "Max"),
    paper_scale={"total_timesteps": (40_000_000,), "num_envs": (64,), "num_steps": (256,), "num_minibatches": (8,)},
)
DMC = Benchmark(
    key="dmc",
    title="dm-control",
    scripts=("rqdia_drq_dmc",),
    unit="control steps",
    normalised="Return / 1,000",
    ends=("Min", "Max"),
    paper_scale={"total_timesteps": (100_000, 500_000), "batch_size": (128, 512)},
    report_steps=(100_000, 500_000),
    common_range=(0, 1000),
)
BENCHMARKS = (ATARI, PROCGEN, DMC)
BENCHMARK_OF = {script: benchmark for benchmark in BENCHMARKS for script in benchmark.scripts}
