"""Score a saved model under the settings stored in it. With no flags, this repeats its run's last evaluation."""

import argparse
from pathlib import Path

from adat_rqdia.errors import one_line_errors, require
from adat_rqdia.saved_model import load_model, watch
from adat_rqdia.video import record
from random_agent import print_scores, random_returns


@one_line_errors()
def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", type=Path, help="a model.pt, or the run folder that holds it")
    add("--eval-episodes", "--episodes", type=int, metavar="N", help="play this many episodes")
    add("--seed", type=int, help="play other episodes than the run's own")
    add("--env", help="play this environment, which must have the same images and actions")
    add("--video", nargs="?", const="", metavar="FILE.mp4", help="record an episode; by default beside the model")
    add("--beside-random", action="store_true", help="also score a random agent on the same episodes")
    add("--script", type=Path, action="append", default=[], help="the edited copy that trained the model")
    add("--allow-edits", action="store_true", help="go on although the code has changed since")
    add("--cuda", action=argparse.BooleanOptionalAction, default=True, help="use a GPU if there is one")
    options = vars(parser.parse_args(argv))
    video, beside_random = options.pop("video"), options.pop("beside_random")
    require(not video or video.lower().endswith(".mp4"), f"--video must end in .mp4, unlike {video}")

    model = load_model(options.pop("model"), options.pop("script"), **options)
    print(f"{model.args.method} on {model.args.env}, device {model.agent.device}", flush=True)
    if video is not None:
        path = Path(video).expanduser() if video else model.path.with_name("episode.mp4")
        with record(path) as add_picture:
            watch(model, lambda _, picture: add_picture(picture))
        print(f"Video: {path}", flush=True)
    print_scores(model.script.evaluate(model.agent, model.args, lambda _: None))
    if beside_random:
        print("A random agent:")
        print_scores(random_returns(model.script, model.args))


if __name__ == "__main__":
    main()
