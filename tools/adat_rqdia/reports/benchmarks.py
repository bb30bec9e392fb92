"""What the report knows about each benchmark: its normalisation, the papers' setting and the published scores."""

import json
from dataclasses import dataclass, field, replace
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
    mean: dict[str, float]
    sd: dict[str, float] = field(default_factory=dict)
    train: bool = False


@dataclass(frozen=True, eq=False)
class Benchmark:
    key: str
    title: str
    unit: str = "agent steps"
    normalised: str = "Normalised return"
    ends: tuple[str, ...] = ("Min", "Max")  # what a normalised 0 and 1 stand for; empty if nothing is normalised
    paper_scale: dict[str, tuple[float, ...]] = field(default_factory=dict)  # with another value, a run is "scaled"
    paper_protocol: dict[str, tuple[Any, ...]] = field(default_factory=dict)  # the first value is the default
    report_steps: tuple[int, ...] = ()  # steps that have a table, whatever the budgets
    common_range: tuple[float, ...] = ()
    has_levels: bool = False  # whether training levels are evaluated beside test levels

    def range(self, env: str) -> tuple[float, ...]:
        """The returns that normalise to 0 and 1; empty if they are not known."""
        return _DATA[self.key]["ranges"].get(env, self.common_range) if self.ends else ()

    def normalise(self, env: str, score: Any) -> Any:
        """Normalise a return, or an array of them."""
        low, high = self.range(env)
        return (score - low) / (high - low)

    @property
    def ranges_source(self) -> str:
        return _DATA[self.key]["ranges_source"]

    @property
    def published(self) -> list[Published]:
        return [
            Published(entry["method"], entry["label"], entry["source"], entry["measures"], **table)
            for entry in _DATA.get(self.key, {}).get("published", [])
            for table in entry["tables"]
        ]


ATARI = Benchmark(
    key="atari",
    title="Atari",
    normalised="Human-normalised score",
    ends=("Random", "Human"),
    paper_scale={"total_timesteps": (100_000,), "batch_size": (32,)},
    paper_protocol={"sticky_actions": (False,), "whole_frame": (False,)},
)
PROCGEN = Benchmark(
    key="procgen",
    title="Procgen",
    paper_scale={"total_timesteps": (40_000_000,), "num_envs": (64,), "num_steps": (256,), "num_minibatches": (8,)},
    paper_protocol={
        "distribution_mode": ("easy",),
        "num_levels": (200,),
        "action_repeat": (None, 2),
        "frame_stack": (2,),
        "normalize_rewards": (False,),
    },
    has_levels=True,
)
DMC = Benchmark(
    key="dmc",
    title="dm-control",
    unit="control steps",
    normalised="Return / 1,000",
    paper_scale={"total_timesteps": (100_000, 500_000), "batch_size": (128, 512), "rqdia_action_fraction": (1.0,)},
    report_steps=(100_000, 500_000),
    common_range=(0, 1000),
)
PROCGEN_NOT_EASY = replace(PROCGEN, key="procgen_not_easy", title="Procgen outside easy mode", ends=())
OWN_ENVS = Benchmark(key="own", title="Own environments", unit="steps", ends=())
BENCHMARKS = (ATARI, PROCGEN, PROCGEN_NOT_EASY, DMC, OWN_ENVS)
BENCHMARK_OF = {"adat_rainbow": ATARI, "rqdia_der_atari": ATARI, "adat_ppo_procgen": PROCGEN, "rqdia_drq_dmc": DMC}
