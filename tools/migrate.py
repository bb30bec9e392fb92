"""Bring every run below some folders to the present format. It can be interrupted and repeated."""

import json
import sys
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import torch
import tyro

from adat_rqdia import format1
from adat_rqdia.cli import require, tool
from adat_rqdia.files import read, replacing
from adat_rqdia.models import make_agent
from adat_rqdia.scripts import SCRIPTS, load_script

FILES = ("checkpoint.pt", "model.pt", "result.json", "settings.json")
RELEASED = ("ebcca2aa", "2d7479d3", "15b05939", "065fb114")  # the code of the four scripts of format 2
PRESENT = ("412798aa", "41c85f67", "21ac206c", "ee697da0")  # and of this release, unedited


class Args(NamedTuple):
    folders: tyro.conf.Positional[tuple[Path, ...]]  # to search for runs, at any depth
    env: str | None = None  # the id under which these runs' environment is now wrapped


def migrate(folder: Path, env: str | None) -> str:
    """Returns what was done."""
    outcome = "is up to date"
    for path in filter(Path.exists, map(folder.joinpath, FILES)):
        old = read(path)
        require(old["format"] in (1, 2, 3), "its format is newer than this code. Update the code")
        require(old["script"] in SCRIPTS, f"it is from {old['script']}, which is none of the four scripts")
        if (new := convert(old, load_script(old["script"]), env)) is not old:
            with replacing(path) as draft:
                if path.suffix == ".pt":
                    torch.save(new, draft)
                else:
                    draft.write_text(json.dumps(new))
            outcome = "is migrated"
        elif old["format"] == 2:
            outcome = "is from an edited copy, and is left as it is. See the changelog"
    return outcome


def convert(content: dict[str, Any], script: Any, env: str | None) -> dict[str, Any]:
    """A release's run passes to today's code, and remembers which code trained it."""
    require(script.CODE in PRESENT, f"{script.__file__} is edited, and must not pass for the run's code")
    known = {name: value for name, value in content["args"].items() if hasattr(script.Args, name)}
    if content["format"] == 1:
        require(known == content["args"], "it has an edited copy's flags, and that copy still opens it")
        args = script.Args(**known, cuda=False)
        content = content | {"trained_by": ["format-1"], "code": RELEASED[0], "args": script.settings(args)}
        content |= {"file": f"{script.SCRIPT}.py", "defaults": script.settings(script.Args())}
        if "weights" in content:
            content["weights"] = format1.agent(script, args, content["weights"]).state_dict()
        if "parts" in content:
            content["parts"] = format1.parts(script, args, content["parts"])
    if content["format"] < 3 and content["code"].partition("+")[0] in RELEASED:
        content = content | {"format": 3, "code": script.CODE}
    if env and env != known["env"]:
        require(not script.find_game(known["env"]), f"--env is not for the benchmark's {known['env']}")
        weights = content.get("weights") or content.get("parts", {}).get("agent")
        make_agent(script, script.Args(**known | {"env": env}, cuda=False), weights)  # refuses a misfit
        content = content | {"env": env, "former_env": known["env"], "args": content["args"] | {"env": env}}
    return content


@tool
def main(argv: list[str]) -> None:
    args, left = tyro.cli(Args, args=argv, description=__doc__), 0
    paths = [path for top in args.folders for name in FILES for path in top.expanduser().rglob(name)]
    folders = sorted({path.parent.resolve() for path in paths})
    require(folders, "name a folder with runs below it, such as: runs")
    if args.env:
        former = {read(path)["args"]["env"] for path in paths} - {args.env}
        require(len(former) <= 1, f"--env wraps one environment, and these runs have {sorted(former)}")
    for folder in folders:
        try:
            with filelock.FileLock(folder / ".lock", timeout=0):
                print(folder, migrate(folder, args.env), flush=True)
        except (OSError, ValueError) as error:
            reason = "a process is running in it" if isinstance(error, filelock.Timeout) else error
            print(f"{folder} is not migrated: {reason}", file=sys.stderr)
            left += 1
    require(not left, f"{left} of {len(folders)} runs are not migrated, for the reasons above")
