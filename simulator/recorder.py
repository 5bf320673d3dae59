"""What one rank's Flight Recorder shows of a played job at any moment, in each dialect."""

import math
from bisect import bisect_right
from itertools import accumulate
from operator import attrgetter
from typing import Any, Literal, NamedTuple

from simulator.engine import NEVER, Job, Op

START_NS = 1_798_000_000 * 10**9  # the true time at which every job begins
TIMEOUT_SECONDS = 600
_POLL_SECONDS = {"legacy": 0.1, "nccl2": 0.5}
_OVERLAP = 8  # entries: more than a batch has

Mode = Literal["full", "active", "counters"]
Dump = dict[str, Any]

ENQUEUED, STARTED, COMPLETED = _COUNTERS = [
    f"last_{stage}_collective" for stage in ("enqueued", "started", "completed")
]


class Change(NamedTuple):
    """Of a counter in `pg_status`."""

    at: float
    pg_id: int
    counter: str
    value: int


class Recorder:
    """Dumps share their finished entries with each other, so copy one before changing it."""

    def __init__(self, job: Job, number: int, clock_offset_ns: int) -> None:
        self.host = f"node{number // job.setup.ranks_per_host}"
        self.clock_offset_ns = clock_offset_ns
        self.name = "nccl" if job.setup.dialect == "legacy" else job.setup.dialect
        self.thread_id = str(140_000_000_000_000 + 4096 * number)
        self._setup = job.setup
        self._rank = job.ranks[number]
        self._legacy = job.setup.dialect == "legacy"
        self._phase = job.rng.random()
        self._retired_entries: dict[int, Dump] = {}
        self._retired_at = self._retirements()
        # When each entry and all before it have retired. Members of a batch never do.
        own = zip(self._rank.ops, self._retired_at, strict=True)
        self._settled_at = list(accumulate((0 if o.role == "member" else at for o, at in own), max))
        self.changes = self._counter_changes()

    def clock(self, at: float) -> int:
        """What this rank's clock reads at a true time."""
        return START_NS + self.clock_offset_ns + int(at * 1e9)

    def issued_by(self, at: float) -> int:
        return bisect_right(self._rank.ops, at, key=attrgetter("issued"))

    def dump(self, at: float, mode: Mode = "full", since: float | None = None) -> Dump:
        """For a reader that took a dump at `since`, most of what it has seen retire is left out.

        It is given every later entry, as a hook reads the ring before it wraps.
        """
        status: dict[int, dict[str, int]] = {}
        for _, pg_id, counter, value in self.changes[: self._changes_by(at)]:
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
            end = self.issued_by(at)
            start = end - self._setup.ring
            if since is not None:
                unsettled = bisect_right(self._settled_at, since)
                start = min(max(start, unsettled - _OVERLAP), self.issued_by(since) - _OVERLAP)
            dump["entries"] = [
                self._entry(index, at)
                for index in range(max(0, start), end)
                if mode == "full" or self._completed(index) > at
            ]
        return dump

    def changed_at(self, at: float) -> float:
        """When `pg_status` last changed."""
        count = self._changes_by(at)
        return self.changes[count - 1].at if count else 0.0

    def _changes_by(self, at: float) -> int:
        return bisect_right(self.changes, at, key=attrgetter("at"))

    def _polled(self, at: float) -> float:
        """When the watchdog notices what happened at `at`. Gloo needs none."""
        if at == NEVER or at > self._rank.error_at:
            return NEVER
        period = _POLL_SECONDS.get(self._setup.dialect)
        return (math.ceil(at / period - self._phase) + self._phase) * period if period else at

    def _retirements(self) -> list[float]:
        """nccl2 polls slowly, and also looks at a group's work when its next is issued."""
        ops = self._rank.ops
        times = [NEVER if op.role == "member" else self._polled(op.ended) for op in ops]
        if self._setup.dialect == "nccl2":
            issues = {g: [op.issued for op in ops if op.group is g] for g in self._rank.counters}
            for index, op in enumerate(ops):
                later = issues[op.group]
                after = bisect_right(later, op.ended)
                if after < len(later) and later[after] <= self._rank.error_at:
                    times[index] = min(times[index], later[after])
        return times

    def _started(self, op: Op) -> float:
        """From when a dump shows it started, short of having completed."""
        visible = self._legacy and self._setup.timing and op.role != "member"
        return op.started if visible and op.started <= self._rank.error_at else NEVER

    def _completed(self, index: int) -> float:
        """From when a dump shows it over. Only a legacy dump asks the GPU itself."""
        retired_at = self._retired_at[index]
        return self._rank.ops[index].ended if self._legacy and retired_at < NEVER else retired_at

    def _counter_changes(self) -> list[Change]:
        changes = []
        for op, retired_at in zip(self._rank.ops, self._retired_at, strict=True):
            if op.role == "member":
                continue
            pg_id = self._rank.counters[op.group].pg_id
            if not self._legacy:
                value = self._op_id(op)
            else:
                value = op.seq if op.role == "collective" else op.p2p_seq
            changes.append(Change(op.issued, pg_id, ENQUEUED, value))
            if self._started(op) < NEVER:
                changes.append(Change(self._polled(op.started), pg_id, STARTED, value))
            changes.append(Change(retired_at, pg_id, COMPLETED, value))
        return sorted((change for change in changes if change.at < NEVER), key=attrgetter("at"))

    def _op_id(self, op: Op) -> int:
        return op.op_id - (self._setup.dialect == "nccl2")

    def _discoveries(self, index: int, at: float) -> tuple[int | None, int | None]:
        """When the entry says that it started and completed. Gloo's say neither."""
        op, done = self._rank.ops[index], not self._rank.blocking and self._completed(index) <= at
        # Until the watchdog has been there, each dump gives its own time as that of discovery.
        completed = self.clock(min(at, self._retired_at[index])) if done else None
        if not self._legacy:
            return completed, completed
        seen = self._started(op) <= at
        return self.clock(min(at, self._polled(op.started))) if seen else None, completed

    def _entry(self, index: int, at: float) -> Dump:
        op, retired = self._rank.ops[index], self._retired_at[index] <= at
        if retired and index in self._retired_entries:
            return self._retired_entries[index]
        started, completed = self._discoveries(index, at)
        name, inputs, outputs = op.name, op.inputs, op.outputs
        if self._setup.dialect == "nccl2":
            name = "all_to_all_single" if name == "all_to_all" else name
            inputs = None if name.startswith("recv") else inputs
            outputs = None if name.startswith("send") else outputs
        timed = self._setup.timing and retired
        entry = {
            "record_id": self._rank.forgotten + index,
            "pg_id": self._rank.counters[op.group].pg_id,
            "process_group": op.group.title,
            "thread_name": "python",
            "thread_id": self.thread_id,
            "collective_seq_id": op.seq,
            "p2p_seq_id": op.p2p_seq,
            "op_id": self._op_id(op),
            "profiling_name": f"{self.name}:{name}",
            "time_created_ns": self.clock(op.issued),
            **({"duration_ms": (op.ended - op.started) * 1e3} if timed else {}),
            "input_sizes": [list(inputs)] if inputs else [],
            "input_dtypes": [op.dtype] if inputs else [],
            "output_sizes": [list(outputs)] if outputs else [],
            "output_dtypes": [op.dtype] if outputs else [],
            "state": "completed" if completed else "started" if started else "scheduled",
            "time_discovered_started_ns": started,
            "time_discovered_completed_ns": completed,
            "retired": retired,
            "timeout_ms": TIMEOUT_SECONDS * 1000,
            "is_p2p": op.role in ("p2p", "member"),
        }
        if retired:
            self._retired_entries[index] = entry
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
