"""Reads the logs of a job that had no hook, alone or beside its dumps."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from fr_agent.diagnose.state import errors
from fr_agent.diagnose.wording.phrases import listed
from fr_agent.dumps.files import Found, find_dumps
from fr_agent.errors import DumpError
from fr_agent.model import Incident, Rank, Snapshot
from fr_agent.sources import dump_files, offline
from fr_agent.sources.logs import crashes, files, launchers, lines, machines, nccl, tracebacks
from fr_agent.sources.logs.assemble import assemble
from fr_agent.sources.logs.evidence import STOP_LINES, Evidence
from fr_agent.text import count

# Only lines with one of these words are looked at, and that many lines after each.
_WORDS = {
    **dict.fromkeys((*launchers.ALONE, *machines.ALONE, *nccl.ALONE), 0),
    **dict.fromkeys((*crashes.LEADING, *launchers.LEADING, *nccl.LEADING, *tracebacks.LEADING), 40),
    **dict.fromkeys(launchers.STOPS, 2 * STOP_LINES),
}
_OF_AN_EXIT = ("[W", "frame #", "Exception raised from")  # PyTorch's C++ prints these as it ends
_APART_SECONDS = 86_400


def accepts(path: Path) -> bool:
    return bool(files.logs_at(path))


def _read_log(path: Path, evidence: Evidence) -> None:
    python, native = tracebacks.Reader(evidence), crashes.Reader(evidence)
    others = machines.Reader(evidence), launchers.Reader(evidence, python), nccl.Reader(evidence)
    readers = [reader.read for reader in (*others[:2], native, python, others[2])]
    place = files.place_in_tree(path)
    writer = lines.Writer(str(path.parent.parent), place[1]) if place else lines.Writer(str(path))
    if place:
        tree = evidence.launcher(writer.node)
        tree.size = max(tree.size, place[1] + 1)
    for raw in lines.select(files.text_of(path, evidence.notes), _WORDS):
        line, evidence.cut = lines.parse(raw, writer), raw.endswith(lines.CUT)
        if line.text and not any(read(line) for read in readers):
            evidence.ordinary_lines += not line.text.startswith(_OF_AN_EXIT)
    python.end()
    native.end()
    evidence.end_file()


def _beside(dumps: Snapshot, logs: Snapshot) -> Snapshot:
    """The dumps show who waits for whom. The logs add hosts, and the ranks' own failures."""
    for number, logged in logs.ranks.items():
        failed = logged.exit or (logged.errors and errors.is_own(logged.errors[0]))
        if number in dumps.ranks or (failed and number < dumps.world_size):
            rank = dumps.ranks.setdefault(number, Rank(number, recording=False))
            rank.host, rank.pid, rank.gpu = logged.host, logged.pid, logged.gpu
            if failed:
                rank.errors, rank.exit, rank.threads = logged.errors, logged.exit, logged.threads
                rank.status = "ended" if rank.exit else rank.status
    events = tuple(event for event in logs.events if event.kind != "dumps")
    return replace(dumps, notes=(*dumps.notes, *logs.notes), events=events)


def _blames(incident: Incident) -> bool:
    return any(finding.culprit_ranks for finding in incident.report.findings)


def _with_dumps(alone: Incident, read_dumps: Callable[[], Incident]) -> Incident:
    """Where the dumps do not help, or cannot be used, the logs' own verdict stands."""
    try:
        dumps = read_dumps().snapshot
    except DumpError as error:
        if not alone.report.findings:
            raise
        alone.report.notes.append(f"The dumps were not used: {error}")
        return alone
    both = offline.diagnosed(_beside(dumps, alone.snapshot))
    if alone.report.findings and not _blames(both) and (_blames(alone) or not both.report.findings):
        alone.report.notes.append("The dumps add nothing to what the logs show.")
        return alone
    both.report.errors = alone.report.errors
    # On nccl2, a rank that never arrives neither prints an error nor writes a dump.
    silent = {number for finding in alone.report.findings for number in finding.suspect_ranks}
    for finding in (each for each in both.report.findings if not each.culprit_ranks):
        unseen = sorted(silent.intersection(finding.evidence.unknown_ranks))
        finding.suspect_ranks = finding.suspect_ranks or unseen
    return both


def _unrelated(logs: list[Path], dumps: Found) -> set[Path]:
    """Among logs that only lie in a folder with dumps, those that may be another run's."""
    if len(files.slurm_jobs(logs)) > 1:
        return set(logs)
    times = [path.stat().st_mtime for path in dumps.files.values() if path.exists()]
    return {log for log in logs if times and abs(log.stat().st_mtime - max(times)) > _APART_SECONDS}


def read(
    paths: Sequence[Path], progress: dump_files.Progress, numbered_from: int | None = None
) -> Incident:
    found = list(dict.fromkeys(log for path in paths for log in files.logs_at(path)))
    others = [path for path in paths if path not in found]
    dumps = find_dumps(others, set(found))
    read_dumps = partial(dump_files.read, others, progress, numbered_from, dumps)
    aside = _unrelated([log for log in found if log not in paths], dumps) if dumps.files else set()
    if names := listed(sorted(log.name for log in aside)):
        dumps.notes.append(f"Not used: {names}: of another day, or of several jobs. Name one.")
    chosen, notes = files.of_one_attempt([log for log in found if log not in aside])
    if not chosen:
        return read_dumps()
    names = listed([log.name for log in chosen])
    evidence = Evidence(notes=[f"Read {count(len(chosen), 'log')}: {names}.", *notes])
    for log in chosen:
        _read_log(log, evidence)
    job = "(standard input)" if paths[0] == files.STDIN else paths[0].absolute().name
    alone = offline.diagnosed(assemble(evidence, job, time.time()))
    if dumps.files:
        return _with_dumps(alone, read_dumps)
    if not alone.report.findings and all(p.suffix == ".txt" and p not in paths for p in chosen):
        return read_dumps()  # these need not be logs at all, so it says that nothing was found
    alone.report.notes += dumps.notes
    return alone
