"""What one rank's Flight Recorder shows of a played job at any moment, in either dialect."""

import math
from bisect import bisect_right
from operator import attrgetter, itemgetter
from typing import Any, Literal

from simulator.engine import NEVER, Job, Op

START_NS = 1_798_000_000 * 10**9  # the true time at which every job begins
WATCHDOG_SECONDS = 0.1
TIMEOUT_SECONDS = 600

Mode = Literal["full", "active", "counters"]
Dump = dict[str, Any]

_ENQUEUED, _STARTED, _COMPLETED = _COUNTERS = [
    f"last_{stage}_collective" for stage in ("enqueued", "started", "completed")
]


class Recorder:
    """Dumps share their finished entries with each other, so copy one before changing it."""

    def __init__(self, job: Job, number: int, clock_offset_ns: int) -> None:
        self.host = f"node{number // job.setup.ranks_per_host}"
        self.clock_offset_ns = clock_offset_ns
        self._setup = job.setup
        self._rank = job.ranks[number]
        self._legacy = job.setup.dialect == "legacy"
        self._thread_id = str(140_000_000_000_000 + 4096 * number)
        self._phase = job.rng.random() * WATCHDOG_SECONDS
        self._retired_entries: dict[int, tuple[float, Dump]] = {}
        self._changes = self._counter_changes()

    def dump(self, at: float, mode: Mode = "full") -> Dump:
        status: dict[int, dict[str, int]] = {}
        for _, pg_id, counter, value in self._changes[: self._changes_by(at)]:
            if pg_id not in status:
                status[pg_id] = dict.fromkeys(_COUNTERS, -1)
            status[pg_id][counter] = value
        # A group is listed from its first use.
        used = [group for group, own in self._rank.counters.items() if own.pg_id in status]
        dump: Dump = {
            "version": "2.10",
            "pg_config": {
                group.name: {
                    "name": group.name,
                    "desc": group.title[1],
                    "ranks": str(list(group.ranks)),
                }
                for group in sorted(used, key=attrgetter("name"))
            },
            "comm_lib_version": "2.27.3" if self._legacy else "",
            "pg_status": {str(pg_id): status[pg_id] for pg_id in sorted(status)},
        }
        if mode != "counters":
            end = bisect_right(self._rank.ops, at, key=attrgetter("issued"))
            dump["entries"] = [
                self._entry(index, at)
                for index in range(max(0, end - self._setup.ring), end)
                if mode == "full" or self._completed(self._rank.ops[index]) > at
            ]
        return dump

    def changed_at(self, at: float) -> float:
        """When `pg_status` last changed."""
        count = self._changes_by(at)
        return self._changes[count - 1][0] if count else 0.0

    def _changes_by(self, at: float) -> int:
        return bisect_right(self._changes, at, key=itemgetter(0))

    def _polled(self, at: float) -> float:
        """When the watchdog notices what happened at `at`."""
        if at == NEVER or at > self._rank.error_at:
            return NEVER
        return self._phase + math.ceil((at - self._phase) / WATCHDOG_SECONDS) * WATCHDOG_SECONDS

    def _started(self, op: Op) -> float:
        """From when a dump shows it started, short of having completed."""
        visible = self._legacy and self._setup.timing and op.role != "member"
        return op.started if visible and op.started <= self._rank.error_at else NEVER

    def _completed(self, op: Op) -> float:
        """From when a dump shows it completed. Only a legacy dump asks the GPU itself."""
        if op.role == "member" or op.ended > self._rank.error_at:
            return NEVER
        return op.ended if self._legacy else self._polled(op.ended)

    def _counter_changes(self) -> list[tuple[float, int, str, int]]:
        changes = []
        for op in self._rank.ops:
            if op.role == "member":
                continue
            pg_id = self._rank.counters[op.group].pg_id
            if not self._legacy:
                value = op.op_id - 1
            else:
                value = op.seq if op.role == "collective" else op.p2p_seq
            changes.append((op.issued, pg_id, _ENQUEUED, value))
            if self._started(op) < NEVER:
                changes.append((self._polled(op.started), pg_id, _STARTED, value))
            changes.append((self._polled(op.ended), pg_id, _COMPLETED, value))
        return sorted(changes, key=itemgetter(0))

    def _clock(self, at: float) -> int:
        return START_NS + self.clock_offset_ns + int(at * 1e9)

    def _entry(self, index: int, at: float) -> Dump:
        if (known := self._retired_entries.get(index)) and known[0] <= at:
            return known[1]
        op, legacy = self._rank.ops[index], self._legacy
        retired_at = NEVER if op.role == "member" else self._polled(op.ended)
        # Until the watchdog has been there, each dump gives its own time as that of discovery.
        completed = self._clock(min(at, retired_at)) if self._completed(op) <= at else None
        if legacy:
            seen = self._started(op) <= at
            started = self._clock(min(at, self._polled(op.started))) if seen else None
            name, inputs, outputs = f"nccl:{op.name}", op.inputs, op.outputs
        else:
            started = completed
            name = "nccl2:all_to_all_single" if op.name == "all_to_all" else f"nccl2:{op.name}"
            inputs = None if op.name.startswith("recv") else op.inputs
            outputs = None if op.name.startswith("send") else op.outputs
        timed = self._setup.timing and retired_at <= at
        entry = {
            "record_id": self._rank.forgotten + index,
            "pg_id": self._rank.counters[op.group].pg_id,
            "process_group": op.group.title,
            "thread_name": "python",
            "thread_id": self._thread_id,
            "collective_seq_id": op.seq,
            "p2p_seq_id": op.p2p_seq,
            "op_id": op.op_id if legacy else op.op_id - 1,
            "profiling_name": name,
            "time_created_ns": self._clock(op.issued),
            **({"duration_ms": (op.ended - op.started) * 1e3} if timed else {}),
            "input_sizes": [list(inputs)] if inputs else [],
            "input_dtypes": [op.dtype] if inputs else [],
            "output_sizes": [list(outputs)] if outputs else [],
            "output_dtypes": [op.dtype] if outputs else [],
            "state": "completed" if completed else "started" if started else "scheduled",
            "time_discovered_started_ns": started,
            "time_discovered_completed_ns": completed,
            "retired": retired_at <= at,
            "timeout_ms": TIMEOUT_SECONDS * 1000,
            "is_p2p": op.role in ("p2p", "member"),
        }
        if retired_at <= at:
            self._retired_entries[index] = retired_at, entry
        return entry


def recorders(job: Job) -> list[Recorder]:
    """One for each rank. Ranks of one host share a clock."""
    skew_ns, per_host = int(job.setup.skew * 1e9), job.setup.ranks_per_host
    offsets = [job.rng.randint(-skew_ns, skew_ns) for _ in range(0, len(job.ranks), per_host)]
    return [Recorder(job, number, offsets[number // per_host]) for number in range(len(job.ranks))]


def dumps_at_stall(job: Job, mode: Mode) -> dict[int, Dump]:
    """What each rank's watchdog writes when it times out."""
    at = max(rank.ops[-1].issued for rank in job.ranks) + TIMEOUT_SECONDS
    return {number: recorder.dump(at, mode) for number, recorder in enumerate(recorders(job))}
