"""Follows the Flight Recorders' counters, and takes their dumps on a thread that may block."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable

from fr_agent.hook import flight, pb, periods, ring, threads
from fr_agent.hook.builtin import time
from fr_agent.hook.cadence import Cadence
from fr_agent.hook.guard import contained

MAX_DUMP_BYTES = 30 << 20


class DumpScheduler:
    """Used by the reporter's thread, except for `add`."""

    def __init__(self, wake: Callable[[], None], call_sites: Callable[[], list[bytes]]) -> None:
        self._wake, self._call_sites = wake, call_sites
        self._sources: list[tuple[flight.FlightRecorder, Cadence]] = []
        self._wanted: deque[tuple[flight.FlightRecorder, Cadence, int, int | None]] = deque()
        self._asked = threads.Event()
        self._done: deque[tuple[Cadence, int, float, bytes, int | None]] = deque()
        self.batches: Callable[[], bytes] = bytes  # RawDump.batches, once there is an NCCL group
        self._needs_full: set[Cadence] = set()
        # Rises when full dumps are asked for. What follows on from an older dump is then dropped.
        self._round = 0
        self._daemon_takes_ring_dumps = True  # until one answers otherwise
        self.in_flight = 0
        self.off = False

    def names(self) -> set[str]:
        return {recorder.name for recorder, _ in self._sources}

    def add(self, recorder: flight.FlightRecorder) -> None:
        self.off = flight.buffer_size() == 0
        if not self._sources:
            threads.start(self._run)
        self._sources = [
            *self._sources,
            (recorder, Cadence(recorder.room, recorder.sampled, recorder.has_watchdog)),
        ]
        recorder.offer_last_dump()

    def observe(self, now: float) -> bool:
        changes = [cadence.observe(source.counters(), now) for source, cadence in self._sources]
        return any(changes)

    def tick_seconds(self, now: float) -> float:
        return min(
            (cadence.tick_seconds(now) for _, cadence in self._sources), default=periods.TICK
        )

    @property
    def since_completion(self) -> list[float]:
        return [cadence.stalls.since_completion for _, cadence in self._sources]

    def report(self, held: bool) -> bytes:
        """Pulse.records_behind, and the counters and stalls. `held`: the GPU does not advance."""
        behind, parts = False, []
        for recorder, cadence in self._sources:
            counted = recorder.mode == flight.COUNTED
            counters, stalls = cadence.counters, cadence.shown_stalls()
            if counted:
                counters, stalls = recorder.in_collectives(counters, held), cadence.stalls.lasting()
                behind |= not cadence.stalls.seconds.keys() <= counters.keys()
            else:
                behind |= cadence.version != cadence.settled_version
            name = pb.Counter.recorder(recorder.name)
            parts += [
                pb.Pulse.counters(
                    name,
                    pb.Counter.local_id(key),
                    pb.Counter.enqueued(enqueued),
                    pb.Counter.completed(completed),
                    pb.Counter.exact(counted),
                )
                for key, (enqueued, completed) in counters.items()
                if recorder.sampled and recorder.name == flight.LEGACY_NCCL and key >= 0
            ]
            parts += [
                pb.Pulse.stalls(name, pb.Stall.local_id(key), pb.Stall.seconds(seconds))
                for key, seconds in stalls.items()
            ]
        unsent = sum(cadence.unread for r, cadence in self._sources if not r.sampled)
        return pb.Pulse.records_behind(behind) + pb.Pulse.unsent_records(unsent) + b"".join(parts)

    def request(self, now: float, stall_after: float, urgent: bool = False) -> None:
        """Start the dumps that are due, or if urgent, all that would show anything new."""
        if self.in_flight and not urgent:
            return
        wall = time.time()
        for recorder, cadence in self._sources:
            stale = cadence.version != cadence.settled_version
            wanted = (urgent and stale) or cadence.due(now, wall, stall_after)
            if wanted:
                self._begin(recorder, cadence, now, wall)

    def request_full_dumps(self, now: float) -> None:
        """Start dumps that need no earlier one."""
        self._round += 1
        for recorder, cadence in self._sources:
            if cadence.counters:
                self._needs_full.add(cadence)
                self._begin(recorder, cadence, now, time.time())

    def _begin(
        self, recorder: flight.FlightRecorder, cadence: Cadence, now: float, wall: float
    ) -> None:
        if recorder.mode != flight.COUNTED:
            self.in_flight += 1
            follows = (
                self._round if recorder.reads_in_place and cadence not in self._needs_full else None
            )
            self._wanted.append((recorder, cadence, cadence.begin(now, wall), follows))
            self._asked.set()
            self._needs_full.discard(cadence)

    @property
    def is_expensive(self) -> bool:
        """Whether any dump is taken only when it must be."""
        return any(r.sampled or not r.reads_in_place for r, c in self._sources if c.counters)

    def collect(self) -> list[bytes]:
        """The dumps that have finished, as requests, behind the call sites of their records."""
        requests = []
        while self._done:
            cadence, version, cost, request, follows = self._done.popleft()
            self.in_flight -= 1
            request = request if follows in (None, self._round) else b""
            cadence.end(version if request else None, cost)
            if request:
                requests.append(request)
            else:
                self._needs_full.add(cadence)
        with contained:
            requests[:0] = self._call_sites() if requests else []
        return requests

    def follow_daemon(self, takes_ring_dumps: bool) -> None:
        """A daemon that takes none gets PyTorch's own dumps, beginning with what it ignored."""
        if takes_ring_dumps != self._daemon_takes_ring_dumps:
            self._daemon_takes_ring_dumps = takes_ring_dumps
            ring.set_refused(not takes_ring_dumps)
            for recorder, cadence in self._sources:
                cadence.ring_size = recorder.room
            self.forget()

    def forget(self) -> None:
        self._round += 1
        for _, cadence in self._sources:
            cadence.forget()
            self._needs_full.add(cadence)

    def _run(self) -> None:
        while True:
            while not self._wanted:
                self._asked.wait()
                self._asked.clear()
            recorder, cadence, version, follows = self._wanted.popleft()
            began, request = time.thread_time(), b""
            with contained:
                request = self._dump(recorder, full=follows is None)
            self._done.append((cadence, version, time.thread_time() - began, request, follows))
            del request
            self._wake()

    def _dump(self, recorder: flight.FlightRecorder, full: bool) -> bytes:
        taken = time.monotonic_ns()
        dump = recorder.entries(full)
        if dump is None:
            return b""
        if len(dump.data) > MAX_DUMP_BYTES:
            raise ValueError("the dump is too large to send: lower TORCH_FR_BUFFER_SIZE")
        shared = (  # RingDump has these fields too
            pb.RawDump.recorder(recorder.name),
            pb.RawDump.taken_monotonic_ns(taken),
            pb.RawDump.sampled(recorder.sampled),
            pb.RawDump.resettable(recorder.resettable),
            self.batches() if "nccl" in recorder.name else b"",
        )
        if dump.in_place:
            return pb.ReportRequest.ring_dump(*shared, dump.data)
        return pb.ReportRequest.raw_dump(*shared, pb.RawDump.data(dump.data))
