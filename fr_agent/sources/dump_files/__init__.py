"""Reads PyTorch's Flight Recorder dumps."""

import re
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from fr_agent.dumps.files import Found, find_dumps
from fr_agent.errors import DumpError
from fr_agent.model import Incident, Report
from fr_agent.sources import offline
from fr_agent.sources.dump_files import leftovers, numbering
from fr_agent.sources.dump_files.assemble import assemble
from fr_agent.sources.dump_files.rank_dump import RankDump
from fr_agent.sources.dump_files.reading import read_all
from fr_agent.text import count, name_ranks

_MAX_NOTES = 10
_ARCHIVE_SUFFIX = re.compile(r"(?<=.)\.(tar|tar\.gz|tgz|zip)$", re.IGNORECASE)
_NUMBERING_NOTES = {
    1: "The files are numbered from 1, so each is read as the rank one below its number.",
    None: "No file is numbered 0, which is taken to mean that rank 0 left no dump. If the files "
    "are numbered from 1, every rank here is one too high: pass --numbered-from 1.",
}

Progress = Callable[[int, int], None]


def accepts(path: Path) -> bool:
    """Any file or folder, so that reading it can say what is wrong with it."""
    return True


def read(
    paths: Sequence[Path],
    progress: Progress = lambda done, total: None,
    numbered_from: int | None = None,
    found: Found | None = None,
) -> Incident:
    """Raises DumpError when not one dump can be used, or a culprit's rank cannot be told."""
    found = found or find_dumps(paths)
    dumps, problems = _load(found, progress)
    dumps, reasons = leftovers.set_aside(dumps)
    numbers = found.files.keys() - reasons.keys()
    if numbered_from == 1 and 0 in numbers:
        raise DumpError(f"the files are not numbered from 1: there is {found.files[0]}")
    first = numbering.first_number(dumps, numbers) if numbered_from is None else numbered_from
    stated = max(map(leftovers.stated_world, dumps), default=0)
    for dump in dumps:
        number = dump.rank.rank
        dump.rank.rank -= first or 0
        if 0 < stated <= dump.rank.rank:
            reasons[number] = f"its number is too high for a job of {count(stated, 'rank')}"
    dumps = [dump for dump in dumps if not 0 < stated <= dump.rank.rank]
    problems += [f"{found.files[number]}: {reason}" for number, reason in reasons.items()]
    _check_usable(dumps, [*problems[:3], *found.notes[:3]])
    now, job = time.time(), _ARCHIVE_SUFFIX.sub("", paths[0].resolve().name)
    snapshot = assemble(dumps, job, stated or max(numbers) + 1 - (first or 0), now)
    notes = ["The dumps are assumed to have been taken at a stall.", *snapshot.notes]
    notes += [_NUMBERING_NOTES[first]] if first != 0 else []
    notes += dict.fromkeys(dump.note for dump in dumps if dump.note)
    notes += [f"Not used: {problem}" for problem in problems[:_MAX_NOTES]]
    notes += [f"Not used: {count(len(problems) - _MAX_NOTES, 'more file')}."] * (
        len(problems) > _MAX_NOTES
    )
    if missing := set(range(snapshot.world_size)) - snapshot.ranks.keys():
        notes.append(f"There is no usable dump from {name_ranks(missing)}.")
    snapshot.notes = (*notes, *found.notes)
    incident = offline.diagnosed(snapshot)
    # Otherwise a dump is missing either way, and PyTorch's own numbering is believed.
    if first is None and not stated and 1 in numbers:
        _refuse_to_guess(incident.report, found)
    return incident


def _load(found: Found, progress: Progress) -> tuple[list[RankDump], list[str]]:
    dumps: list[RankDump] = []
    problems: list[str] = []
    shared: dict[object, object] = {}
    for result in read_all(found):
        if isinstance(result, str):
            problems.append(result)
        else:
            dumps.append(result.sharing(shared))
        progress(len(dumps) + len(problems), len(found.files))
    return sorted(dumps, key=lambda dump: dump.rank.rank), problems


def _check_usable(dumps: Sequence[RankDump], why: Sequence[str]) -> None:
    if not dumps:
        advice = (
            "Give a folder, tar, tar.gz or zip that holds one Flight Recorder dump for each rank: "
            "trace_0, trace_1 and so on. Or give the job's log."
        )
        raise DumpError("\n  ".join(["no usable dump was found.", *why]), advice)
    if not any(dump.rank.last or dump.has_counters for dump in dumps):
        advice = (
            "If the job had begun to communicate, Flight Recorder was off: "
            "run it with TORCH_FR_BUFFER_SIZE=2000."
        )
        raise DumpError("the dumps record no operation at all", advice)


def _refuse_to_guess(report: Report, found: Found) -> None:
    for number in (n for f in report.findings for n in f.culprit_ranks if n in found.files):
        raise DumpError(
            f"{found.files[number]} is a culprit's dump, but it could be rank {number} or rank "
            f"{number - 1}: no file is numbered 0, and the dumps do not give the job's size",
            "Pass --numbered-from 0 if rank 0 left no dump, or --numbered-from 1 if the files "
            "count from 1.",
        )
