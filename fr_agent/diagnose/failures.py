"""Finds where a failure began, by cause and not by the clock."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from signal import SIGKILL
from typing import NamedTuple

from fr_agent.diagnose import symptoms
from fr_agent.diagnose.error_groups import DEATH, death, group_key
from fr_agent.diagnose.mismatches import Disagreement
from fr_agent.diagnose.standing import Job
from fr_agent.model import Error, Rank, Side

_LONGEST_SETTLE_SECONDS = 2.2
_CLEANUP_SECONDS = 3.0
_FAILED_RANKS = re.compile(r"CheckpointException ranks: ?(?:dict_keys\()?\[([\d, ]{1,4000})\]")


class Failure(NamedTuple):
    rank: int
    number: int  # among the rank's errors, or DEATH
    error: Error


@dataclass
class Failures:
    origins: list[Failure] = field(default_factory=list)
    roots: set[int] = field(default_factory=set)  # every rank that failed by itself
    sides: list[Side] = field(default_factory=list)  # of a tie


def _failed_at(rank: Rank) -> float | None:
    times = [error.at for error in rank.errors if error.source in symptoms.FATAL_SOURCES]
    return min([*times, rank.exit.at] if rank.exit else times, default=None)


def is_settling(job: Job) -> bool:
    """Just after the first failure, the evidence that would overturn it is still on its way."""
    failed = {
        n: at
        for n, rank in job.ranks.items()
        if (rank.errors or rank.exit) and (at := _failed_at(rank))
    }
    recent = [at for at in failed.values() if job.now - at < 30]
    if not recent or not job.snapshot.live or not job.thresholds.settle_seconds:
        return False
    age = job.now - min(recent)
    if not 0 <= age < _LONGEST_SETTLE_SECONDS:
        return False
    undecided = [
        number
        for number, rank in job.ranks.items()
        if number not in failed and not (rank.pending and rank.current)
    ]
    return age < job.thresholds.settle_seconds or (bool(undecided) and len(failed) > 1)


def recovered(job: Job, rank: Rank, error: Error) -> bool:
    """A reported failure that the rank has worked past, or outlived."""
    if error.source not in ("operation", "trapped"):
        return False
    if error.source == "trapped":  # sys.exit was caught after all
        until = rank.exit.at if rank.exit else job.snapshot.taken_at
        return until - rank.still_seconds > error.at + _CLEANUP_SECONDS
    if rank.exit:
        return not rank.exit.signal and rank.exit.code == 0 and not rank.pending
    return job.snapshot.taken_at - rank.still_seconds > error.at + 2


def is_trapped(job: Job, rank: Rank, error: Error) -> bool:
    told_to_stop = rank.stopping_at is not None and error.at > rank.stopping_at
    return error.source == "trapped" and not told_to_stop and not recovered(job, rank, error)


def _trapped(job: Job, rank: Rank) -> Failure | None:
    """An exception of the rank's own that is held up in cleanup, or that it left by sys.exit."""
    if any(error.source == "main" for error in rank.errors) or rank.rank in job.victims:
        return None
    for index, error in enumerate(rank.errors):
        if is_trapped(job, rank, error) and symptoms.nature(error) == "own":
            return Failure(rank.rank, index, error)
    return None


def _without_echoes(own: list[Failure]) -> list[Failure]:
    """A distributed checkpoint raises one rank's error on all, and says whose it was."""
    raised = {failure.rank for failure in own}

    def is_echo(failure: Failure) -> bool:
        found = _FAILED_RANKS.search(failure.error.message[:5000])
        named = set(map(int, re.findall(r"\d{1,7}", found[1]))) if found else set()
        return bool(named & raised) and failure.rank not in named

    return [failure for failure in own if not is_echo(failure)]


def _has_spread(job: Job, raised: set[int]) -> bool:
    """Whether these are most of the job, or of the collective that they all finished last."""
    lasts = {(last.group, last.seq) if (last := job.ranks[n].last) else None for n in raised}
    shared = lasts.pop() if len(lasts) == 1 else None
    return 2 * len(raised) > min(
        len(job.ranks), len((shared and job.members(shared[0])) or job.ranks)
    )


def _own_failures(job: Job, rank: Rank, mismatched: bool) -> list[Failure]:
    found: list[Failure] = []
    end, trapped = rank.exit, _trapped(job, rank)
    if trapped and end and not symptoms.was_stopped(rank) and (end.signal or end.code != 0):
        return [trapped]
    for index, error in enumerate(rank.errors):
        if error.source not in symptoms.FATAL_SOURCES or recovered(job, rank, error):
            continue
        told_to_stop = rank.stopping_at is not None and error.at > rank.stopping_at
        caused = mismatched and symptoms.from_communication(error)
        if told_to_stop or caused or symptoms.nature(error) != "own":
            return found
        found.append(Failure(rank.rank, index, error))
        if error.source != "device":
            return found
    if found or not end or not end.signal or rank.rank in job.victims or symptoms.was_stopped(rank):
        return found
    return [Failure(rank.rank, DEATH, died)] if (died := death(rank)) else []


def find(job: Job, disagreements: Sequence[Disagreement]) -> Failures:
    mismatched = any(disagreement.at_front for disagreement in disagreements)
    troubled = [rank for rank in job.ranks.values() if rank.errors or rank.exit]
    own = [failure for rank in troubled for failure in _own_failures(job, rank, mismatched)]
    # A signal that most of the job gets is someone ending it, not a rank's failure.
    for signals in (symptoms.STOP_SIGNALS, (SIGKILL,)):
        exits = {
            f.rank: job.ranks[f.rank].exit
            for f in own
            if f.error.source == "trapped" or f.number == DEATH
        }
        hit = {
            n for n, end in exits.items() if end and end.signal in signals and not end.out_of_memory
        }
        if 2 * len(hit) > len(job.ranks):
            own = [failure for failure in own if failure.rank not in hit]
    failed = {failure.rank for failure in own}
    # Cleanup may have closed the connections, or may still be saving the batch that spread a NaN.
    if (not own and "closed" in job.victims.values()) or (
        len(failed) > 1 and _has_spread(job, failed)
    ):
        held_up = (_trapped(job, rank) for rank in troubled if rank.rank not in failed)
        own += [failure for failure in held_up if failure]
    roots, own = {failure.rank for failure in own}, _without_echoes(own)
    result = Failures(own, roots)
    groups: dict[object, list[Failure]] = {}
    for failure in own:
        if failure.number != DEATH:
            groups.setdefault(group_key(failure.error), []).append(failure)
    ordered = sorted(groups.values(), key=len)
    raised = {failure.rank for group in ordered for failure in group}
    if len(ordered) > 1 and _has_spread(job, raised):
        # A collective spreads one rank's bad value to all, so the odd one out is where it began.
        odd = [group for group in ordered if len(group) == len(ordered[0])]
        result.origins = [f for group in odd for f in group] + [f for f in own if f.number == DEATH]
        if len(odd) == len(ordered):
            result.sides = [Side(sorted({f.rank for f in g}), headline(g[0].error)) for g in odd]
    return result


def headline(error: Error) -> str:
    line = error.message.strip().partition("\n")[0]
    return f"{error.type}: {line[:200]}{'…' * (len(line) > 200)}" if line else error.type
