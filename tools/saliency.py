"""ADAT's Figure 6: which pixels each model's value depends on, in red, side by side on the same frames."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import torch
import tyro
from PIL import Image, ImageDraw
from torch import Tensor
from tqdm import tqdm

from adat_rqdia.cli import require, tool
from adat_rqdia.files import record, replacing
from adat_rqdia.models import Model, load_model, spaces_of
from adat_rqdia.play import KINDS, watch, without_border
from adat_rqdia.scripts import SCRIPTS


class Args(NamedTuple):
    models: tyro.conf.Positional[tuple[Path, ...]]  # model.pt files or run folders; the first plays
    out: Path = Path("saliency.png")  # a picture (.png) with a row for each frame, or a video (.mp4)
    frames: int | None = None  # how many, if the episode lasts: by default 3 in a picture and 60 in a video
    start: int = 10  # the agent step of the first frame
    every: int | None = None  # agent steps between frames: by default 20 in a picture and 1 in a video
    seed: int | None = None  # play another episode than the first model's own
    env: str | None = None  # play this environment, which must have the same images and actions
    script: tuple[Path, ...] = ()  # the edited copies that trained some of the models
    allow_edits: bool = False  # go on although the code has changed since
    cuda: bool = True  # use a GPU if there is one


@torch.no_grad()
def saliency_map(value_fn: Callable[[Tensor], Tensor], obs: Tensor, patch: int = 5) -> Tensor:
    """Equation 5: half the squared change in value when a patch at a pixel is black: [C, H, W] -> [H, W]."""
    _, h, w = obs.shape
    pixels = torch.arange(max(h, w), device=obs.device)
    corners = pixels[:, None] - patch // 2
    covers = (corners <= pixels) & (pixels < corners + patch)  # [centre, pixel], along either axis
    values = []
    for row in range(h):
        masks = covers[row, :h, None] & covers[:w, None, None, :w]  # [W, 1, H, W], one for each column
        values.append(value_fn(obs * ~masks))
    return 0.5 * (torch.stack(values) - value_fn(obs[None])) ** 2


def panels(models: list[Model], obs: np.ndarray, picture: np.ndarray) -> np.ndarray:
    """The picture, and beside it each model's map, scaled to a maximum of 255, added to its red channel."""
    size = round(256 * picture.shape[1] / picture.shape[0]), 256
    row = [cv2.resize(picture, size, interpolation=cv2.INTER_AREA)]
    for model in models:
        value = partial(KINDS[model.script.SCRIPT].value, model.agent)
        scores = saliency_map(value, torch.tensor(obs, device=model.agent.device)).cpu().numpy()
        red = cv2.resize(without_border(model, scores) / (scores.max() or 1), size)
        row.append(np.minimum(row[0] + red[..., None] * [255, 0, 0], 255).astype(np.uint8))
    return np.hstack([np.pad(panel, [(2, 2), (2, 2), (0, 0)], constant_values=255) for panel in row])


def heading(models: list[Model], width: int) -> np.ndarray:
    labels = [models[0].args.env]
    for args in (model.args for model in models):
        labels.append(f"{args.method if args.exp_name in SCRIPTS else args.exp_name}, seed {args.seed}")
    image = Image.new("RGB", (width * len(labels), 24), "white")
    for column, label in enumerate(labels):
        ImageDraw.Draw(image).text(((column + 0.5) * width, 12), label, "black", anchor="mm", font_size=15)
    return np.asarray(image)


@tool
def main(argv: list[str]) -> None:
    args = tyro.cli(Args, args=argv, description=__doc__)
    out, is_video = args.out.expanduser(), args.out.suffix.lower() == ".mp4"
    require(is_video or out.suffix.lower() == ".png", f"--out must end in .png or .mp4, unlike {out}")
    frames = (60 if is_video else 3) if args.frames is None else args.frames
    every = (1 if is_video else 20) if args.every is None else args.every
    require(min(frames, every) >= 1 and args.start >= 0, "--frames and --every start at 1, and --start at 0")
    flags = dict(cuda=args.cuda, env=args.env, bf16=False)  # rounding could swamp a map's small differences
    torch.backends.cudnn.allow_tf32 = False
    models = [load_model(path, args.script, args.allow_edits, "...", **flags) for path in args.models]
    require(len({model.args.env for model in models}) == 1, "name one or more models, all of one game")
    require(len({spaces_of(m.script, m.args) for m in models}) == 1, "the models must see the same frames")
    played, steps = replace(models[0].args, seed=models[0].args.seed if args.seed is None else args.seed), []
    wanted = range(args.start, args.start + frames * every, every)
    watch(models[0]._replace(args=played), lambda *step: steps.append(step), wanted)
    require(steps, f"the episode ended before step {args.start}. Lower --start, or try another --seed")
    rows = [panels(models, *step) for step in tqdm(steps, unit="frame")]
    top = heading(models, rows[0].shape[1] // (len(models) + 1))
    if is_video:
        with record(out) as add:
            for row in rows:
                add(np.vstack([top, row]))
    else:
        with replacing(out) as draft:
            Image.fromarray(np.vstack([top, *rows])).save(draft)
    print(f"{len(steps)} frames: {out}")
