"""Groups every rank's errors by type and place, with the original first."""

import re
from collections.abc import Iterable, Sequence
from signal import SIGKILL

from fr_agent.diagnose import frames, symptoms
from fr_agent.diagnose.standing import Job
from fr_agent.model import Error, ErrorGroup, Finding, Rank

MAX_GROUPS = 50
DEATH = -1  # stands for a rank's exit where its errors are numbered

_VARIES = re.compile(
    r"\[[0-9a-f:.]+\]:\d+|0x[0-9a-f]+|[0-9a-f]{8}-[0-9a-f-]{27}|[\w.-]+:\d{2,5}\b|\d+(\.\d+)*(e[-+]?\d+)?",
    re.I,
)


def group_key(error: Error) -> tuple[object, ...]:
    """Addresses, ports, ranks and other numbers differ between ranks that fail alike."""
    mine = frames.user_frame(error.frames) if error.source != "native" else None
    thrown = error.native_frames[0].rpartition(" (")[0] if error.native_frames and not mine else ""
    place = (mine.function, mine.file.rpartition("/")[2], mine.line) if mine else thrown
    # A helper such as assert_finite raises on one line for all its callers.
    above = error.frames[error.frames.index(mine) + 1 :] if mine else ()
    caller = frames.user_frame(above) if above and symptoms.nature(error) == "own" else None
    text = _VARIES.sub("#", error.message[:500].partition("\n")[0])
    return error.type, place, caller and (caller.function, caller.line), text


def death(rank: Rank) -> Error | None:
    """A rank's end as an error, unless it was clean or one of its errors already explains it."""
    end = rank.exit
    if end is None or any(error.source in ("main", "native") for error in rank.errors):
        return None
    if not end.signal and (end.code == 0 or (end.code is None and end.orderly)):
        return None
    if end.code and any(
        error.source in ("device", "operation", "trapped") for error in rank.errors
    ):
        return None
    message = "stopped by the launcher" if end.by_launcher else symptoms.how_it_ended(rank)
    if not end.records_flushed:
        message += "; its last records were lost"
    # Only a signal's handler leaves the stack of that very moment.
    known = rank.threads and end.stacks_written and end.signal not in (None, SIGKILL)
    stack = rank.threads[0].frames if known else ()
    kind = symptoms.signal_name(end.signal) if end.signal else "exit"
    return Error(kind, message, at=end.at, frames=() if end.by_launcher else stack)


def _collect(errors: Iterable[tuple[Rank, Error, bool]]) -> list[ErrorGroup]:
    groups: dict[tuple[object, ...], ErrorGroup] = {}
    places: dict[tuple[object, ...], dict[str, None]] = {}
    for rank, error, origin in errors:
        key = (origin, *group_key(error))
        if key not in groups:
            groups[key] = ErrorGroup(
                ranks=[],
                role="origin" if origin else "consequence",
                type=error.type,
                message=error.message,
                backtrace=frames.lines(error.frames),
                native_backtrace=list(error.native_frames),
                causes=[_cause(cause) for cause in error.causes],
                place=frames.place(error.frames),
                count=0,
            )
        group = groups[key]
        group.count += error.count
        if group.ranks[-1:] != [rank.rank]:
            group.ranks.append(rank.rank)
        places.setdefault(key, {})[f"{rank.host} {error.where}".strip()] = None
    for key, group in groups.items():
        where = [place for place in places[key] if place]
        group.where = where[:32] + ([f"{len(where) - 32} more"] if len(where) > 32 else [])
    return list(groups.values())


def _cause(error: Error) -> str:
    place = frames.place(error.frames)
    return f"{error.where} {error.type}: {error.message}{f' in {place}' if place else ''}".strip()


def group_errors(
    job: Job, origins: set[tuple[int, int]], findings: Sequence[Finding]
) -> tuple[list[ErrorGroup], int]:
    """The groups, and how many errors their limit hid. `origins` are (rank, index) pairs."""
    listed: list[tuple[Rank, Error, bool]] = []
    failed = any(finding.severity == "critical" for finding in findings)
    died = {n for finding in findings if finding.kind == "rank_died" for n in finding.culprit_ranks}
    for number, rank in sorted(
        item for item in job.ranks.items() if item[1].errors or item[1].exit
    ):
        for index, error in enumerate(rank.errors):
            origin = (number, index) in origins
            hidden = (
                ("throw", "handled") if failed and rank.exit else ("throw", "handled", "trapped")
            )
            if origin or (error.source not in hidden and symptoms.nature(error) != "stop"):
                listed.append((rank, error, origin))
        # Being stopped is no error, unless something else went wrong first.
        stopped = rank.exit and (rank.exit.by_launcher or rank.exit.signal in symptoms.STOP_SIGNALS)
        if (end := death(rank)) and (failed or not stopped):
            listed.append((rank, end, number in died or (number, DEATH) in origins))
    groups = _collect(listed)
    groups.sort(
        key=lambda group: (
            group.role != "origin",
            "launcher" in group.message[:24],
            len(group.ranks),
        )
    )
    return groups[:MAX_GROUPS], sum(group.count for group in groups[MAX_GROUPS:])


def group_throws(job: Job) -> list[ErrorGroup]:
    thrown = ((r, e, False) for r in job.ranks.values() for e in r.errors if e.source == "throw")
    return sorted(_collect(thrown), key=lambda group: -group.count)[: 4 * MAX_GROUPS]
