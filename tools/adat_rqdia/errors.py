"""Faults that the user can mend, shown with no traceback, and commands to advise."""

import shlex
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class RunError(ValueError):
    """Each script, being self-contained, has a class of this name too."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise RunError(message)


def is_mendable(error: Exception) -> bool:
    return type(error).__name__ in ("RunError", "ValidationError") or isinstance(error, OSError)


@contextmanager
def one_line_errors() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt as stop:  # in a sweep, it holds the number of the signal
        print("Stopped.", file=sys.stderr)
        sys.exit(128 + (stop.args or [signal.SIGINT])[0])
    except Exception as error:
        if not is_mendable(error):
            raise
        sys.exit(f"error: {error}")


def command(tool: str, *words: object) -> str:
    """A shell's line for a tool, started in the way that this one was."""
    start = ["adat-rqdia", tool]
    if not sys.argv[0].startswith("adat-rqdia "):
        start = [sys.executable, str(Path(__file__).parents[1] / f"{tool}.py")]
    return shlex.join([*start, *map(str, words)])
