"""Eight ranks as a daemon hears them, for a small share of what the daemon spends on them."""

import os
import select
import time
from typing import Any

from benchmarks.rig import BenchmarkError
from fr_agent.hook.transport.channel import Channel
from fr_agent.wire.v1 import ingest_pb2 as pb
from simulator import torch_pickle

RANKS = 8
RING = 2000
RATE = 1000  # by the records' own times, on each rank
CYCLE = 4  # operations in a step: one of the default group, then three of the other

_GROUPS = (("0", "default_pg"), ("1", "TENSOR_MODEL_PARALLEL_GROUP"))
_CALLS = (
    ("all_reduce", [26_214_400], [26_214_400]),
    ("all_gather_single", [512, 4096], [4096, 4096]),
    ("reduce_scatter_single", [4096, 4096], [512, 4096]),
    ("all_reduce", [4096, 4096], [4096, 4096]),
)
_THREAD = 140_000_000_000_000
_WIDE = 1 << 20  # from here on, every counter takes four bytes of a pickle


def _place(number: int) -> tuple[int, int]:
    """An operation's group, and its position there."""
    step, index = divmod(number, CYCLE)
    return (1, step * (CYCLE - 1) + index) if index else (0, step + 1)


class Traffic:
    """A rank's messages after any number of operations that is a multiple of CYCLE."""

    def __init__(self, varying: bool = False) -> None:
        self._varying = varying
        self.began_ns = time.time_ns() - RING * 10**9 // RATE
        # Read as one huge number, a dump moves on by a step through one addition.
        first, second = self._pickle(_WIDE), self._pickle(_WIDE + CYCLE)
        self._size, self._first = len(first), int.from_bytes(first, "little")
        self._step = int.from_bytes(second, "little") - self._first

    def _created_ns(self, number: int) -> int:
        return self.began_ns + number * 10**9 // RATE

    def _entry(self, number: int) -> dict[str, Any]:
        (group, seq), (op, inputs, outputs) = _place(number), _CALLS[number % CYCLE]
        ended_ns = self._created_ns(number) + 400_000
        if self._varying:
            inputs = outputs = [_WIDE + number]
        return {
            "record_id": number,
            "pg_id": group,
            "process_group": _GROUPS[group],
            "thread_name": "python",
            "thread_id": str(_THREAD),
            "collective_seq_id": seq,
            "p2p_seq_id": 0,
            "op_id": seq - 1,
            "profiling_name": f"nccl2:{op}",
            "time_created_ns": self._created_ns(number),
            "input_sizes": [inputs],
            "input_dtypes": ["BFloat16"],
            "output_sizes": [outputs],
            "output_dtypes": ["BFloat16"],
            "state": "completed",
            "time_discovered_started_ns": ended_ns,
            "time_discovered_completed_ns": ended_ns,
            "retired": True,
            "timeout_ms": 600_000,
            "is_p2p": False,
        }

    def _pickle(self, issued: int) -> bytes:
        members = str(list(range(RANKS)))
        done = dict(map(_place, range(issued - CYCLE, issued)))
        return torch_pickle(
            {
                "version": "2.10",
                "pg_config": {n: {"name": n, "desc": d, "ranks": members} for n, d in _GROUPS},
                "comm_lib_version": "",
                "pg_status": {
                    str(group): {
                        "last_enqueued_collective": done[group] - 1,
                        "last_started_collective": -1,
                        "last_completed_collective": done[group] - 1,
                    }
                    for group in done
                },
                "entries": [self._entry(n) for n in range(issued - RING, issued)],
            }
        )

    def _kind(self, number: int) -> pb.EntryKind:
        (group, _), (op, inputs, outputs) = _place(number), _CALLS[number % CYCLE]
        if self._varying:
            inputs = outputs = [_WIDE + number]
        return pb.EntryKind(
            pg_id=group,
            group_name=_GROUPS[group][0],
            group_description=_GROUPS[group][1],
            profiling_name=f"nccl2:{op}",
            thread_id=_THREAD,
            timeout_ms=600_000,
            input_sizes=[pb.Shape(dims=inputs)],
            output_sizes=[pb.Shape(dims=outputs)],
            input_dtypes=["BFloat16"],
            output_dtypes=["BFloat16"],
        )

    def ring_dump(self, sent: int, issued: int, waiting: bool = False) -> pb.ReportRequest:
        """As the hook reads it in place: the two oldest, the last that was sent, and the new ones.

        If `waiting`, one more operation has been issued and has not finished.
        """
        end = issued + waiting
        oldest = end - RING
        ids = [oldest, oldest + 1, *range(max(sent - 1, oldest + 2), end)]
        seqs, created = [_place(n)[1] for n in ids], list(map(self._created_ns, ids))
        ended = [at + 400_000 if n < issued else 0 for n, at in zip(ids, created, strict=True)]
        done = dict(map(_place, range(issued - CYCLE, issued)))
        enqueued = dict(map(_place, range(issued - CYCLE, end)))
        dump = pb.RingDump(
            recorder="nccl2",
            taken_monotonic_ns=time.monotonic_ns(),
            resettable=True,
            counters=[
                pb.Counter(local_id=group, enqueued=enqueued[group] - 1, completed=seq - 1)
                for group, seq in done.items()
            ],
            kinds=map(self._kind, ids if self._varying else range(CYCLE)),
            record_ids=ids,
            kind_indices=range(len(ids)) if self._varying else [n % CYCLE for n in ids],
            collective_seq_ids=seqs,
            p2p_seq_ids=[0] * len(ids),
            op_ids=[seq - 1 for seq in seqs],
            created_unix_ns=created,
            started_unix_ns=ended,
            completed_unix_ns=ended,
            retired=map(bool, ended),
            durations_ms=[0.0] * len(ids),
        )
        return pb.ReportRequest(ring_dump=dump)

    def whole_dump(self, issued: int) -> pb.ReportRequest:
        """PyTorch's own pickle of a full ring."""
        moved = self._first + (issued - _WIDE) // CYCLE * self._step
        data = moved.to_bytes(self._size, "little")
        taken = time.monotonic_ns()
        raw = pb.RawDump(recorder="nccl2", data=data, taken_monotonic_ns=taken, resettable=True)
        return pb.ReportRequest(raw_dump=raw)

    def records(self, start: int, end: int) -> pb.ReportRequest:
        """Finished operations, as `Recorder` sends them."""
        calls = [
            pb.Call(op=op.removesuffix("_single"), sizes=[pb.Shape(dims=sizes)], dtype="bfloat16")
            for op, sizes, _ in _CALLS
        ]
        request = pb.ReportRequest(records=pb.Records(recorder="custom"))
        for number in range(start, end):
            (group, seq), created_ns = _place(number), self._created_ns(number)
            request.records.records.add(
                id=number,
                group=_GROUPS[group][0],
                seq=seq,
                state=pb.STATE_COMPLETED,
                created_unix_ns=created_ns,
                started_unix_ns=created_ns + 100_000,
                completed_unix_ns=created_ns + 400_000,
                call=calls[number % CYCLE],
            )
        return request


def pulse(still_seconds: float = 0.0, behind: bool = False) -> pb.ReportRequest:
    return pb.ReportRequest(pulse=pb.Pulse(still_seconds=still_seconds, records_behind=behind))


def activity() -> pb.ReportRequest:
    """A main thread that is 30 frames deep."""
    frames = [pb.Frame(function=f"layer{n}", file="/job/model.py", line=n) for n in range(30)]
    thread = pb.Thread(name="MainThread", frames=frames, main=True)
    return pb.ReportRequest(activity=pb.Activity(threads=[thread]))


class Ranks:
    """One stream for each rank, through the hook's own client."""

    def __init__(self, socket: str) -> None:
        self._channels = [Channel(socket) for _ in range(RANKS)]
        job = os.urandom(4).hex()
        for rank in range(RANKS):
            hello = pb.Hello(
                token=f"{job}-{rank}",
                job=job,
                rank=rank,
                world_size=RANKS,
                local_world_size=RANKS,
                host="node0",
                started_unix_ns=time.time_ns(),
            )
            self.send(pb.ReportRequest(hello=hello), only=rank)
        for name, description in _GROUPS:
            group = pb.Group(name=name, description=description, ranks=range(RANKS))
            self.send(pb.ReportRequest(group=group))

    def close(self) -> None:
        for channel in self._channels:
            channel.close()

    def send(self, request: pb.ReportRequest, only: int | None = None) -> None:
        """From every rank, or `only` one. Returns once the daemon's flow control has taken it."""
        data = request.SerializeToString()
        for channel in self._channels if only is None else [self._channels[only]]:
            channel.send(data)
        deadline = time.monotonic() + 30
        while True:
            for channel in self._channels:
                channel.read()
                channel.write()
            if not any(c.queued_bytes or c.wants_to_write for c in self._channels):
                return
            if time.monotonic() > deadline:
                raise BenchmarkError("the daemon has stopped reading")
            poll = select.poll()
            for channel in self._channels:
                poll.register(channel, select.POLLIN | select.POLLOUT * channel.wants_to_write)
            poll.poll(100)
