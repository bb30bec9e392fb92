"""ADAT's Figure 6: which pixels each model's value depends on, in red, side by side on the same frames."""

import itertools
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import torch
import tyro
from PIL import Image, ImageDraw
from tqdm import tqdm

from models import CONTROL, PROCGEN, SCRIPTS, Model, load_model, require, watch
from video import write_video

HEIGHT = 256  # of a panel


@dataclass
class Args:
    """Draw saliency maps of Procgen or Atari models. The first model plays the episode that all of them are shown."""

    models: tyro.conf.Positional[list[Path]]
    """model.pt files or run folders, all of one game"""
    out: Path = Path("saliency.png")
    """a picture (.png) with a row for each frame, or a video (.mp4)"""
    frames: int | None = None
    """how many frames, if the episode lasts: by default 3 in a picture and 60 in a video"""
    start: int = 10
    """the agent step of the first frame"""
    every: int | None = None
    """agent steps between frames: by default 20 in a picture and 1 in a video"""
    seed: int | None = None
    """play another episode than the first model's own"""
    cuda: bool = True
    """use a GPU if there is one"""


def saliency(model: Model, obs: np.ndarray) -> np.ndarray:
    agent = model.agent

    def value(batch: torch.Tensor) -> torch.Tensor:
        if model.script.SCRIPT == PROCGEN:
            return agent(batch, agent.offsets(len(batch), translate=False))[1]
        return agent.q_values(batch).amax(1)

    return SCRIPTS[PROCGEN].saliency_map(value, torch.from_numpy(obs).to(agent.device)).cpu().numpy()


def overlay(picture: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Add the map, scaled so that its largest value is 255, to the red channel."""
    red = cv2.resize(scores / (scores.max() or 1), (picture.shape[1], picture.shape[0]))
    result = picture.copy()
    result[..., 0] = np.minimum(picture[..., 0] + 255 * red, 255)
    return result


def rows(models: list[Model], steps: list[tuple[np.ndarray, np.ndarray]]) -> Iterator[np.ndarray]:
    for obs, picture in tqdm(steps, unit="frame"):
        panels = [picture] + [overlay(picture, saliency(model, obs)) for model in models]
        yield np.hstack([np.pad(panel, [(2, 2), (2, 2), (0, 0)], constant_values=255) for panel in panels])


def heading(labels: list[str], width: int) -> np.ndarray:
    image = Image.new("RGB", (width, 24), "white")
    for column, label in enumerate(labels):
        ImageDraw.Draw(image).text(
            ((column + 0.5) * width / len(labels), 12), label, "black", anchor="mm", font_size=15
        )
    return np.asarray(image)


def main(args: Args) -> None:
    out = args.out.expanduser()
    require(out.suffix.lower() in (".png", ".mp4"), f"--out must end in .png or .mp4, unlike {out}")
    is_video = out.suffix.lower() == ".mp4"
    frames = (60 if is_video else 3) if args.frames is None else args.frames
    every = (1 if is_video else 20) if args.every is None else args.every
    require(frames >= 1 and every >= 1 and args.start >= 0, "--frames and --every must be at least 1, and --start 0")
    require(args.models, "name at least one model.pt")
    models = [load_model(path, args.cuda) for path in args.models]
    require(all(model.script.SCRIPT != CONTROL for model in models), "saliency maps are for Procgen and Atari models")
    games = sorted({model.args.env for model in models})
    require(len(games) == 1, f"the models must be of one game, not of {' and '.join(games)}")

    player = load_model(args.models[0], args.cuda, seed=args.seed)
    torch.set_float32_matmul_precision("highest")  # a map is of differences that TF32's rounding could swamp
    torch.backends.cudnn.allow_tf32 = False
    steps = []
    for obs, picture in itertools.islice(watch(player), args.start, args.start + (frames - 1) * every + 1, every):
        width = 2 * round(HEIGHT / 2 * picture.shape[1] / picture.shape[0])  # a video's must be even
        steps.append((obs, cv2.resize(picture, (width, HEIGHT), interpolation=cv2.INTER_AREA)))
    require(steps, f"the episode ended before step {args.start}. Lower --start, or try another --seed")

    labels = [games[0]] + [f"{model.args.method}, seed {model.args.seed}" for model in models]
    top = heading(labels, len(labels) * (steps[0][1].shape[1] + 4))
    try:
        if is_video:
            write_video(out, (np.vstack([top, row]) for row in rows(models, steps)), fps=15)
        else:
            out.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(np.vstack([top, *rows(models, steps)])).save(out)
    except OSError as error:
        sys.exit(f"error: cannot write {out}: {error}")
    print(f"{len(steps)} frames: {out}")


if __name__ == "__main__":
    main(tyro.cli(Args))
