"""Read and write a run's files, all or nothing."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from hashlib import sha256
from importlib import import_module
from pathlib import Path
from typing import Any

from adat_rqdia.errors import RunError


def read(path: Path) -> dict[str, Any]:
    with suppress(Exception):
        if path.suffix == ".json":
            found = json.loads(path.read_bytes())
        else:
            found = import_module("torch").load(path, "cpu", weights_only=True, mmap=True)
        if found.keys() >= {"format", "script", "args"}:
            return found
    raise RunError(f"{path} is missing, damaged or not from this program")


def digest(value: object) -> str:
    """As a script takes it of its own text."""
    return sha256(json.dumps(value).encode()).hexdigest()[:8]


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write to. What is at `path` stays until that is whole, whatever fails."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial", dir=path.parent) as folder:
        yield (partial := Path(folder, path.name).resolve())
        partial.replace(path)
