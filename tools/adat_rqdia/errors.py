"""Faults that the user can mend, shown in one line."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager


class RunError(Exception):
    """Each script, being self-contained, has a class of this name too."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise RunError(message)


def is_mendable(error: Exception) -> bool:
    from_gymnasium = type(error).__module__ == "gymnasium.error"
    return type(error).__name__ == "RunError" or from_gymnasium or isinstance(error, OSError | ModuleNotFoundError)


@contextmanager
def one_line_errors() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt as stop:  # from a script, it holds the number of the signal
        print("Stopped.", file=sys.stderr)
        sys.exit(128 + (stop.args or [signal.SIGINT])[0])
    except Exception as error:
        if not is_mendable(error):
            raise
        sys.exit(f"error: {error}")
