"""Turns the entries of legacy NCCL, nccl2 and both forms of Gloo into records.

Nothing beyond this package looks at a backend's name.
"""

import marshal
import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import astuple, replace

from fr_agent.dumps.calls import make_call
from fr_agent.errors import DumpError
from fr_agent.model import FINISHED, UNKNOWN_BATCH, Call, Frame, Record, State
from fr_agent.text import MAX_WORLD_SIZE

MAX_ENTRIES = 1_000_000
MAX_SHAPE_WORK = 1 << 28  # bytes of sizes that one dump may make us walk, however it shares them
_MAX_CACHED_BYTES = 1 << 20
_TRANSFERS = ("send", "recv")

T = TypeVar("T")
Number = Annotated[int, Meta(ge=-1, le=(1 << 63) - 1)]
Name = Annotated[str, Meta(max_length=512)]
_Shapes = tuple[Annotated[tuple[Number, ...], Meta(max_length=64)], ...]


class Entry(Struct, gc=False):
    record_id: Annotated[int, Meta(ge=0, le=(1 << 48) - 1)]
    process_group: tuple[Name, Name]
    profiling_name: Name
    collective_seq_id: Number
    pg_id: Number = -1
    p2p_seq_id: Number = 0
    op_id: Number = 0
    state: str = "scheduled"
    retired: bool | None = None
    time_created_ns: Number = 0
    time_discovered_started_ns: Number | None = None
    time_discovered_completed_ns: Number | None = None
    duration_ms: Annotated[float, Meta(ge=-1e9, le=1e12)] | None = None
    timeout_ms: Number = 0
    thread_id: Annotated[str, Meta(max_length=64)] | int = ""
    # Checked once for each distinct call, not for each entry.
    input_sizes: Any = ()
    output_sizes: Any = ()
    input_dtypes: Any = ()
    output_dtypes: Any = ()
    frames: Any = ()


class _Tensors(Struct, array_like=True, gc=False):
    """A Struct, because msgspec works out the type of anything else again for each value."""

    input_sizes: _Shapes
    output_sizes: _Shapes
    input_dtypes: tuple[Name, ...]
    output_dtypes: tuple[Name, ...]


class Status(Struct, frozen=True):
    last_enqueued_collective: Number = -1
    last_completed_collective: Number = -1

    @property
    def idle(self) -> bool:
        return self.last_enqueued_collective == self.last_completed_collective


class Config(Struct):
    desc: Name = ""
    ranks: str | list[int] = ""

    def members(self) -> list[int]:
        listed = self.ranks
        ranks = (
            list(map(int, re.findall(r"\d{1,9}", listed))) if isinstance(listed, str) else listed
        )
        if ranks and not (min(ranks) >= 0 and max(len(ranks) - 1, max(ranks)) < MAX_WORLD_SIZE):
            raise DumpError(f"a group has ranks outside 0 to {MAX_WORLD_SIZE - 1}")
        return ranks


class Dump(Struct):
    entries: Annotated[list[Any], Meta(max_length=MAX_ENTRIES)] = []
    pg_status: Annotated[dict[int, Status], Meta(max_length=1 << 16)] = {}
    pg_config: Annotated[dict[Name, Any], Meta(max_length=1 << 16)] = {}


class _Frame(Struct):
    name: str = "?"
    filename: str = "?"
    line: Number = 0


def checked(value: object, kind: type[T]) -> T:
    """`value` as `kind`. JSON dumps write some numbers as strings."""
    try:
        return msgspec.convert(value, kind, strict=False)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise DumpError(f"not a Flight Recorder dump: {error}") from error


def is_legacy(entry: Entry) -> bool:
    return entry.profiling_name.startswith(("nccl:", "xccl:"))


def counter_of(entry: Entry) -> int:
    """What `pg_status` shows once this collective is the latest of its group."""
    return entry.collective_seq_id if is_legacy(entry) else entry.op_id


def frames_of(entry: Entry) -> tuple[Frame, ...]:
    listed = entry.frames[:100] if isinstance(entry.frames, list) else []
    return tuple(
        Frame(f.name[:500], f.filename[:500], f.line)
        for f in checked(listed, list[_Frame])
        if "/fr_agent/hook/" not in f.filename
    )


def _counts_nothing(dump: Dump) -> bool:
    """Whether legacy NCCL has recorded several operations, and its counters have seen none."""
    ends = checked([*dump.entries[:1], *dump.entries[-1:]], list[Entry])
    places = {(e.pg_id, e.collective_seq_id, e.p2p_seq_id) for e in ends if is_legacy(e)}
    counters = [status.last_enqueued_collective for status in dump.pg_status.values()]
    return len(places) == 2 and max(counters, default=0) < 0


def without_watchdog(dump: Dump) -> bool:
    """With TORCH_NCCL_BLOCKING_WAIT nothing ever retires, so `completed` has to be believed."""
    oldest = checked(dump.entries[:2], list[Entry])
    unretired = len(oldest) == 2 and all(e.state == "completed" and not e.retired for e in oldest)
    return unretired or _counts_nothing(dump)


def settle_reused_events(dump: Dump, records: list[Record]) -> list[Record]:
    """Without a watchdog, old entries show the state of whichever operation has their event now.

    Only the newest entry is sure to have its own, so no other is taken for pending.
    """
    if not records or not _counts_nothing(dump):
        return records
    newest = records[-1].group, records[-1].seq, records[-1].p2p_seq
    return [
        r if (r.group, r.seq, r.p2p_seq) == newest else replace(r, state="completed")
        for r in records
    ]


def mark_batches(records: list[Record], began: Sequence[int], ended: Sequence[int]) -> list[Record]:
    """Give each send and receive on a stream the call that issued it, as the hook timed those."""

    def batch(created_ns: int) -> int:
        at = bisect_right(began, created_ns) - 1
        inside = at >= 0 and (not ended[at] or created_ns <= ended[at])
        return began[at] if inside else UNKNOWN_BATCH

    return [
        replace(r, batch=batch(r.created_ns)) if r.streamed and r.call.kind in _TRANSFERS else r
        for r in records
    ]


def _state(entry: Entry, believe: bool) -> State:
    if entry.state == "completed":
        # A legacy entry reads `completed` until its end event has been recorded.
        return "completed" if entry.retired is not False or believe else "scheduled"
    if entry.retired:
        return "failed" if is_legacy(entry) else "retired"
    return "started" if entry.state == "started" else "scheduled"


_UNSEEN = None, None


class Translator:
    """Remembers the calls that it has seen, since a training loop repeats a few."""

    def __init__(self) -> None:
        self._calls: dict[bytes, tuple[Call, bool]] = {}
        self._cached_bytes = 0

    def _learn(self, key: bytes, entry: Entry) -> tuple[Call, bool]:
        given = entry.input_sizes, entry.output_sizes, entry.input_dtypes, entry.output_dtypes
        call = make_call(entry.profiling_name, *astuple(checked(given, _Tensors)))
        self._cached_bytes += len(key) + 500
        if self._cached_bytes > _MAX_CACHED_BYTES:
            self._calls.clear()
            self._cached_bytes = 0
        self._calls[key] = call, not entry.profiling_name.startswith(("gloo:", "mpi:"))
        return self._calls[key]

    def _call(self, e: Entry, work: int, limit: int) -> tuple[tuple[Call, bool], int]:
        asked = (e.profiling_name, e.input_sizes, e.output_sizes, e.input_dtypes, e.output_dtypes)
        try:
            key = marshal.dumps(asked)
        except ValueError as error:
            raise DumpError("an entry's sizes are nested too deeply") from error
        known = self._calls.get(key)
        work += len(key) if known else 64 * len(key)
        if work > limit:
            raise DumpError("the entries list an absurd number of sizes")
        return known or self._learn(key, e), work

    def calls(self, entries: Iterable[Entry]) -> Iterator[tuple[Entry, tuple[Call, bool]]]:
        """Each entry with its call, and whether that runs on a stream."""
        work = 0
        same: dict[int, tuple[Entry, tuple[Call, bool]]] = {}
        for done, e in enumerate(entries):
            # Entries that repeat another share its very lists.
            model, found = same.get(id(e.input_sizes), _UNSEEN)
            if not (
                found
                and model
                and model.profiling_name is e.profiling_name
                and model.output_sizes is e.output_sizes
                and model.input_dtypes is e.input_dtypes
                and model.output_dtypes is e.output_dtypes
            ):
                found, work = self._call(e, work, MAX_SHAPE_WORK + 4096 * done)
                same[id(e.input_sizes)] = e, found
            yield e, found

    def records(
        self, entries: Iterable[Entry], epoch: int, group_of: Callable[[Entry], str], believe: bool
    ) -> list[Record]:
        """One record for each entry, in order. A batch must come whole."""
        records: list[Record] = []
        # All the calls first, so that `group_of` learns nothing from a dump that is refused.
        for e, (call, streamed) in list(self.calls(entries)):
            done = e.retired and e.state == "completed"
            # nccl2 notices an end only when the next operation is issued, and marks no batch.
            nccl2 = streamed and call.name.startswith("nccl2:")
            record = Record(
                e.record_id,
                epoch,
                group_of(e),
                e.collective_seq_id,
                call,
                "completed" if done else _state(e, believe),
                e.time_created_ns,
                e.time_discovered_started_ns or 0,
                0 if nccl2 else e.time_discovered_completed_ns or 0,
                int(e.duration_ms * 1e6) if e.duration_ms else 0,
                e.timeout_ms,
                streamed,
                e.p2p_seq_id,
                e.op_id,
                "" if streamed else str(e.thread_id),
                batch=UNKNOWN_BATCH if nccl2 and call.kind in _TRANSFERS else 0,
            )
            if streamed and not call.input_sizes and call.name.endswith("coalesced"):
                record = _close_batch(records, record)
            records.append(record)
        return records


def _close_batch(records: list[Record], last: Record) -> Record:
    """A legacy batch's members read `scheduled` for ever: its closing entry has their state."""
    p2p = None
    for at in range(len(records) - 1, max(len(records) - 4096, -1), -1):
        member = records[at]
        if member.group != last.group:
            continue
        p2p = member.call.kind != "collective" if p2p is None else p2p
        same = member.p2p_seq == last.p2p_seq and member.seq == last.seq
        if not same or member.call.kind == "part" or (member.call.kind != "collective") != p2p:
            break
        call = member.call if p2p else replace(member.call, kind="part")
        records[at] = replace(
            member,
            call=call,
            state=last.state,
            completed_ns=last.completed_ns,
            duration_ns=last.duration_ns,
        )
    # With its members overwritten, a closing entry may belong to either kind of batch.
    if p2p or (p2p is None and last.p2p_seq):
        return replace(last, call=replace(last.call, kind="part"))
    return last


def settle_orphans(records: list[Record], statuses: dict[str, Status]) -> list[Record]:
    """For dumps of active entries, which keep finished batches' members but not their closers."""
    closed = {(r.group, r.seq, r.p2p_seq) for r in records if r.call.name.endswith("coalesced")}
    sizes: dict[tuple[str, int, int], int] = {}
    for record in records:
        place = (record.group, record.seq, record.p2p_seq)
        if record.call.name.startswith("nccl:") and record.call.kind in ("send", "recv"):
            sizes[place] = sizes.get(place, 0) + 1
    batched = {group for group, _, _ in closed}
    for (group, _, p2p_seq), size in sizes.items():
        status = statuses.get(group, Status())
        if size > 1 or status.last_completed_collective == p2p_seq:
            batched.add(group)

    def finished(record: Record) -> bool:
        status, place = statuses.get(record.group), (record.group, record.seq, record.p2p_seq)
        if status is None or record.state in FINISHED or not record.call.name.startswith("nccl:"):
            return False
        if record.call.kind == "collective":
            return not record.p2p_seq and record.seq <= status.last_completed_collective
        reached = status.idle or record.p2p_seq <= status.last_completed_collective
        return record.group in batched and place not in closed and reached

    return [replace(r, state="completed") if finished(r) else r for r in records]
