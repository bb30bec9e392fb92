"""adat-rqdia COMMAND: tools for the runs of the four scripts. `adat-rqdia COMMAND --help` says more."""

import shlex
import signal
import sys
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Annotated, Literal

import tyro

Name = Literal["sweep", "report", "list-runs", "evaluate", "saliency", "random-agent", "benchmark", "migrate"]


class RunError(ValueError):
    """A fault that the user can mend. Each script, being self-contained, has a class of this name too."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise RunError(message)


def tool(function: Callable[[list[str]], None]) -> Callable:
    """Make a command, whose refusals have no traceback. It runs at once if its file is the program."""

    def command(argv: list[str] | None = None) -> None:
        try:
            function(sys.argv[1:] if argv is None else argv)
        except KeyboardInterrupt as stop:  # in a sweep, it holds the number of the signal
            sys.exit(128 + (stop.args or [signal.SIGINT])[0])
        except (OSError, ValueError) as error:
            if isinstance(error, OSError) or type(error).__name__ in ("RunError", "ValidationError"):
                sys.exit(f"error: {error}")
            raise

    if function.__module__ == "__main__":
        command()
    return command


def shell_line(name: str, *words: object) -> str:
    """For a tool, to be started in the way that this one was."""
    file = Path(__file__).parents[1] / f"{name}.py"
    start = ["adat-rqdia", name] if sys.argv[0].startswith("adat-rqdia ") else [sys.executable, file]
    return shlex.join(map(str, [*start, *words]))


def main() -> None:
    name = tyro.cli(Annotated[Name, tyro.conf.Positional], args=sys.argv[1:2], description=__doc__)
    sys.argv[:2] = [f"adat-rqdia {name}"]
    import_module(f"adat_rqdia.commands.{name.replace('-', '_')}").main()
