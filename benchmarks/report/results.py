"""The files of benchmarks/results/."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any


class ResultsError(Exception):
    pass


@dataclass(frozen=True)
class Run:
    """A script's output, and that of the same script on upstream, which may be empty."""

    name: str
    ours: dict[str, Any]
    upstream: dict[str, Any]

    def figure(self, key: str, kind: str = "us") -> Any:
        if key not in self.ours.get(kind, {}):
            raise ResultsError(f"{self.name}.json has no {kind} for {key}: that row failed or was left out")
        return self.ours[kind][key]

    def speed_up(self, key: str) -> float | None:
        """Over upstream."""
        theirs = self.upstream.get("us", {}).get(key)
        return theirs and theirs / self.figure(key)


class Results:
    def __init__(self, folder: Path) -> None:
        self.files = {path.stem: json.loads(path.read_text("utf-8")) for path in sorted(folder.glob("*.json"))}
        self.unused = set(self.files)

    def run(self, name: str, upstream: str | None = None) -> Run:
        upstream = upstream or f"{name}-upstream"
        if name not in self.files:
            raise ResultsError(f"{name}.json is missing")
        run = Run(name, self.files[name], self.files.get(upstream, {}))
        if run.upstream and run.upstream["gpu"] != run.ours["gpu"]:
            raise ResultsError(f"{name}.json and {upstream}.json come from different GPUs")
        self.unused -= {name, upstream}
        return run

    def runs_of(self, script: str) -> list[Run]:
        """script.json and every script-*.json, of which there may be none."""
        names = sorted(name for name in self.files if name.split("-")[0] == script and not name.endswith("-upstream"))
        return [self.run(name) for name in names]
