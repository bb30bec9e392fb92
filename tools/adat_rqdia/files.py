"""Read a run's files, and write files and videos all or nothing."""

import json
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import Any

import av
import numpy as np

from adat_rqdia.cli import RunError


def read(path: Path) -> dict[str, Any]:
    with suppress(Exception):
        if path.suffix == ".json":
            found = json.loads(path.read_bytes())
        else:
            found = import_module("torch").load(path, "cpu", weights_only=True, mmap=True)
        if found.keys() >= {"format", "script", "args"}:
            return found
    raise RunError(f"{path} is missing, damaged or not from this program")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write to. What is at `path` stays until that is whole, whatever fails."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial", dir=path.parent) as folder:
        yield (partial := Path(folder, path.name).resolve())
        partial.replace(path)


@contextmanager
def record(path: Path) -> Iterator[Callable[[np.ndarray], None]]:
    """Yields a function that adds a picture [H, W, RGB] to an H.264 video, which browsers play."""

    def add(picture: np.ndarray) -> None:
        picture = np.pad(picture, [(0, len(picture) % 2), (0, picture.shape[1] % 2), (0, 0)])  # even sides
        if not stream.codec_context.is_open:
            stream.codec_context.height, stream.codec_context.width = picture.shape[:2]
        video.mux(stream.encode(av.VideoFrame.from_ndarray(picture, "rgb24")))

    with replacing(path) as draft, av.open(str(draft), "w", options={"movflags": "faststart"}) as video:
        stream = video.add_stream("libx264", 15, pix_fmt="yuv420p")
        yield add
        video.mux(stream.encode())
