"""One round of `watch` over 16,384 ranks, from the bytes that it would fetch.

The simulated job has 8 ranks a node. Each rank is in a tensor-parallel, a data-parallel and the
default group, with as long a history in each as `watch` asks for, and times that jitter. In the
stalled job one rank misses its node's collective, and every other node waits for that one. Each
node's answer is made by the daemon's own `compact` and `pack`, outside the timing. Timed are
`unpack` and `merge`, then `diagnose`, on one core and without a network. The stalled job must
blame that rank alone, and the healthy one nobody. `watch` takes a second round at once when it
first names a culprit, to get its stacks.
"""

import time
from random import Random
from statistics import median

from benchmarks.rig import BenchmarkError
from benchmarks.table import Row, alternate, spread
from fr_agent.cluster.client import Answer, history_for
from fr_agent.cluster.merge import merge
from fr_agent.daemon.signals import quieten_collector
from fr_agent.diagnose import Thresholds, diagnose
from fr_agent.dumps.calls import make_call
from fr_agent.model import Frame, Group, History, Progress, Rank, Record, Snapshot, State, Thread
from fr_agent.server.query import compact
from fr_agent.text import pack_ranks
from fr_agent.wire.packing import pack, unpack
from fr_agent.wire.v1 import query_pb2 as pb

PER_NODE = 8
NOW = 1_798_000_000.0
_DONE = 50_000  # collectives that every rank has finished in each group
_STEP_NS = 100_000_000
_CALLS = [
    make_call("nccl2:all_reduce", (sizes,), (sizes,), ("BFloat16",), ("BFloat16",), None)
    for sizes in ((4096, 4096), (26_214_400,), (1,), (512, 4096))
]
_THREADS = (
    Thread("MainThread", tuple(Frame(f"layer{n}", "/job/model.py", n) for n in range(30)), True),
)


class _Job:
    def __init__(self, world_size: int, stalled: bool) -> None:
        self._rng, self._length = Random(0), history_for(world_size // PER_NODE)
        self._world_size, self._still = world_size, 60.0 * stalled
        self.culprit = self._rng.randrange(world_size) if stalled else None
        self._end_ns = int((NOW - self._still) * 1e9)
        self._world = Group("nccl2", 0, "0", "default_pg", pack_ranks(range(world_size)))
        self._data = [
            Group("nccl2", 0, str(1 + n), "data", pack_ranks(range(n, world_size, PER_NODE)))
            for n in range(PER_NODE)
        ]
        # Nodes share these, but within one no two are alike, so that they compress as real ones do.
        self._histories = [self._history() for _ in range(256)]

    def _history(self) -> History:
        seqs, jitter = range(_DONE - self._length + 1, _DONE + 1), self._rng.randrange
        return History(
            list(seqs),
            [_CALLS[seq % len(_CALLS)].signature for seq in seqs],
            [self._end_ns - (_DONE + 1 - seq) * _STEP_NS + jitter(10**6) for seq in seqs],
            [2_000_000 + jitter(10**6) for _ in seqs],
        )

    def _rank(self, number: int, tensor: Group, histories: list[History]) -> Rank:
        data = self._data[number % PER_NODE]
        progress = {
            group.key: Progress(_DONE, _DONE, histories.pop(), {}, {})
            for group in (self._world, data, tensor)
        }

        def record(group: Group, seq: int) -> Record:
            state: State = "completed" if seq <= _DONE else "scheduled"
            call = _CALLS[seq % len(_CALLS)]
            return Record(
                2 * _DONE + seq, 0, group.key, seq, call, state, self._end_ns,
                timeout_ms=600_000, streamed=True,
            )  # fmt: skip

        rank = Rank(
            number,
            host=f"node{number // PER_NODE}",
            pid=4000 + number % PER_NODE,
            still_seconds=self._still,
            whole=True,
            last=record(self._world, _DONE),
            progress=progress,
            threads=_THREADS,
        )
        if self.culprit is not None and number != self.culprit:
            group = tensor if self.culprit in tensor.ranks else data
            rank.last = waiting = record(group, _DONE + 1)
            rank.pending, past = [waiting], progress[group.key].history
            progress[group.key].issued = waiting.seq
            progress[group.key].history = History(
                [*past.seqs, waiting.seq],
                [*past.signatures, waiting.call.signature],
                [*past.created_ns, waiting.created_ns],
                [*past.elapsed_ns, 0],
            )
        return rank

    def answer(self, node: int) -> bytes:
        members = range(node * PER_NODE, (node + 1) * PER_NODE)
        tensor = Group("nccl2", 0, str(1 + PER_NODE + node), "tensor", pack_ranks(members))
        histories = self._rng.sample(self._histories, 3 * PER_NODE)
        snapshot = Snapshot(
            job="large",
            world_size=self._world_size,
            taken_at=NOW,
            rendezvous="head:29500",
            started_at=NOW - 6000,
            local_world_size=PER_NODE,
            groups={group.key: group for group in (self._world, tensor, *self._data)},
            ranks={number: self._rank(number, tensor, histories) for number in members},
        )
        return pack([compact(snapshot, pb.GetJobsRequest(history=self._length))])


def _round(fetched: list[bytes], culprit: int | None) -> tuple[float, float]:
    """The seconds to unpack and merge, and to diagnose."""
    quieten_collector()  # as `watch` does
    began = time.perf_counter()
    answers = [
        Answer(f"node{node}:9479", f"node{node}", unpack(data, list[Snapshot]), 0, 100_000)
        for node, data in enumerate(fetched)
    ]
    (job,) = merge(answers, NOW).values()
    merged = time.perf_counter()
    report = diagnose(job.snapshot, NOW, Thresholds()).report
    ended = time.perf_counter()
    blamed = [finding.culprit_ranks for finding in report.findings]
    if report.coverage.reporting != len(fetched) * PER_NODE:
        raise BenchmarkError(f"only {report.coverage.reporting} ranks were merged")
    if blamed != ([] if culprit is None else [[culprit]]):
        raise BenchmarkError(f"the diagnosis blamed {blamed}, and the culprit is {culprit}")
    return merged - began, ended - merged


def run(quick: bool) -> list[Row]:
    size = 1024 if quick else 16_384
    jobs = {"stalled": _Job(size, True), "healthy": _Job(size, False)}
    fetched = {name: [j.answer(n) for n in range(size // PER_NODE)] for name, j in jobs.items()}
    runs = alternate(list(jobs), 2, lambda name: _round(fetched[name], jobs[name].culprit))
    rows = []
    for name, times in runs.items():
        reading, diagnosing = [t[0] for t in times], [t[1] for t in times]
        kilobytes = [len(data) / 1e3 for data in fetched[name]]
        rows += [
            Row(
                f"Diagnosis of {size:,} ranks, {name}",
                spread(diagnosing, " s", ".2f"),
                target="under 2 s",
                met=median(diagnosing) < 2,
            ),
            Row(
                f"Unpacking and merging them, {name}",
                f"{spread(reading, ' s', '.2f')}, from {spread(kilobytes, ' kB')} a node",
            ),
        ]
    return rows
