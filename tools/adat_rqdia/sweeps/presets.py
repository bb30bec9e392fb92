"""The papers' experiments: which methods, on which environments, with how many seeds."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Method:
    name: str  # as its runs' result.json has it
    script: str
    flags: str = ""


@dataclass(frozen=True)
class Preset:
    methods: list[Method]
    envs: list[str]  # none stands for the script's default
    seeds: int


ATARI_100K = """
    alien amidar assault asterix bank_heist battle_zone boxing breakout chopper_command crazy_climber demon_attack
    freeway frostbite gopher hero jamesbond kangaroo krull kung_fu_master ms_pacman pong private_eye qbert road_runner
    seaquest up_n_down
""".split()
DMC_TASKS = "ball_in_cup_catch cartpole_swingup cheetah_run finger_spin reacher_easy walker_walk".split()

# Both Atari scripts can train DER. Taking it from one lets the two papers' presets share its runs.
DER = Method("DER", "rqdia_der_atari", "--aux none")

PRESETS = {
    "adat-table3": Preset(
        [
            Method("ADAT+", "adat_rainbow"),
            Method("ADAT", "adat_rainbow", "--no-unbiased-sampling"),
            Method("CURL", "adat_rainbow", "--aux curl --no-unbiased-sampling"),
            DER,
        ],
        ATARI_100K,
        seeds=5,
    ),
    "adat-figure5": Preset(
        [Method("PPO+ADAT", "adat_ppo_procgen"), Method("PPO", "adat_ppo_procgen", "--aux none --no-translate-rl")],
        ["bigfish", "plunder"],
        seeds=5,
    ),
    "rqdia-table1": Preset(
        [Method("DrQ+rQdia", "rqdia_drq_dmc"), Method("DrQ", "rqdia_drq_dmc", "--aux none --batch-size 512")],
        DMC_TASKS,
        seeds=20,
    ),
    "rqdia-table2": Preset([Method("DER+rQdia", "rqdia_der_atari"), DER], ATARI_100K, seeds=10),
}
