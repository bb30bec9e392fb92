"""Write RGB pictures as an MP4 video."""

import itertools
import tempfile
from collections.abc import Iterable
from pathlib import Path

import cv2
import numpy as np

from models import require


def write_video(path: Path, pictures: Iterable[np.ndarray], fps: float) -> int:
    """Returns the number of frames. A video that is already at `path` stays until the new one is whole."""
    pictures = iter(pictures)
    first = next(pictures)
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        partial, count = Path(folder, "video.mp4").resolve(), 0
        writer = cv2.VideoWriter(str(partial), cv2.VideoWriter.fourcc(*"mp4v"), fps, (first.shape[1], first.shape[0]))
        for picture in itertools.chain([first], pictures):
            writer.write(cv2.cvtColor(picture, cv2.COLOR_RGB2BGR))
            count += 1
        writer.release()
        # OpenCV reports no failure to write, so read the result back.
        written = cv2.VideoCapture(str(partial)).get(cv2.CAP_PROP_FRAME_COUNT)
        require(written == count, f"cannot write {path}. Is the disk full?")
        partial.replace(path)
    return count
