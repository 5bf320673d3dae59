"""What has been done in the last hour, by any daemon that shares the folder."""

import time
from pathlib import Path
from urllib.parse import quote, unquote

from fr_agent.export.act.step import HOUR


class Ledger:
    """A file for each name, whose time is when that was. A dry run keeps them in memory."""

    def __init__(self, state_dir: Path, suffix: str, dry_run: bool) -> None:
        self._folder, self._suffix, self._dry_run = state_dir / "taken-out", suffix, dry_run
        self._times: dict[str, float] = {}

    def _path(self, name: str) -> Path:
        return self._folder / f"{quote(name, safe='')}{self._suffix}"

    def names(self) -> set[str]:
        files = self._folder.glob(f"*{self._suffix}")
        saved = {unquote(path.stem): path.stat().st_mtime for path in files}
        return {name for name, at in (saved | self._times).items() if time.time() - at < HOUR}

    def add(self, name: str) -> None:
        self._times[name] = time.time()
        if not self._dry_run:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._path(name).touch()

    def remove(self, name: str) -> None:
        self._times.pop(name, None)
        self._path(name).unlink(missing_ok=True)
