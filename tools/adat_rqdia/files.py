"""Write a file all or nothing."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write to. What is at `path` stays until that is whole, whatever fails."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial", dir=path.parent) as folder:
        yield (partial := Path(folder, path.name).resolve())
        partial.replace(path)
