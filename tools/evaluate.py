"""Score a saved model under the settings stored in it. With no flags, this repeats its run's last evaluation."""

import argparse
import sys
from pathlib import Path

import numpy as np

from models import load_model, require, watch
from video import write_video


def print_scores(results: dict[str, list[float]]) -> None:
    for key, returns in results.items():
        label = "Score" if key == "returns" else "On the training levels"
        print(f"{label} {np.mean(returns):g} (SD {np.std(returns):.3g} over {len(returns)} episodes)")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a model.pt, or the run folder that holds it")
    parser.add_argument("--eval-episodes", "--episodes", type=int, metavar="N", help="play this many episodes")
    parser.add_argument("--seed", type=int, help="play other episodes than the run's own")
    parser.add_argument("--cuda", action=argparse.BooleanOptionalAction, default=True, help="use a GPU if there is one")
    parser.add_argument(
        "--video", nargs="?", const="", metavar="FILE.mp4", help="record an episode; by default beside the model"
    )
    args = parser.parse_args(argv)
    require(not args.video or args.video.lower().endswith(".mp4"), f"--video must end in .mp4, unlike {args.video}")

    model = load_model(args.model, args.cuda, eval_episodes=args.eval_episodes, seed=args.seed)
    print(f"{model.args.method} on {model.args.env}, device {model.agent.device}", flush=True)
    if args.video is not None:
        path = Path(args.video).expanduser() if args.video else model.path.with_name("episode.mp4")
        try:
            frames = write_video(path, (picture for _, picture in watch(model)), fps=15)
        except OSError as error:
            sys.exit(f"error: cannot write {path}: {error}")
        print(f"Video of {frames} agent steps: {path}", flush=True)
    print_scores(model.script.evaluate(model.agent, model.args))


if __name__ == "__main__":
    main()
