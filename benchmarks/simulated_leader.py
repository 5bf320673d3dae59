"""`serve` for the `nodes` benchmark, with node 0 of large_job.py in place of real ranks."""

import sys
import time
from pathlib import Path

from msgspec.structs import replace

from benchmarks.large_job import PER_NODE, LargeJob
from fr_agent import cli
from fr_agent.config import Settings
from fr_agent.daemon.node import Daemon
from fr_agent.model import Snapshot
from fr_agent.store.registry import Attempt
from fr_agent.wire.messages import Hello

size, now, port, stall_file = (
    int(sys.argv[1]) * PER_NODE,
    float(sys.argv[2]),
    sys.argv[3],
    sys.argv[4],
)
snapshots = {stalled: LargeJob(size, stalled, now).snapshot(0) for stalled in (False, True)}


class _Attempt(Attempt):
    @property
    def store(self) -> str:
        return f"127.0.0.1:{port}"

    @property
    def ended_at(self) -> None:
        return None

    def snapshot(self, now: float, stall_after: float) -> Snapshot:
        return replace(snapshots[Path(stall_file).exists()], taken_at=time.time())


class _Daemon(Daemon):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.jobs.attempts.append(_Attempt("large", Hello("token", "large", 0, size)))


if __name__ == "__main__":
    from fr_agent.cli import serve

    serve.Daemon = _Daemon  # type: ignore[attr-defined]
    sys.exit(cli.main(["serve", *sys.argv[5:]]))
