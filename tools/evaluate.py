"""Score a saved model under its own settings. With no flags, this repeats its run's last evaluation."""

from pathlib import Path
from typing import Annotated, NamedTuple

import tyro

from adat_rqdia.cli import require, shell_line, tool
from adat_rqdia.files import record
from adat_rqdia.models import load_model
from adat_rqdia.play import print_scores, random_returns, watch


class Args(NamedTuple):
    model: tyro.conf.Positional[Path]  # a model.pt, or the run folder that holds it
    eval_episodes: Annotated[int | None, tyro.conf.arg(aliases=["--episodes"])] = None  # play this many
    seed: int | None = None  # play other episodes than the run's own
    env: str | None = None  # play this environment, which must have the same images and actions
    video: tuple[Path, ...] | None = None  # record an episode: to this .mp4, or else beside the model
    beside_random: bool = False  # also score a random agent on the same episodes
    script: tyro.conf.UseAppendAction[tuple[Path, ...]] = ()  # the edited copy that trained the model
    allow_edits: bool = False  # go on although the code has changed since
    cuda: bool = True  # use a GPU if there is one


@tool
def main(argv: list[str]) -> None:
    args = tyro.cli(Args, args=argv, description=__doc__, config=[tyro.conf.DisallowNone])
    require([path.suffix.lower() for path in args.video or ()] in ([], [".mp4"]), "--video must end in .mp4")
    flags = dict(eval_episodes=args.eval_episodes, seed=args.seed, env=args.env, cuda=args.cuda)
    again = shell_line("evaluate", *argv)
    model = load_model(args.model, args.script, args.allow_edits, again, **flags)
    print(f"{model.args.method} on {model.args.env}, device {model.agent.device}", flush=True)
    if args.video is not None:
        path = args.video[0].expanduser() if args.video else model.path.with_name("episode.mp4")
        with record(path) as add_picture:
            watch(model, lambda _, picture: add_picture(picture))
        print(f"Video: {path}", flush=True)
    print_scores(model.script.evaluate(model.agent, model.args))
    if args.beside_random:
        print("A random agent:")
        print_scores(random_returns(model.script, model.args))
