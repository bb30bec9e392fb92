"""Find the local modules that a script and its environment import, since an edit to one is other code."""

import ast
import multiprocessing
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from hashlib import sha256
from itertools import accumulate, product
from pathlib import Path

from adat_rqdia.errors import RunError
from adat_rqdia.scripts import ROOT, load_script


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
            script.make_env(script.Args(env=env)).close()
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
            for root, alias in product(
                file.parents[level - 1 : level] or list(map(Path, set(sys.path))), node.names
            ):
                for part in accumulate(f"{module}.{alias.name}".split("."), Path.joinpath, initial=root):
                    yield from (Path(f"{part}.py"), part / "__init__.py")
