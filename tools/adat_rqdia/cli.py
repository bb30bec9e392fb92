"""adat-rqdia COMMAND: the tools for the runs of the four scripts. `adat-rqdia COMMAND --help` says more."""

import sys
from importlib import import_module
from typing import Annotated, Literal

import tyro

Command = Literal[
    "sweep", "report", "list-runs", "evaluate", "saliency", "random-agent", "benchmark", "migrate"
]


def main() -> None:
    command = tyro.cli(Annotated[Command, tyro.conf.Positional], args=sys.argv[1:2], description=__doc__)
    sys.argv[:2] = [f"adat-rqdia {command}"]
    sys.exit(import_module(f"adat_rqdia.commands.{command.replace('-', '_')}").main())
