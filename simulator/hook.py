"""The messages that one rank's hook sends, for a daemon that looks only now and then.

Of the stream between two looks, it sends what leaves a trace in the daemon: that the rank moved, a
few samples of its activity, its new entries and its last pulse.
"""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby
from operator import attrgetter
from random import Random
from typing import Any, Literal

import msgspec

from fr_agent.model import Frame
from fr_agent.wire.v1 import ingest_pb2 as pb
from simulator.aftermath import Fate
from simulator.engine import NEVER, Doing, Span
from simulator.recorder import COMPLETED, STARTED
from simulator.run import Run
from simulator.stacks import STACKS

# `basic` has no stream probe, stalls, batches or arrivals. In every other job it also lacks its
# native library, and so says nothing of a C++ exception or a fatal signal.
Version = Literal["full", "basic"]
Message = tuple[float, pb.ReportRequest]  # and the true time at which it is sent

_PULSE_SECONDS = _STILL_SECONDS = 0.35
_QUIET_SECONDS = 0.4  # after which a dump follows the last change
_ROUTINE_SECONDS = 2.0
_SAMPLES_AGO = (9.5, 2.0, 0.0)
_POLL_SECONDS = 0.2
_SHARE_SECONDS = 30.0
_MARK_SECONDS = 10e-6  # from the hook's event to the entry
_SAVED_BYTES_PER_SECOND = 1e8
_ASLEEP: tuple[Doing, ...] = ("call", "wait", "sleep", "loader")


def _frames(stack: Sequence[Frame]) -> list[pb.Frame]:
    return [pb.Frame(function=f.function, file=f.file, line=f.line, source=f.source) for f in stack]


_FRAMES = {doing: _frames(stack) for doing, stack in STACKS.items()}


class _Total:
    """How much of the time so far lies in some intervals, which are in order and apart."""

    def __init__(self, intervals: Sequence[tuple[float, float]]) -> None:
        self._starts = [start for start, _ in intervals]
        self._ends = [end for _, end in intervals]
        self._before = [0.0, *accumulate(end - start for start, end in intervals)]

    def until(self, at: float) -> float:
        last = bisect_right(self._starts, at) - 1
        if last < 0:
            return 0.0
        return self._before[last] + min(at, self._ends[last]) - self._starts[last]


class Hook:
    def __init__(self, run: Run, number: int, version: Version) -> None:
        self.fate = run.fates[number] if run.fates else Fate()
        self.native = version == "full" or run.seed % 2 == 0
        self._run, self._number, self._full = run, number, version == "full"
        self._rank, self._recorder = run.job.ranks[number], run.recorders[number]
        self._probes = self._full and not self._rank.blocking
        self._rng = Random(f"hook {run.seed} {number}")
        self._asleep = _Total([s[:2] for s in self._rank.spans if s.doing in _ASLEEP])
        self._saving = _Total([s[:2] for s in self._rank.spans if s.doing == "save"])
        queue = self._rank.queue
        starts = [max(q.at, queue[n - 1].done if n else 0.0) for n, q in enumerate(queue)]
        self._busy = _Total([(s, q.done) for s, q in zip(starts, queue, strict=True) if s < NEVER])
        self._sent_at = self._moved_at = self._completed_at = 0.0
        self._dumped_at: float | None = None
        self._changes_seen = self._arrivals_sent = 0
        self._counters: dict[tuple[int, str], int] = {}
        self._pending_since: dict[int, float] = {}

    def greeting(self) -> Iterator[Message]:
        run, began_ns = self._run, self._recorder.clock(0)
        width = run.setup.ranks_per_host
        hello = pb.Hello(
            token=f"rank-{self._number}",
            job="simulated",
            rendezvous="head:29500",
            rank=self._number,
            world_size=run.world_size,
            host=self._recorder.host,
            pid=4000 + self._number,
            local_world_size=min(width, run.world_size - self._number // width * width),
            started_unix_ns=began_ns,
        )
        yield 0.0, pb.ReportRequest(hello=hello)
        for group, own in self._rank.counters.items():
            declared = pb.Group(
                name=group.name,
                description=group.title[1],
                ranks=group.ranks,
                created_unix_ns=began_ns,
                local_id=own.pg_id if run.setup.dialect == "legacy" else None,
            )
            yield 0.0, pb.ReportRequest(group=declared)

    def messages(self, until: float) -> Iterator[Message]:
        """What it has sent since the last call. Its last pulse is a moment old."""
        fate, since = self.fate, self._sent_at
        dies = fate.at <= until
        at = fate.at if dies else max(until - self._rng.random() * _PULSE_SECONDS, since)
        if at == since:
            return
        self._sent_at = at
        self._follow_counters(at)
        if self._moved_at > since:
            yield self._moved_at, pb.ReportRequest(pulse=pb.Pulse(still_seconds=0.0))
        for sampled_at in (at - ago for ago in _SAMPLES_AGO):
            if sampled_at > since and sampled_at >= self._moved_at:
                yield sampled_at, pb.ReportRequest(activity=self._activity(sampled_at))
        raised = fate.raised if fate.raised and since < fate.raised.at <= at else None
        if raised:
            error = pb.Error(
                id="1",
                type=raised.type,
                message=raised.message,
                source=pb.ERROR_SOURCE_MAIN,
                unix_ns=self._recorder.clock(raised.at),
                frames=_FRAMES[self._rank.spans[-2].doing],
            )
            yield raised.at, pb.ReportRequest(error=error)
        flushes = dies and (self.native or fate.return_code >= 0)
        yield from self._records(at, urgent=flushes or raised is not None)
        yield at, pb.ReportRequest(pulse=self._pulse(at))
        if dies:
            yield from ((at, request) for request in self._last_words())

    def _follow_counters(self, until: float) -> None:
        """As the hook does, it takes a group whose two counters differ to have work pending."""
        changes = self._recorder.changes
        end = bisect_right(changes, until, key=attrgetter("at"))
        for at, pg_id, counter, value in changes[self._changes_seen : end]:
            if counter == STARTED:
                continue
            completes = counter == COMPLETED
            self._counters[pg_id, counter], self._moved_at = value, at
            self._completed_at = at if completes else self._completed_at
            if (
                len({v for (its, _), v in self._counters.items() if its == pg_id}) == 1
                and completes
            ):
                self._pending_since.pop(pg_id, None)
            elif completes or pg_id not in self._pending_since:
                self._pending_since[pg_id] = at
        self._changes_seen = end

    def _span(self, at: float) -> Span:
        spans = self._rank.spans
        last = bisect_right(spans, at, key=attrgetter("start")) - 1
        return spans[last] if last >= 0 and at < spans[last].end else Span(at, at, "compute")

    def _activity(self, at: float) -> pb.Activity:
        span = self._span(at)
        main = pb.Thread(
            name="MainThread", frames=_FRAMES[span.doing], main=True, id=self._recorder.thread_id
        )
        idle = span.doing in _ASLEEP and at - span.start > 0.5
        if not idle and at - self._moved_at < _STILL_SECONDS:
            return pb.Activity(threads=[main])
        return pb.Activity(
            threads=[main],
            cpu_seconds=at - self._asleep.until(at) + self.fate.dumping_seconds(at),
            io_bytes=int(self._saving.until(at) * _SAVED_BYTES_PER_SECOND),
            main_idle=idle,
        )

    def _records(self, at: float, urgent: bool) -> Iterator[Message]:
        """A rank that keeps moving is dumped every two seconds, and one that stops at once."""
        recorder, before = self._recorder, self._dumped_at
        if not urgent and at - self._moved_at < _QUIET_SECONDS:
            at = at // _ROUTINE_SECONDS * _ROUTINE_SECONDS
        if before is not None and recorder.changed_at(at) <= before:
            return
        self._dumped_at = at
        dump = pb.RawDump(
            recorder=recorder.name,
            data=msgspec.json.encode(recorder.dump(at, since=before)),
            taken_monotonic_ns=int(at * 1e9),
            batches=self._batches(at) if self._probes else None,
        )
        if self._probes:
            yield from ((at, pb.ReportRequest(arrivals=each)) for each in self._arrivals(at))
        yield at, pb.ReportRequest(raw_dump=dump)

    def _batches(self, at: float) -> pb.Batches:
        """Single sends and receives are in a known order only where they share a stream."""
        setup, clock = self._run.setup, self._recorder.clock
        calls = {
            op.call: op.issued
            for op in self._rank.ops[: self._recorder.issued_by(at)]
            if op.role != "collective"
            and (setup.one_stream or (setup.style.batched_p2p and op.group.axis == "pipeline"))
        }
        return pb.Batches(
            began_unix_ns=[clock(issued - _MARK_SECONDS) for issued in calls.values()],
            ended_unix_ns=[clock(issued + _MARK_SECONDS) for issued in calls.values()],
        )

    def _reached_by(self, at: float) -> int:
        return bisect_right(self._rank.ops, min(at, self._rank.error_at), key=attrgetter("reached"))

    def _arrivals(self, at: float) -> Iterator[pb.Arrivals]:
        start, self._arrivals_sent = self._arrivals_sent, self._reached_by(at)
        ops = [op for op in self._rank.ops[start : self._arrivals_sent] if op.role == "collective"]
        clock, by_group = self._recorder.clock, attrgetter("group.name")
        for name, grouped in groupby(sorted(ops, key=by_group), by_group):
            its = list(grouped)
            yield pb.Arrivals(
                group=name,
                issued_unix_ns=[clock(op.issued - _MARK_SECONDS) for op in its],
                reached_unix_ns=[clock(op.reached) for op in its],
                seqs=[op.seq for op in its],
            )

    def _pulse(self, at: float) -> pb.Pulse:
        behind = self._moved_at > (self._dumped_at or 0.0)
        pulse = pb.Pulse(still_seconds=at - self._moved_at, records_behind=behind)
        if self._full:
            pulse.since_completion_seconds = at - self._completed_at
            pulse.stalls.extend(
                pb.Stall(recorder=self._recorder.name, local_id=pg_id, seconds=at - since)
                for pg_id, since in self._pending_since.items()
                if at - since >= 1.0 and since < (self._dumped_at or 0.0)
            )
        if self._probes and at < self._rank.error_at:
            pulse.probe.MergeFrom(self._probe(at // _POLL_SECONDS * _POLL_SECONDS))
        return pulse

    def _probe(self, at: float) -> pb.StreamProbe:
        """An event precedes each operation, and polls notice a stream that stays busy."""
        queue, ops = self._rank.queue, self._rank.ops
        window = min(at, _SHARE_SECONDS)
        busy_seconds = self._busy.until(at) - self._busy.until(at - window)
        probe = pb.StreamProbe(busy_share=min(busy_seconds / window, 1.0) if window >= 2 else None)
        head = bisect_right(queue, at, key=attrgetter("done"))
        if head == len(queue) or queue[head].at > at:
            return probe
        running_since = max(queue[head].at, queue[head - 1].done if head else 0.0)
        noticed_at = min(math.ceil(running_since / _POLL_SECONDS) * _POLL_SECONDS, at)
        unreached = self._reached_by(at)
        marked_at = ops[unreached].issued - _MARK_SECONDS if unreached < len(ops) else NEVER
        probe.busy, probe.held_seconds = True, at - noticed_at
        probe.oldest_event_unix_ns = self._recorder.clock(min(marked_at, noticed_at))
        return probe

    def _last_words(self) -> Iterator[pb.ReportRequest]:
        fate, at_ns = self.fate, self._recorder.clock(self.fate.at)
        bodies: list[dict[str, Any]] = []
        if fate.stopped_by_launcher:
            bodies.append({"launcher_note": {"stopping": True, "unix_ns": at_ns}})
        if fate.return_code >= 0:
            bodies.append({"goodbye": {"exit_code": fate.return_code}})
        elif self.native:
            if fate.thrown and fate.thrown.at <= fate.at:
                kind, what = fate.thrown.type.encode(), fate.thrown.message.encode()
                throw = {"type": kind, "what": what, "thread": b"pt_nccl_watchdg"}
                bodies.append({"terminate": throw | {"unix_ns": at_ns, "count": 1}})
            caught = {"number": -fate.return_code, "from_parent": fate.stopped_by_launcher}
            bodies.append({"signal": caught | {"unix_ns": at_ns, "flushed": True}})
        bodies.append({"launcher_note": {"return_code": fate.return_code}})
        return (pb.ReportRequest(**body) for body in bodies)
