"""Find the folder that holds a sweep's run, or name a new one."""

import json
import re
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

from adat_rqdia.errors import RunError, command, require
from adat_rqdia.files import digest, read
from adat_rqdia.sweeps.job import MODULES_FILE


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
            require(header["format"] > 1, f"{folder} has format 1. Run: {command('migrate', self.out)}")
            record = folder / MODULES_FILE
            before = json.loads(record.read_bytes()) if record.exists() else {}
            edited = [script.__file__] * (header["code"] != script.CODE)
            edited += [path for path, mark in modules.items() if mark not in before.values()]
            if args.allow_edits or not edited:
                return folder
            if header["format"] == 2:
                advice += f". For runs of the last release: {command('migrate', self.out)}"
            by_hand = not re.search("__[0-9a-f]{8}$", folder.name)
            require(by_hand, f"{folder} is from other code than {', '.join(edited)}. {advice}")
        changed = sorted((k, v) for k, v in settings.items() if v != defaults[k] or k == "exp_name")
        name = f"{args.env}__{args.exp_name[:48]}__{args.seed}__{digest([script.SCRIPT, changed])}"
        folder = self.out / re.sub(r"[^\w.+-]", "_", name)
        taken = (folder / "result.json").exists() or (folder / "checkpoint.pt").exists()
        require(not taken, f"{folder} is damaged, or from code with other defaults. Choose another --out")
        return folder
