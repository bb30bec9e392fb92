"""ADAT's Figure 6: which pixels each model's value depends on, in red, side by side on the same frames."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import cv2
import numpy as np
import torch
import tyro
from PIL import Image, ImageDraw
from torch import Tensor
from tqdm import tqdm

from adat_rqdia.errors import one_line_errors, require
from adat_rqdia.files import replacing
from adat_rqdia.saved_model import Model, load_model, watch, without_border
from adat_rqdia.scripts import CONTROL, PROCGEN, SCRIPTS
from adat_rqdia.video import record

HEIGHT = 256  # of a panel


@dataclass
class Args:
    """Draw saliency maps. The first model plays the episode that all of them are shown."""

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
    env: str | None = None
    """play this environment, which must have the same images and actions"""
    script: list[Path] = field(default_factory=list)
    """the edited copies that trained some of the models"""
    allow_edits: bool = False
    """go on although the code has changed since"""
    cuda: bool = True
    """use a GPU if there is one"""


@torch.no_grad()
def saliency_map(value_fn: Callable[[Tensor], Tensor], obs: Tensor, patch: int = 5) -> Tensor:
    """Equation 5: half the squared change in value when a patch at each pixel is black. [C, H, W] -> [H, W]."""
    _, h, w = obs.shape
    pixels = torch.arange(max(h, w), device=obs.device)
    corners = pixels[:, None] - patch // 2
    covers = (corners <= pixels) & (pixels < corners + patch)  # [centre, pixel], along either axis
    values = []
    for row in range(h):
        masks = covers[row, :h, None] & covers[:w, None, None, :w]  # [W, 1, H, W], one for each column
        values.append(value_fn(obs * ~masks))
    return 0.5 * (torch.stack(values) - value_fn(obs[None])) ** 2


def saliency(model: Model, obs: np.ndarray) -> np.ndarray:
    agent = model.agent

    def value(batch: Tensor) -> Tensor:
        if model.script.SCRIPT == CONTROL:
            maps = agent.critic.encoder.maps(batch)
            return agent.critic(agent.critic.encoder.trunk(maps), agent.actor(maps)[0]).amin(0)
        return agent.value(batch) if model.script.SCRIPT == PROCGEN else agent.q_values(batch).amax(1)

    return without_border(model, saliency_map(value, torch.tensor(obs, device=agent.device)).cpu().numpy())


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


@one_line_errors()
def main(args: Args) -> None:
    out = args.out.expanduser()
    require(out.suffix.lower() in (".png", ".mp4"), f"--out must end in .png or .mp4, unlike {out}")
    is_video = out.suffix.lower() == ".mp4"
    frames = (60 if is_video else 3) if args.frames is None else args.frames
    every = (1 if is_video else 20) if args.every is None else args.every
    require(frames >= 1 and every >= 1 and args.start >= 0, "--frames and --every must be at least 1, and --start 0")
    require(args.models, "name at least one model.pt")
    models = [
        load_model(path, args.script, args.allow_edits, float32=True, cuda=args.cuda, env=args.env)
        for path in args.models
    ]
    games = sorted({model.args.env for model in models})
    require(len(games) == 1, f"the models must be of one game, not of {' and '.join(games)}")

    shapes = {model.obs_shape for model in models}
    require(len(shapes) == 1, "the models must see the same frames: of one script's kind, stack and --whole-frame")
    torch.backends.cudnn.allow_tf32 = False  # a map is of differences that TF32's rounding could swamp
    steps = []

    def keep(obs: np.ndarray, picture: np.ndarray) -> None:
        width = round(HEIGHT * picture.shape[1] / picture.shape[0])
        steps.append((obs, cv2.resize(picture, (width, HEIGHT), interpolation=cv2.INTER_AREA)))

    player = replace(
        models[0], args=replace(models[0].args, seed=models[0].args.seed if args.seed is None else args.seed)
    )
    watch(player, keep, range(args.start, args.start + (frames - 1) * every + 1, every))
    require(steps, f"the episode ended before step {args.start}. Lower --start, or try another --seed")

    names = [model.args.method if model.args.exp_name in SCRIPTS else model.args.exp_name for model in models]
    labels = [games[0]] + [f"{name}, seed {model.args.seed}" for name, model in zip(names, models, strict=True)]
    top = heading(labels, len(labels) * (steps[0][1].shape[1] + 4))
    if is_video:
        with record(out) as add:
            for row in rows(models, steps):
                add(np.vstack([top, row]))
    else:
        with replacing(out) as partial:
            Image.fromarray(np.vstack([top, *rows(models, steps)])).save(partial)
    print(f"{len(steps)} frames: {out}")


if __name__ == "__main__":
    main(tyro.cli(Args))
