"""Find the folder that holds a sweep's run, or name a new one. An edit to any local module is other code."""

import ast
import json
import multiprocessing
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from hashlib import sha256
from itertools import accumulate, product
from pathlib import Path
from typing import Any

from adat_rqdia.cli import RunError, require, shell_line
from adat_rqdia.files import read
from adat_rqdia.scripts import ROOT, load_script

MODULES_FILE = "sweep.json"  # in a run folder: the local modules that its run was started with


class Folders:
    def __init__(self, out: Path) -> None:
        self.out, self.known = out, defaultdict(list)
        for marker, name in [("result.json", "result.json"), ("checkpoint.pt", "settings.json")]:
            for path in sorted(out.glob(f"*/{marker}"), reverse=True):  # finished runs first, then the newest
                with suppress(RunError):
                    header = read(path.with_name(name))
                    self.known[header["script"], header["args"].get("env")].append((path.parent, header))

    def choose(self, script: Any, args: Any, modules: dict[str, str]) -> Path:
        settings, defaults = script.settings(args), script.settings(script.Args())
        advice = "For new runs, choose another --out. To count and continue such runs: --allow-edits"
        for folder, header in self.known[script.SCRIPT, args.env]:
            if defaults | header["args"] != settings:
                continue
            require(header["format"] > 1, f"{folder} has format 1. Run: {shell_line('migrate', self.out)}")
            record = folder / MODULES_FILE
            before = json.loads(record.read_bytes()) if record.exists() else {}
            marks = {(Path(path).name, mark) for path, mark in before.items()}
            edited = [script.__file__] * (header["code"] != script.CODE)
            edited += [path for path, mark in modules.items() if (Path(path).name, mark) not in marks]
            if args.allow_edits or not edited:
                return folder
            if header["format"] == 2:
                advice += f". For runs of the last release: {shell_line('migrate', self.out)}"
            by_hand = not re.search("__[0-9a-f]{8}$", folder.name)
            require(
                by_hand,
                f"{folder} is from other code than, or has no record of, {', '.join(edited)}. {advice}",
            )
        changed = sorted((k, v) for k, v in settings.items() if v != defaults[k] or k == "exp_name")
        key = sha256(json.dumps([script.SCRIPT, changed]).encode()).hexdigest()[:8]
        folder = self.out / re.sub(r"[^\w.+-]", "_", f"{args.env}__{args.exp_name:.48}__{args.seed}__{key}")
        taken = (folder / "result.json").exists() or (folder / "checkpoint.pt").exists()
        require(not taken, f"{folder} is damaged, or from code with other defaults. Choose another --out")
        return folder


def fingerprint(path: str | Path) -> str:
    return sha256(Path(path).read_text("latin-1").encode()).hexdigest()[:16]  # line endings aside


def local_modules(script: str, env: str | None) -> dict[str, str]:
    """Each module's fingerprint by its path. A new process looks, so that no other run's imports count."""
    files = [Path(script)]
    if env or Path(script).parent != ROOT:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            files += pool.submit(loaded, script, env).result()
    found = set()
    while files:
        if (file := files.pop().resolve()) not in found and is_local(file):
            found.add(file)
            files += mentioned(file) if file.suffix == ".py" else []
    return {str(file): fingerprint(file) for file in found - {Path(script).resolve()}}


def loaded(path: str, env: str | None) -> list[Path]:
    before = set(sys.modules)
    script = load_script(path)
    try:
        if env:
            (made := script.make_env(script.Args(env=env))).reset(seed=0)
            made.step(made.action_space.sample())
    except script.RunError as error:  # whose class cannot leave this process
        raise RunError(str(error)) from None
    new = [vars(module) for name, module in sys.modules.items() if module and name not in before]
    return [Path(module["__file__"]) for module in new if module.get("__file__")]


def is_local(file: Path) -> bool:
    installed = {"site-packages", "dist-packages"} & set(file.parts)
    return file.is_file() and not installed and not file.is_relative_to(Path(ast.__file__).resolve().parent)


def mentioned(file: Path) -> Iterator[Path]:
    """Where this file's imports may lie, also those inside functions that have not run yet."""
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            level, module = getattr(node, "level", 0), getattr(node, "module", None) or ""
            roots = file.parents[level - 1 : level] or list(map(Path, set(sys.path)))
            for root, alias in product(roots, node.names):
                for part in accumulate(f"{module}.{alias.name}".split("."), Path.joinpath, initial=root):
                    yield from (Path(f"{part}.py"), part / "__init__.py")
