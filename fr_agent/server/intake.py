"""Applies a rank's messages to the store, whether they came over gRPC or from the spool."""

import dataclasses
import math
import threading
import time
from collections.abc import Callable, Sequence

from google.protobuf.message import DecodeError
from msgspec.structs import replace

from fr_agent.dumps.calls import make_call
from fr_agent.dumps.dialects import Dump, checked
from fr_agent.dumps.repeats import decode_quickly
from fr_agent.errors import ProtocolError
from fr_agent.health import Count, Health
from fr_agent.model import ANY_PEER, BlockedCall, Call, Record, RecordOwner, State
from fr_agent.store.process import Process, SlowSection
from fr_agent.store.rank_records import MAX_DECLARED_GROUPS, Counter, Stall, essential
from fr_agent.store.registry import Registry
from fr_agent.store.worker_errors import with_own_line
from fr_agent.wire import call_sites, convert
from fr_agent.wire.v1 import ingest_pb2 as pb

MAX_RECORDS_PER_MESSAGE = 65_536
_TURN_SECONDS = 0.3  # so that one rank's huge dump does not make the others seem silent
_STATES: dict[int, State] = {
    pb.STATE_QUEUED: "queued",
    pb.STATE_STARTED: "started",
    pb.STATE_COMPLETED: "completed",
    pb.STATE_FAILED: "failed",
}


def parse(data: bytes) -> pb.ReportRequest:
    try:
        return pb.ReportRequest.FromString(data)
    except DecodeError as error:
        raise ProtocolError("the message is not a ReportRequest") from error


class Intake:
    def __init__(
        self,
        jobs: Registry,
        health: Health,
        records_per_second: int,
        export: Callable[[RecordOwner, Sequence[Record]], None],
        user_of: Callable[[str], int] = lambda token: -1,
        node_name: str = "",
    ) -> None:
        self._user_of, self._node_name = user_of, node_name
        self._jobs, self._health, self._export = jobs, health, export
        self._rate = records_per_second
        self._allowance, self._allowed_at = 2.0 * records_per_second, time.monotonic()
        self._calls: dict[bytes, Call] = {}
        self._turn = threading.Lock()

    def hello(self, message: pb.Hello, now: float) -> convert.Hello:
        hello = convert.hello(message, now)
        user, host = self._user_of(hello.token), self._node_name or hello.host
        return dataclasses.replace(hello, user=user, host=host)

    def _shed(self, records: list[Record]) -> list[Record]:
        """Beyond the rate limit, keep only what a diagnosis needs."""
        now = time.monotonic()
        self._allowance = min(
            self._allowance + (now - self._allowed_at) * self._rate, 2 * self._rate
        )
        self._allowed_at = now
        kept = records if len(records) <= self._allowance else essential(records)
        self._allowance = max(self._allowance - len(kept), 0)
        self._health.add(Count.records_received, len(records))
        self._health.add(Count.records_shed, len(records) - len(kept))
        return kept

    def take(
        self, process: Process | None, request: pb.ReportRequest, live: bool, at: float = 0.0
    ) -> Process:
        """`at`: when it was made, if not now. Raises ProtocolError or DumpError to refuse it."""
        if not request.HasField("raw_dump"):
            return self._take(process, request, None, live, at)
        # Ranks dump at the same moment. Decoding one at a time lets a scrape get the GIL.
        in_turn = self._turn.acquire(timeout=_TURN_SECONDS)
        try:
            dump = checked(decode_quickly(request.raw_dump.data), Dump)
            return self._take(process, request, dump, live, at)
        finally:
            if in_turn:
                self._turn.release()

    def _take(
        self,
        process: Process | None,
        request: pb.ReportRequest,
        dump: Dump | None,
        live: bool,
        at: float,
    ) -> Process:
        kind, now = request.WhichOneof("body"), at or time.time()
        ended: list[Record] = []
        with self._jobs.lock:
            if kind == "hello":
                hello = self.hello(request.hello, now)
                if process and process.hello.token != hello.token:
                    raise ProtocolError("a stream keeps its token")
                process = self._jobs.greet(hello, now)
            elif process is None:
                raise ProtocolError("the first message must be a Hello")
            lost = process.records.lost
            if (live or at) and kind in ("raw_dump", "records"):
                process.read_at = now
            if dump is not None:
                raw, process.unsent_records = request.raw_dump, 0
                recorder, taken = convert.name(raw.recorder), raw.taken_monotonic_ns
                ended = process.records.add_dump(
                    recorder,
                    dump,
                    taken,
                    raw.sampled,
                    raw.resettable,
                    self._shed,
                    convert.batches(raw),
                )
            elif kind == "records":
                ended = self._records(process, request.records, now)
            else:
                self._note(process, request, now)
            if live:
                process.heard_at = now
            self._health.add(Count.records_lost, process.records.lost - lost)
            owner = self._jobs.owner(process) if ended else None
        if owner:
            self._export(owner, ended)
        return process

    def _call(self, message: pb.Call) -> Call:
        key = message.SerializeToString()
        if key not in self._calls:
            if not message.op or len(key) > 65_536 or any(len(s.dims) > 64 for s in message.sizes):
                raise ProtocolError("a call needs an op, and at most 64 KiB of sizes")
            if len(self._calls) >= 1024:
                self._calls.clear()
            sizes = tuple(tuple(min(d, 1 << 62) for d in shape.dims) for shape in message.sizes)
            dtypes = (convert.name(message.dtype),) * len(sizes) if message.dtype else ()
            peer = message.peer if message.HasField("peer") else None
            self._calls[key] = make_call(convert.name(message.op), sizes, (), dtypes, (), peer)
        return self._calls[key]

    def _records(self, process: Process, message: pb.Records, now: float) -> list[Record]:
        if not message.recorder or len(message.records) > MAX_RECORDS_PER_MESSAGE:
            raise ProtocolError(f"Records needs a recorder, and at most {MAX_RECORDS_PER_MESSAGE}")
        recorder, streamed, key = (
            convert.name(message.recorder),
            not message.blocking,
            process.records.key,
        )
        records = []
        for r in message.records:
            state, id, seq, timeout = _STATES.get(r.state), r.id, r.seq, r.timeout_ms
            if state is None or (id | seq | timeout) >> 48:
                raise ProtocolError("a record needs a state, and numbers below 2**48")
            records.append(
                Record(
                    id,
                    r.epoch,
                    key(recorder, r.generation, r.group, r.epoch),
                    seq,
                    self._call(r.call),
                    state,
                    r.created_unix_ns,
                    r.started_unix_ns,
                    r.completed_unix_ns,
                    0,
                    timeout,
                    streamed,
                    thread="" if streamed else r.thread[:64],
                    error=r.error[: convert.MAX_MESSAGE] if state == "failed" else "",
                )
            )
        if not process.times_itself:
            process.moved(now)
        return process.records.add_records(recorder, message.epoch, records, self._shed)

    def _note(self, process: Process, request: pb.ReportRequest, now: float) -> None:
        """A body from a later version of the protocol is ignored."""
        ending = process.ending
        match request.WhichOneof("body"):
            case "group":
                message = request.group
                local_id = message.local_id if message.HasField("local_id") else None
                process.records.declare(convert.group(message), message.created_unix_ns, local_id)
            case "destroyed":
                gone = request.destroyed
                if gone.begins:
                    process.records.begin_leaving(gone.generation, gone.unix_ns)
                for name in gone.names[:MAX_DECLARED_GROUPS]:
                    process.records.destroy(gone.generation, convert.name(name), gone.unix_ns)
            case "arrivals":
                reached = request.arrivals
                times = convert.times(reached.issued_unix_ns, reached.reached_unix_ns)
                name = convert.name(reached.group)
                process.records.add_arrivals(reached.generation, name, zip(*times, strict=True))
            case "call_sites":
                sites = request.call_sites
                group = sites.generation, convert.name(sites.group)
                process.records.call_sites.add(
                    group, call_sites.issued(sites), call_sites.splits(sites)
                )
            case "slow_section":
                self._section(process, request.slow_section)
            case "pulse":
                self._pulse(process, request.pulse, now)
            case "activity":
                self._activity(process, request.activity, now)
            case "error":
                id = convert.name(request.error.id) or f"unnamed-{len(process.errors)}"
                process.add_error(id, convert.error(request.error, now))
            case "terminate":
                process.add_error("terminate", convert.throw(request.terminate, "native"))
            case "thrown":
                process.add_throw(convert.throw(request.thrown, "throw"))
            case "goodbye":
                ending.goodbye, process.in_flight = True, ()
                ending.goodbye_at = request.goodbye.unix_ns / 1e9 or None
                if request.goodbye.HasField("exit_code"):
                    ending.code = request.goodbye.exit_code
            case "signal":
                noted = request.signal
                ending.caught, ending.flushed = noted.number, noted.flushed
                ending.caught_at, ending.from_parent = noted.unix_ns / 1e9, noted.from_parent
                if noted.from_parent and ending.stopping_at is None:
                    ending.stopping_at = ending.caught_at
            case "launcher_note":
                note = request.launcher_note
                if note.stopping and ending.stopping_at is None:
                    ending.stopping_at = note.unix_ns / 1e9 or now
                if note.HasField("return_code"):
                    ending.set_return_code(note.return_code)
                ending.out_of_memory |= note.out_of_memory

    @staticmethod
    def _section(process: Process, message: pb.SlowSection) -> None:
        lasts = convert.seconds(message.seconds) if message.HasField("seconds") else math.inf
        until = message.unix_ns / 1e9 + (lasts if message.open else 0.0)
        if message.unix_ns >= process.section.told_ns:
            name = convert.name(message.name)
            process.section = SlowSection(name, message.unix_ns, until, message.open)

    def _pulse(self, process: Process, pulse: pb.Pulse, now: float) -> None:
        if max(len(pulse.counters), len(pulse.stalls)) > MAX_DECLARED_GROUPS:
            raise ProtocolError(
                f"a Pulse may have at most {MAX_DECLARED_GROUPS} counters, and as many stalls"
            )
        convert.seconds(pulse.still_seconds)
        if pulse.HasField("still_seconds"):
            if pulse.still_seconds < process.still_seconds or not pulse.still_seconds:
                process.moved(now)
            process.still_seconds, process.still_at = pulse.still_seconds, now
            process.times_itself = True
        process.behind, process.recording = pulse.records_behind, not pulse.recorder_off
        process.since_completion_seconds = convert.seconds(pulse.since_completion_seconds)
        process.blocking_wait = pulse.blocking_wait
        process.unsent_records = min(pulse.unsent_records, 1 << 32)
        process.probe = convert.probe(pulse.probe) if pulse.HasField("probe") else None
        process.records.set_pulse(
            [
                Counter(convert.name(c.recorder), c.local_id, c.enqueued, c.completed, c.exact)
                for c in pulse.counters
            ],
            [
                Stall(
                    convert.name(s.recorder),
                    s.local_id if s.HasField("local_id") else None,
                    convert.name(s.group),
                    s.generation,
                    convert.seconds(s.seconds),
                )
                for s in pulse.stalls
            ],
        )
        self._health.add(Count.hook_errors, max(pulse.internal_errors - process.internal_errors, 0))
        process.internal_errors, process.errors_hidden = pulse.internal_errors, pulse.errors_hidden

    @staticmethod
    def _activity(process: Process, activity: pb.Activity, now: float) -> None:
        if process.ending.caught and process.ending.at:
            return  # overtaken by the stacks from its death
        threads, process.workers = convert.threads(activity), convert.workers(activity)
        process.stacks["hook"] = now, threads
        since = {(error.type, error.message): error.at for error in process.in_flight}
        errors = (with_own_line(convert.error(error, now)) for error in activity.in_flight[:32])
        process.in_flight = tuple(
            replace(e, at=since.get((e.type, e.message), e.at)) for e in errors
        )
        process.locks = tuple(map(convert.file, activity.locks[:64]))
        process.retransmitting = convert.retransmitting(activity)
        process.gpu_hint = convert.gpu_hint(activity.gpu)
        main = next((thread.frames for thread in threads if thread.main), ())
        process.main_thread = next((t.id[:64] for t in activity.threads if t.main), "")
        if process.main_idle_since is not None and not activity.HasField("cpu_seconds"):
            process.usage.clear()
        process.main_idle_since = (process.main_idle_since or now) if activity.main_idle else None
        process.call, call = None, activity.call
        if activity.HasField("call"):
            process.call = BlockedCall(
                process.records.key(convert.name(call.recorder), call.generation, call.group),
                convert.name(call.op),
                min(call.seq, 1 << 48),
                call.peer if call.HasField("peer") else ANY_PEER,
                convert.seconds(call.seconds),
            )
        if activity.HasField("cpu_seconds") and math.isfinite(activity.cpu_seconds):
            process.usage.add(now, activity.cpu_seconds, activity.io_bytes, main)
        else:
            process.samples.append(main)
