"""Each benchmark's normalisation, the papers' setting and the published scores."""

import json
from pathlib import Path
from types import SimpleNamespace


class Benchmark(SimpleNamespace):
    def normalise(self, env: str, score: float) -> float:
        """NaN for a game with no known range. The range of "*" is every game's."""
        low, high = self.ranges.get(env) or self.ranges.get("*") or (0, float("nan"))
        return (score - low) / (high - low)

    @property
    def published(self) -> list[SimpleNamespace]:
        tables = [source | table for source in self.sources for table in source["tables"]]
        return [SimpleNamespace(**{"levels": "test", "sd": {}} | table) for table in tables]


DATA = json.loads(Path(__file__).with_name("published_scores.json").read_bytes())
LATER_FLAGS = DATA["later_flags"]  # those that older results lack, at the values that their runs had
BENCHMARKS = {key: Benchmark(key=key, **DATA["defaults"] | DATA[key]) for key in DATA["order"]}
ATARI, PROCGEN, DMC = BENCHMARKS["atari"], BENCHMARKS["procgen"], BENCHMARKS["dmc"]
