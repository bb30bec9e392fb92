"""Write RGB pictures as an H.264 video, which browsers play."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import av
import numpy as np

from adat_rqdia.files import replacing


@contextmanager
def record(path: Path, fps: int = 15) -> Iterator[Callable[[np.ndarray], None]]:
    """Yields a function that adds a picture [H, W, RGB]."""

    def add(picture: np.ndarray) -> None:
        picture = np.pad(
            picture, [(0, len(picture) % 2), (0, picture.shape[1] % 2), (0, 0)]
        )  # sides must be even
        if not stream.codec_context.is_open:
            stream.codec_context.height, stream.codec_context.width = picture.shape[:2]
        video.mux(stream.encode(av.VideoFrame.from_ndarray(picture, "rgb24")))

    with replacing(path) as partial, av.open(str(partial), "w", options={"movflags": "faststart"}) as video:
        stream = video.add_stream("libx264", fps, pix_fmt="yuv420p")
        yield add
        video.mux(stream.encode())
