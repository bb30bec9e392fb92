"""Import one of the four scripts, or a user's copy of one."""

import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from adat_rqdia.cli import RunError, require

PROCGEN, CONTROL = "adat_ppo_procgen", "rqdia_drq_dmc"
SCRIPTS = (PROCGEN, "adat_rainbow", "rqdia_der_atari", CONTROL)
ROOT = next(folder for folder in Path(__file__).resolve().parents if (folder / f"{PROCGEN}.py").exists())


def find_script(typed: str | Path) -> Path | None:
    """The file that was named, with or without .py. A bare name of the four stands for the project's own."""
    path = Path(typed).expanduser()
    if str(typed) in SCRIPTS or (not path.exists() and str(typed).removesuffix(".py") in SCRIPTS):
        return ROOT / f"{path.stem}.py"
    return next((each.absolute() for each in (path, Path(f"{path}.py")) if each.is_file()), None)


def load_script(typed: str | Path) -> Any:
    if not (path := find_script(typed)):
        raise RunError(
            f"there is no script {typed}. Name a copy by its path, or one of: {', '.join(SCRIPTS)}"
        )
    if getattr(imported := sys.modules.get(path.stem), "__file__", None) == str(path):
        return imported
    require(b"SCRIPT = " in path.read_bytes(), f"{path} has no SCRIPT line, so it is no copy of a script")
    sys.path[:0] = [str(path.parent), ""]  # for its own modules, which a run folder's copy has left behind
    script = sys.modules[str(path)] = ModuleType(str(path))
    script.__file__ = str(path)
    exec(compile(path.read_bytes(), path, "exec"), vars(script))  # cached bytecode can miss a quick edit
    return script


def load_current(typed: str | Path) -> Any:
    script = load_script(typed)
    require(hasattr(script, "find_game"), f"{typed} is a copy of an older release. See the changelog")
    return script
