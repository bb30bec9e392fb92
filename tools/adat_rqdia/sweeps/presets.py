"""The papers' experiments: which methods, on which environments, with how many seeds."""

from collections.abc import Sequence
from typing import NamedTuple


class Method(NamedTuple):
    name: str  # as its runs' result.json has it
    script: str
    flags: str = ""


class Preset(NamedTuple):
    methods: list[Method]
    envs: Sequence[str] = ()  # none stands for the script's default
    seeds: int = 1


GAMES = """alien amidar assault asterix bank_heist battle_zone boxing breakout chopper_command crazy_climber
    demon_attack freeway frostbite gopher hero jamesbond kangaroo krull kung_fu_master ms_pacman pong
    private_eye qbert road_runner seaquest up_n_down""".split()
TASKS = "ball_in_cup_catch cartpole_swingup cheetah_run finger_spin reacher_easy walker_walk".split()

DER = Method("DER", "rqdia_der_atari", "--aux none")  # from one script, so that two presets share its runs
ADAT = Method("ADAT", "adat_rainbow", "--no-unbiased-sampling")
CURL = Method("CURL", "adat_rainbow", "--aux curl --no-unbiased-sampling")
PPO = Method("PPO", "adat_ppo_procgen", "--aux none --no-translate-rl")
DRQ = Method("DrQ", "rqdia_drq_dmc", "--aux none --batch-size 512")

PRESETS = {
    "adat-table3": Preset([Method("ADAT+", "adat_rainbow"), ADAT, CURL, DER], GAMES, seeds=5),
    "adat-figure5": Preset([Method("PPO+ADAT", "adat_ppo_procgen"), PPO], ["bigfish", "plunder"], seeds=5),
    "rqdia-table1": Preset([Method("DrQ+rQdia", "rqdia_drq_dmc"), DRQ], TASKS, seeds=20),
    "rqdia-table2": Preset([Method("DER+rQdia", "rqdia_der_atari"), DER], GAMES, seeds=10),
}
