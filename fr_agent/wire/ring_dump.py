"""Turns a RingDump into the entries that PyTorch's own dump would have had."""

import math
from collections.abc import Sequence, Sized
from itertools import islice
from operator import lt
from typing import Any

from fr_agent.dumps.dialects import Dump, Entry, Status
from fr_agent.errors import ProtocolError
from fr_agent.wire.v1 import ingest_pb2 as pb

MAX_ENTRIES = 1 << 17  # the hook sends half as many at most
MAX_GROUPS = 1 << 16
MAX_TENSORS = 1 << 22
_MAX_NAME = 512  # as in a dump of PyTorch's


def _within(values: Sequence[Any], least: float, most: float, what: str) -> Sequence[Any]:
    listed = values[:]  # a list, which is quicker to walk
    if listed and not least <= min(listed) <= max(listed) <= most:
        raise ProtocolError(f"a RingDump's {what} must be from {least:,.0f} to {most:,.0f}")
    return listed


def _kinds(messages: Sequence[pb.EntryKind]) -> list[tuple[Any, ...]]:
    """The sizes are checked later, once for each distinct call."""
    kinds, tensors = [], 0
    for kind in messages:
        name, group = kind.profiling_name, (kind.group_name, kind.group_description)
        inputs, outputs, timeout_ms = kind.input_sizes, kind.output_sizes, kind.timeout_ms
        tensors += len(inputs) + len(outputs)
        if max(len(name), *map(len, group)) > _MAX_NAME or timeout_ms < -1 or tensors > MAX_TENSORS:
            raise ProtocolError(
                f"a RingDump has a name of over {_MAX_NAME} characters, a negative timeout, "
                f"or over {MAX_TENSORS:,} tensors"
            )
        kinds.append(
            (
                group,
                name,
                kind.pg_id,
                timeout_ms,
                str(kind.thread_id),
                [shape.dims[:] for shape in inputs],
                [shape.dims[:] for shape in outputs],
                kind.input_dtypes[:],
                kind.output_dtypes[:],
            )
        )
    return kinds


def _entries(message: pb.RingDump) -> list[Entry]:
    numbers = [
        message.collective_seq_ids,
        message.p2p_seq_ids,
        message.op_ids,
        message.created_unix_ns,
        message.started_unix_ns,
        message.completed_unix_ns,
    ]
    others: tuple[Sized, ...] = message.kind_indices, message.retired, message.durations_ms
    count = len(message.record_ids)
    if max(count, len(message.kinds)) > MAX_ENTRIES:
        raise ProtocolError(f"a RingDump may have at most {MAX_ENTRIES:,} entries")
    if any(len(column) != count for column in (*numbers, *others)):
        raise ProtocolError("a RingDump's lists must be equally long")
    ids = _within(message.record_ids, 0, (1 << 48) - 1, "ids")
    if not all(map(lt, ids, islice(ids, 1, None))):
        raise ProtocolError("a RingDump's entries must be in order of id")
    durations = _within(message.durations_ms, -1e9, 1e12, "durations")
    if math.isnan(sum(durations)):
        raise ProtocolError("a RingDump's durations must be numbers")
    kinds = _kinds(message.kinds)
    rows = zip(
        ids,
        map(kinds.__getitem__, _within(message.kind_indices, 0, len(kinds) - 1, "kind indices")),
        *(_within(column, -1, 1 << 63, "positions and times") for column in numbers),
        message.retired[:],
        durations,
        strict=True,
    )
    return [
        Entry(
            id,
            kind[0],
            kind[1],
            seq,
            kind[2],
            p2p_seq,
            op_id,
            "completed" if completed else "started" if started else "scheduled",
            retired,
            created,
            started or None,
            completed or None,
            duration or None,
            *kind[3:],
        )
        for id, kind, seq, p2p_seq, op_id, created, started, completed, retired, duration in rows
    ]


def dump(message: pb.RingDump) -> Dump:
    if max(len(message.counters), len(message.groups)) > MAX_GROUPS:
        raise ProtocolError(f"a RingDump may have at most {MAX_GROUPS:,} groups")
    return Dump(
        _entries(message),
        {c.local_id: Status(c.enqueued, c.completed) for c in message.counters},
        {group.name: {"ranks": group.ranks[:]} for group in message.groups},
    )
