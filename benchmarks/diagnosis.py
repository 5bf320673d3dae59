"""One round of `watch` over 16,384 ranks, from the bytes that it would fetch.

The simulated job has 8 ranks a node. Each rank is in a tensor-parallel, a data-parallel and the
default group, with as long a history in each as `watch` asks for, and times that jitter. Its CPU is
32 collectives ahead of its GPU, and spins in `.item()` under 30 frames. In the stalled job one rank
sleeps before its node's collective, and every other node waits for that one. Each node's answer is
made by the daemon's own `compact` and `pack`, outside the timing. Timed are `unpack` and `merge`,
then `diagnose`, on one core and without a network. The stalled job must blame that rank alone, and
the healthy one nobody. `watch` takes a second round at once when it first names a culprit.
"""

import time
from random import Random
from statistics import median

from benchmarks.rig import BenchmarkError
from benchmarks.table import Row, alternate, spread
from fr_agent.cluster.answer import Answer
from fr_agent.cluster.client import history_for
from fr_agent.cluster.merge import merge
from fr_agent.diagnose import Thresholds, diagnose
from fr_agent.dumps.calls import make_call
from fr_agent.garbage import stop_automatic_collection
from fr_agent.model import (
    Frame,
    Group,
    History,
    Progress,
    Rank,
    Record,
    Snapshot,
    State,
    StreamProbe,
    Thread,
)
from fr_agent.store.answers import compact
from fr_agent.text import pack_ranks
from fr_agent.wire.packing import pack, unpack
from fr_agent.wire.v1 import query_pb2 as pb
from simulator.stacks import STACKS

PER_NODE = 8
NOW = 1_798_000_000.0
_DONE = 50_000  # collectives that every rank has finished in each group
_STEP_NS = 100_000_000
_RUN_AHEAD = 32
_TENSOR_CALLS = 6  # in each step, before one call in the data-parallel and one in the default group
_CALLS = [
    make_call("nccl2:all_reduce", (sizes,), (sizes,), ("BFloat16",), ("BFloat16",), None)
    for sizes in ((4096, 4096), (26_214_400,), (1,), (512, 4096))
]
_OUTER = tuple(Frame(f"run{n}", "/job/trainer.py", n, f"run{n - 1}(state)") for n in range(27))
_WAITING, _ASLEEP = STACKS["item"] + _OUTER, STACKS["sleep"] + _OUTER
_SAMPLES = 20  # as many as a daemon keeps


def _copy(history: History) -> History:
    return History(
        [*history.seqs], [*history.signatures], [*history.created_ns], [*history.elapsed_ns]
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

    def _record(self, id: int, group: Group, seq: int, state: State) -> Record:
        call = _CALLS[seq % len(_CALLS)]
        created_ns = self._end_ns + id * 100_000 + self._rng.randrange(50_000)
        return Record(
            3 * _DONE + id, 0, group.key, seq, call, state, created_ns,
            timeout_ms=600_000, streamed=True,
        )  # fmt: skip

    def _issue(self, rank: Rank, step: list[Group], finished: int) -> None:
        """It has finished that many of the step's calls, and has issued the next ones."""
        for id in range(finished + _RUN_AHEAD):
            group, done = step[id % len(step)], id < finished
            progress = rank.progress[group.key]
            progress.issued += 1
            record = self._record(id, group, progress.issued, "completed" if done else "scheduled")
            rank.last, history = record, progress.history
            history.seqs.append(record.seq)
            history.signatures.append(record.call.signature)
            history.created_ns.append(record.created_ns)
            history.elapsed_ns.append(2_000_000 * done)
            if done:
                progress.finished = record.seq
            else:
                progress.stalled_seconds = self._still
                rank.pending.append(record)

    def _rank(self, number: int, tensor: Group, histories: list[History]) -> Rank:
        data, guilty = self._data[number % PER_NODE], number == self.culprit
        frames = _ASLEEP if guilty else _WAITING
        rank = Rank(
            number,
            host=f"node{number // PER_NODE}",
            pid=4000 + number % PER_NODE,
            still_seconds=self._still,
            since_completion_seconds=self._still,
            whole=True,
            last=self._record(-1, self._world, _DONE, "completed"),
            progress={
                group.key: Progress(_DONE, _DONE, _copy(history), {}, {})
                for group, history in zip((self._world, data, tensor), histories, strict=True)
            },
            threads=(Thread("MainThread", frames, True),),
            samples=() if guilty else (frames[:24],) * _SAMPLES,
            probe=StreamProbe(busy_share=0.0),
        )
        if guilty:
            rank.main_idle_seconds = self._still
            return rank
        elsewhere = self.culprit is not None and self.culprit not in tensor.ranks
        self._issue(rank, [*[tensor] * _TENSOR_CALLS, data, self._world], _TENSOR_CALLS * elsewhere)
        rank.probe = StreamProbe(rank.pending[1].created_ns - 10_000, self._still, True, 1.0)
        if self._still:
            rank.working, rank.exerting = "it uses 100% of a core", True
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
            ranks={n: self._rank(n, tensor, histories[n % PER_NODE :: PER_NODE]) for n in members},
        )
        return pack([compact(snapshot, pb.GetJobsRequest(history=self._length))])


def _round(fetched: list[bytes], culprit: int | None) -> tuple[float, float]:
    """The seconds to unpack and merge, and to diagnose."""
    stop_automatic_collection()  # as `watch` does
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
