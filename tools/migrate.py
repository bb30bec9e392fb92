"""Bring every run below some folders to the present format, after which the same command continues it.

python tools/migrate.py runs

It can be interrupted and repeated: each file is replaced only when its successor is whole.
"""

import hashlib
import json
import sys
from pathlib import Path
from typing import Any

import filelock
import tyro

from adat_rqdia import format1
from adat_rqdia.errors import is_mendable, one_line_errors, require
from adat_rqdia.scripts import PROCGEN, SCRIPTS, load_script

FILES = ("checkpoint.pt", "model.pt", "result.json", "settings.json")  # the last keeps a script from starting afresh


def migrate(folder: Path) -> str:
    """Returns what was done."""
    reader = load_script(PROCGEN)
    with filelock.FileLock(folder / ".lock", timeout=0):
        found = {name: reader.read(folder / name) for name in FILES if (folder / name).exists()}
        formats = {content["format"] for content in found.values()}
        require(formats <= {1, reader.FORMAT}, "its format is newer than this code. Update the code")
        if not (old := {name: content for name, content in found.items() if content["format"] == 1}):
            return "is up to date"
        first = next(iter(old.values()))
        require(first["script"] in SCRIPTS, f"it is from {first['script']}, which is none of the four scripts")
        script = load_script(first["script"])
        unknown = ", ".join(first["args"].keys() - vars(script.Args()).keys())
        require(not unknown, f"it is from an edited copy ({unknown}), which still opens it. Move it out of runs/")

        run = script.Run(script.Args(**first["args"], cuda=False))
        named_by_hash = hashlib.sha256(json.dumps([first["script"], first["args"]], sort_keys=True).encode())
        if folder.name == run.prefix + named_by_hash.hexdigest()[:8]:  # and not by --run-dir
            folder = rename(folder, run.folder.name)
        for name, content in old.items():
            script.write(folder / name, run.header | convert(name, content, script, run))
    restart = " Procgen's episodes in progress begin anew." * (script.SCRIPT == PROCGEN and "checkpoint.pt" in old)
    return f"is migrated, as {folder.name}.{restart}"


def convert(name: str, content: dict[str, Any], script: Any, run: Any) -> dict[str, Any]:
    """What a file holds beside its header."""
    content = {key: value for key, value in content.items() if key not in ("format", "script", "args", "rng")}
    history = {"id": run.progress["id"], "trained_by": ["format-1"]}
    if name == "model.pt":
        return {"weights": format1.agent(script, run.args, content["weights"]).state_dict()}
    if name == "checkpoint.pt":
        return content | history | {"parts": format1.parts(script, run.args, content["parts"])}
    return content | history | {"own_env": False} if name == "result.json" else content


def rename(folder: Path, name: str) -> Path:
    target = folder.with_name(name)
    if target.exists():  # a command that was refused for want of this tool has left its lock
        require({path.name for path in target.iterdir()} <= {".lock"}, f"{target} is the same run. Move one away")
        (target / ".lock").unlink(missing_ok=True)
    return folder.replace(target)


@one_line_errors()
def main(folders: list[Path], /) -> None:
    """Bring every run below these folders to the present format."""
    runs = {path.parent.resolve() for top in folders for name in FILES for path in top.expanduser().rglob(name)}
    require(runs, f"there is no run below {', '.join(map(str, folders)) or 'no folder'}. Name one, such as: runs")
    left = 0
    for folder in sorted(runs):
        try:
            print(folder, migrate(folder), flush=True)
        except Exception as error:
            if not is_mendable(error):
                raise
            reason = "a process is running in it" if isinstance(error, filelock.Timeout) else error
            print(f"{folder} is not migrated: {reason}", file=sys.stderr)
            left += 1
    require(not left, f"{left} of {len(runs)} runs are not migrated, for the reasons above")


if __name__ == "__main__":
    tyro.cli(main)
