"""The nodes that have been taken out in the last hour, by any daemon that shares the folder."""

import time
from pathlib import Path
from urllib.parse import quote, unquote

from fr_agent.export.act.step import HOUR


class Ledger:
    """A file for each node, whose time is when that was. A dry run keeps them in memory."""

    def __init__(self, state_dir: Path, dry_run: bool) -> None:
        self._folder, self._dry_run = state_dir / "taken-out", dry_run
        self._times: dict[str, float] = {}

    def hosts(self) -> set[str]:
        saved = {unquote(path.stem): path.stat().st_mtime for path in self._folder.glob("*.node")}
        return {host for host, at in (saved | self._times).items() if time.time() - at < HOUR}

    def add(self, host: str) -> None:
        self._times[host] = time.time()
        if not self._dry_run:
            self._folder.mkdir(parents=True, exist_ok=True)
            (self._folder / f"{quote(host, safe='')}.node").touch()
