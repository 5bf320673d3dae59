"""Reads PyTorch's Flight Recorder dumps."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from fr_agent.diagnose import Thresholds, diagnose
from fr_agent.dumps.files import find_dumps
from fr_agent.errors import DumpError
from fr_agent.garbage import stop_automatic_collection
from fr_agent.model import Incident
from fr_agent.sources.dump_files import leftovers
from fr_agent.sources.dump_files.assemble import assemble
from fr_agent.sources.dump_files.rank_dump import RankDump, read_rank
from fr_agent.store import incidents
from fr_agent.text import count, name_ranks

_PARALLEL_FROM_BYTES = 8 << 20
_MAX_WORKERS = 8
_MAX_NOTES = 10

Progress = Callable[[int, int], None]


def _read(item: tuple[int, Path]) -> RankDump | str:
    try:
        return read_rank(*item)
    except DumpError as error:
        return str(error) if str(item[1]) in str(error) else f"{item[1]}: {error}"


def _read_all(files: dict[int, Path]) -> Iterator[RankDump | str]:
    workers = min(len(os.sched_getaffinity(0)), _MAX_WORKERS)
    size = sum(path.stat().st_size for path in files.values() if path.exists())
    if workers < 2 or size < _PARALLEL_FROM_BYTES:
        yield from map(_read, files.items())
        return
    with ProcessPoolExecutor(workers, get_context("spawn"), stop_automatic_collection) as pool:
        yield from pool.map(_read, files.items(), chunksize=8)


def accepts(path: Path) -> bool:
    """Any file or folder, so that reading it can say what is wrong with it."""
    return True


def read(paths: Sequence[Path], progress: Progress = lambda done, total: None) -> Incident:
    """Raises DumpError when not one dump can be used."""
    found = find_dumps(paths)
    dumps: list[RankDump] = []
    problems: list[str] = []
    shared: dict[object, object] = {}
    for result in _read_all(found.files):
        if isinstance(result, str):
            problems.append(result)
        else:
            dumps.append(result.sharing(shared))
        progress(len(dumps) + len(problems), len(found.files))
    dumps, reasons = leftovers.set_aside(dumps)
    problems += [f"{found.files[number]}: {reason}" for number, reason in reasons.items()]
    if not dumps:
        why = " ".join([*problems[:3], *found.notes[:3]])
        advice = (
            "Give the folder that holds one Flight Recorder dump for each rank, such as trace_0."
        )
        raise DumpError(f"no usable dump was found. {why}".strip(), advice)
    if not any(dump.rank.last or dump.has_counters for dump in dumps):
        advice = "If the job had begun to communicate, set TORCH_FR_BUFFER_SIZE=2000 for it."
        raise DumpError("the dumps hold neither entries nor counters", advice)
    now, stated = time.time(), max(map(leftovers.stated_world, dumps))
    world = stated or max(found.files.keys() - reasons.keys()) + 1
    snapshot = assemble(dumps, paths[0].resolve().name, world, now)
    notes = ["The dumps are assumed to have been taken at a stall.", *snapshot.notes]
    notes += dict.fromkeys(dump.note for dump in dumps if dump.note)
    notes += [f"Not used: {problem}" for problem in problems[:_MAX_NOTES]]
    notes += [f"Not used: {count(len(problems) - _MAX_NOTES, 'more file')}."] * (
        len(problems) > _MAX_NOTES
    )
    if missing := set(range(snapshot.world_size)) - snapshot.ranks.keys():
        notes.append(f"There is no usable dump from {name_ranks(missing)}.")
    snapshot.notes = (*notes, *found.notes)
    thresholds = Thresholds()
    return Incident(
        format=incidents.FORMAT,
        id="",
        saved_at=now,
        stall_after=thresholds.stall_after,
        report=diagnose(snapshot, now, thresholds).report,
        snapshot=snapshot,
    )
