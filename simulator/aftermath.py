"""How a stalled job ends: the timeout, what its victims raise or die of, and the launcher.

Legacy NCCL aborts its communicator a minute after the timeout, and then throws. nccl2 aborts it at
once, so that the rank issues one more operation, and dies 15 s later of a SIGABRT with no text.
Gloo raises in the call. torchrun stops a host's other ranks once one has ended.
"""

from collections.abc import Collection
from dataclasses import dataclass
from signal import SIGABRT, SIGTERM
from typing import NamedTuple

from simulator.engine import NEVER, Doing, Job, Queued, Rank, Span
from simulator.recorder import TIMEOUT_SECONDS

_LEGACY_ABORT_SECONDS = 60.0
_NCCL2_ABORT_SECONDS = 15.0
_DUMP_SECONDS = 2.0  # the dump at a timeout imports torch._inductor
_RENDEZVOUS_SECONDS = 5.0  # after which a host whose ranks all live learns that the job is over


class Raised(NamedTuple):
    at: float
    type: str
    message: str


@dataclass
class Fate:
    """How one rank ends."""

    at: float = NEVER
    return_code: int = 0  # negative for a signal
    raised: Raised | None = None  # on its main thread
    thrown: Raised | None = None  # in C++, on the watchdog's thread
    dumps_from: float = NEVER  # PyTorch's own dump keeps a core busy

    @property
    def stopped_by_launcher(self) -> bool:
        return self.return_code == -SIGTERM

    def dumping_seconds(self, until: float) -> float:
        return min(max(until - self.dumps_from, 0.0), _DUMP_SECONDS)


def stalled_at(job: Job) -> float:
    """When the last thing happens in a job that stalls."""
    times = [rank.spans[-1].start for rank in job.ranks]
    times += [op.ended for rank in job.ranks for op in rank.ops]
    times += [queued.done for rank in job.ranks for queued in rank.queue]
    return max(time for time in times if time < NEVER)


def timeout_at(rank: Rank) -> float:
    return min((op.issued for op in rank.pending()), default=NEVER) + TIMEOUT_SECONDS


def end(job: Job, raising: Collection[int], frozen: Collection[int]) -> list[Fate]:
    """Play a stalled job to its end. `raising` ranks fail in their own code."""
    quiet_at = stalled_at(job)
    fates = [Fate() for _ in job.ranks]
    for number, rank in enumerate(job.ranks):
        stopped_at = rank.spans[-1].start
        if number in raising:
            raised = Raised(stopped_at, "ValueError", "Expected input batch_size to match target")
        elif rank.error_at < NEVER:
            text = "CUDA error: unspecified launch failure"
            raised = Raised(max(stopped_at, rank.error_at), "torch.AcceleratorError", text)
        else:
            continue
        _raise(rank, fates[number], raised, quiet_at + job.rng.uniform(1.0, 2.0))
    if job.setup.dialect == "gloo":
        _break_connections(job, fates)
    else:
        _stop_neighbours(job, fates)
        _time_out(job, fates, frozen)
    _stop_neighbours(job, fates)
    last = max(fate.at for fate in fates if fate.at < NEVER)
    for fate in fates:
        if fate.at == NEVER:
            fate.at, fate.return_code = last + _RENDEZVOUS_SECONDS, -SIGTERM
    return fates


def _waits(rank: Rank) -> bool:
    return rank.spans[-1].doing in ("item", "synchronize", "launch", "call", "wait")


def _turn_to(rank: Rank, doing: Doing, at: float) -> None:
    rank.spans[-1:] = [rank.spans[-1]._replace(end=at), Span(at, NEVER, doing)]


def _raise(rank: Rank, fate: Fate, raised: Raised, exits_at: float) -> None:
    _turn_to(rank, "exit", raised.at)
    fate.raised, fate.at, fate.return_code = raised, exits_at, 1


def _stop_neighbours(job: Job, fates: list[Fate]) -> None:
    width = job.setup.ranks_per_host
    for first in range(0, len(fates), width):
        on_host = fates[first : first + width]
        noticed_at = min(fate.at for fate in on_host) + job.rng.uniform(0.02, 0.1)
        for fate in on_host:
            if fate.at > noticed_at:
                fate.at, fate.return_code = noticed_at, -SIGTERM


def _break_connections(job: Job, fates: list[Fate]) -> None:
    timeouts = [timeout_at(rank) for rank in job.ranks]
    broken_at = min(*timeouts, *(fate.at for fate in fates))
    for rank, fate, timeout in zip(job.ranks, fates, timeouts, strict=True):
        at = min(timeout, broken_at + job.rng.uniform(0.001, 0.3))
        for op in rank.pending():
            op.ended = at  # an entry retires whether or not it succeeded
        if _waits(rank):
            text = (
                "[gloo/transport/tcp/unbound_buffer.cc:78] Timed out waiting "
                f"{TIMEOUT_SECONDS}000ms for recv operation to complete"
                if at == timeout
                else "[gloo/transport/tcp/pair.cc:547] Connection closed by peer [10.0.0.2]:41873"
            )
            _raise(rank, fate, Raised(at, "RuntimeError", text), at + job.rng.uniform(0.5, 1.5))


def _time_out(job: Job, fates: list[Fate], frozen: Collection[int]) -> None:
    alive = [number for number, fate in enumerate(fates) if fate.at == NEVER]
    first = min((timeout_at(job.ranks[number]) for number in alive), default=NEVER)
    for number in alive:
        rank, fate = job.ranks[number], fates[number]
        at = timeout_at(rank) + job.rng.uniform(0.0, 0.5)
        # Aborting a communicator ends NCCL's kernels, and no others.
        wakes = _waits(rank) and number not in frozen
        if job.setup.dialect == "legacy":
            fate.dumps_from = first  # the first to time out has every rank dump
            if at < NEVER:
                _abort_legacy(job, number, fate, at + _LEGACY_ABORT_SECONDS, wakes)
        elif at < NEVER:
            fate.dumps_from, aborted_at = at, at + _DUMP_SECONDS
            fate.at, fate.return_code = aborted_at + _NCCL2_ABORT_SECONDS, -SIGABRT
            if wakes:
                _issue_one_more(job, rank, aborted_at)


def _abort_legacy(job: Job, number: int, fate: Fate, at: float, wakes: bool) -> None:
    rank = job.ranks[number]
    if wakes and job.rng.random() < 0.5:  # its main thread races the watchdog
        _turn_to(rank, "exit", at)
        text = f"NCCL communicator was aborted on rank {number}. "
        fate.raised = Raised(at, "torch.distributed.DistBackendError", text)
    op = rank.pending()[0]
    fate.at, fate.return_code = at + 0.5, -SIGABRT
    fate.thrown = Raised(
        fate.at,
        "c10::DistBackendError",
        f"[PG ID {rank.counters[op.group].pg_id} Rank {number}] Process group watchdog thread "
        f"terminated with exception: [Rank {number}] Watchdog caught collective operation timeout: "
        f"WorkNCCL(SeqNum={op.seq}, Timeout(ms)={TIMEOUT_SECONDS}000) ran for "
        f"{TIMEOUT_SECONDS}012 milliseconds before timing out.",
    )


def _issue_one_more(job: Job, rank: Rank, at: float) -> None:
    """Its stream drains, and it runs on with garbage into an operation that blocks again."""
    rank.queue = [queued._replace(done=min(queued.done, at)) for queued in rank.queue]
    for op in rank.ops:
        op.reached = min(op.reached, at)
    issued = at + 0.01
    for op in rank.next_call:
        op.issued = op.reached = issued
        op.ended = NEVER
    rank.ops += rank.next_call
    rank.queue.append(Queued(issued, NEVER))
    _turn_to(rank, "compute", at)
    _turn_to(rank, job.setup.syncs_with, issued)
