"""The snapshots of a simulated job's nodes, of 8 ranks each.

Each rank is in a tensor-parallel, a data-parallel and the default group, with as long a history in
each as a reader asks for, and times that jitter. Its CPU is 32 collectives ahead of its GPU, and
spins in `.item()` under 30 frames. In the stalled job one rank sleeps before its node's collective,
and every other node waits for that one.
"""

from random import Random

from fr_agent.cluster.client import history_for
from fr_agent.cluster.compaction import build_answer
from fr_agent.cluster.local_jobs import LocalJob
from fr_agent.dumps.calls import make_call
from fr_agent.model import (
    Coverage,
    Frame,
    Group,
    History,
    JobState,
    Progress,
    Rank,
    Record,
    Report,
    Snapshot,
    State,
    StreamProbe,
    Thread,
)
from fr_agent.text import pack_ranks
from fr_agent.wire.v1 import query_pb2 as pb
from simulator.stacks import STACKS

PER_NODE = 8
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
_FRESH_SECONDS = 3600.0  # so that an answer made in advance is not refused as old
_SAMPLES = 20  # as many as a daemon keeps


def _copy(history: History) -> History:
    return History(
        [*history.seqs], [*history.signatures], [*history.created_ns], [*history.elapsed_ns]
    )


class LargeJob:
    def __init__(self, world_size: int, stalled: bool, now: float) -> None:
        self._now, self.fault_digest = now, int(stalled)
        self._rng, self._length = Random(0), history_for(world_size // PER_NODE)
        self._world_size, self._still = world_size, 60.0 * stalled
        self.culprit = self._rng.randrange(world_size) if stalled else None
        self._end_ns = int((self._now - self._still) * 1e9)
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

    def snapshot(self, node: int) -> Snapshot:
        members = range(node * PER_NODE, (node + 1) * PER_NODE)
        tensor = Group("nccl2", 0, str(1 + PER_NODE + node), "tensor", pack_ranks(members))
        histories = self._rng.sample(self._histories, 3 * PER_NODE)
        return Snapshot(
            job="large",
            world_size=self._world_size,
            taken_at=self._now,
            rendezvous="head:29500",
            started_at=self._now - 6000,
            local_world_size=PER_NODE,
            groups={group.key: group for group in (self._world, tensor, *self._data)},
            ranks={n: self._rank(n, tensor, histories[n % PER_NODE :: PER_NODE]) for n in members},
        )

    def answer(self, node: int, request: pb.GetJobsRequest) -> pb.GetJobsResponse:
        """As the node's daemon would make it."""
        snapshot = self.snapshot(node)
        snapshot.taken_at += _FRESH_SECONDS
        report = Report(job=snapshot.job, coverage=Coverage(self._world_size, PER_NODE, 0))
        return build_answer(
            [LocalJob(JobState(snapshot, report), self.fault_digest, False)], request
        )
