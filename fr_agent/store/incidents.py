"""Saved incidents: one self-contained file each, written atomically and kept within limits."""

import errno
import gzip
import os
import re
import secrets
import time
from functools import lru_cache
from pathlib import Path

import msgspec
from msgspec.structs import replace

from fr_agent.errors import AgentError, ConfigError
from fr_agent.files import GZIP_DAMAGE, create_private, open_bytes
from fr_agent.model import Finding, History, Incident, Snapshot
from fr_agent.store.format import FORMAT, Summary, summary_of, upgrade
from fr_agent.text import unpack_ranks

SUFFIX = ".incident.gz"
MAX_INCIDENT_BYTES = 1 << 30
_MAX_SUMMARY_BYTES = 1 << 20
_LARGE_BYTES = 16 << 20
MAX_HISTORIES = 1024  # ranks whose histories are saved, besides those that a finding names
_HEAD_END = re.compile(rb',"(?:groups|ranks)":')
_ID = re.compile(r"[A-Za-z0-9][\w.-]{0,100}")


def _trimmed(incident: Incident) -> Incident:
    """The histories of a very large job are nearly all alike, and only a mismatch needs them."""
    snapshot, findings = incident.snapshot, incident.report.findings
    if len(snapshot.ranks) <= MAX_HISTORIES or any(f.kind == "mismatch" for f in findings):
        return incident
    named = (
        n for each in findings for n in (each.culprit_ranks + each.suspect_ranks)[:MAX_HISTORIES]
    )
    kept, ranks, nothing = {*sorted(snapshot.ranks)[:MAX_HISTORIES], *named}, {}, History()
    for number, rank in snapshot.ranks.items():
        progress = {key: replace(each, history=nothing) for key, each in rank.progress.items()}
        ranks[number] = rank if number in kept else replace(rank, progress=progress)
    return replace(incident, snapshot=replace(snapshot, ranks=ranks))


def blocked_span(
    findings: list[Finding], snapshot: Snapshot, earlier: Incident | None
) -> tuple[float, float]:
    """Until the job moved on or ended, or else until now."""
    starts = [min(f.detected_at, snapshot.taken_at - f.evidence.blocked_seconds) for f in findings]
    exits = [rank.exit.at for rank in snapshot.ranks.values() if rank.exit and snapshot.ended]
    ends = [f.resolved_at or max(exits, default=snapshot.taken_at) for f in findings]
    began = earlier.blocked_from if earlier and earlier.blocked_from else min(starts + exits)
    return began, max(began, *ends)


def new_id(now: float) -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime(now))}-{secrets.token_hex(3)}"


def is_incident(path: Path) -> bool:
    """Whether it is an incident, by its first bytes, since people rename and unzip files."""
    try:
        return path.is_file() and _lines(path, 1, 64)[0].lstrip().startswith(b'{"format":')
    except AgentError:
        return False


def _lines(path: Path, count: int, limit: int) -> list[bytes]:
    try:
        with path.open("rb") as raw:
            file = open_bytes(raw)
            return [file.readline(limit) for _ in range(count)]
    except (OSError, *GZIP_DAMAGE) as error:
        raise AgentError(
            f"cannot read {path}: {getattr(error, 'strerror', None) or error}"
        ) from error


def _summary(path: Path, limit: int) -> tuple[Summary, bool]:
    """The first line, and whether it has its faults and its GPU-hours, which old files lack."""
    line = _lines(path, 1, limit)[0]
    try:
        fields = msgspec.json.decode(line, type=dict[str, msgspec.Raw])
        if int(bytes(fields.get("format", b"0"))) > FORMAT:
            raise AgentError(f"{path} was saved by a later fr-agent", "Upgrade to open it.")
        return msgspec.json.decode(line, type=Summary), fields.keys() >= {"faults", "gpu_hours"}
    except (ValueError, RecursionError, msgspec.MsgspecError) as error:
        raise AgentError(f"{path} is not an incident, or is damaged: {error}") from error


def _decode(path: Path, line: bytes) -> Incident:
    try:
        incident = msgspec.json.decode(line, type=Incident)
        for group in incident.snapshot.groups.values():
            unpack_ranks(group.members)
    except (ValueError, RecursionError, msgspec.MsgspecError) as error:
        raise AgentError(f"{path} is damaged, or larger than 1 GiB unpacked: {error}") from error
    return upgrade(incident)


def load(path: Path) -> Incident:
    _summary(path, MAX_INCIDENT_BYTES)
    return _decode(path, _lines(path, 2, MAX_INCIDENT_BYTES)[1])


@lru_cache(maxsize=4096)
def _summary_from_head(path: Path, saved_at: float) -> Summary | None:
    """From the incident up to its snapshot's groups, since all of it may take seconds to read."""
    try:
        line = _lines(path, 2, _MAX_SUMMARY_BYTES)[1]
        end = _HEAD_END.search(line, line.index(b',"snapshot":{'))
        return summary_of(_decode(path, line[: end.start()] + b"}}" if end else line))
    except (AgentError, ValueError):
        return None


def _load_summary(path: Path) -> Summary:
    summary, complete = _summary(path, _MAX_SUMMARY_BYTES)
    if not complete and (made := _summary_from_head(path, summary.saved_at)):
        summary.faults, summary.gpu_hours = made.faults, made.gpu_hours
    return summary


def write(path: Path, incident: Incident, command: str = "") -> None:
    """Atomically, and through to the disk."""
    lines = bytearray(msgspec.json.encode(summary_of(incident, command)) + b"\n")
    msgspec.json.Encoder().encode_into(_trimmed(incident), lines, -1)
    lines += b"\n"
    partial = path.with_name(f".{path.name.removesuffix(SUFFIX)}.{os.getpid()}.partial")
    try:
        with create_private(partial) as file:
            file.write(gzip.compress(lines, 1 if len(lines) > _LARGE_BYTES else 3))
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    directory = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(directory)
    finally:
        os.close(directory)


class Incidents:
    def __init__(self, state_dir: Path, max_count: int = 200, max_bytes: int = 512 << 20) -> None:
        self.directory = state_dir / "incidents"
        self._max_count, self._max_bytes = max_count, max_bytes

    def path(self, id: str) -> Path:
        if not _ID.fullmatch(id):
            raise AgentError(f"{id!r} is not an incident's id", "Run `fr-agent incidents`.")
        return self.directory / f"{id}{SUFFIX}"

    def _files(self, pattern: str = f"*{SUFFIX}") -> list[Path]:
        """Oldest first."""
        return sorted(self.directory.glob(pattern))

    def summaries(self) -> tuple[list[Summary], list[str]]:
        """Newest first, and a note for each file that cannot be read."""
        found, notes = [], []
        try:
            files = self._files()
        except OSError as error:
            return [], [f"cannot list {self.directory}: {error.strerror}"]
        for path in reversed(files):
            try:
                found.append(_load_summary(path))
            except AgentError as error:
                notes.append(str(error))
        return found, notes

    def prepare(self) -> None:
        """Make the folder, and raise ConfigError if incidents could not be saved in it."""
        try:
            self.directory.mkdir(mode=0o750, parents=True, exist_ok=True)
            if not os.access(self.directory, os.W_OK | os.X_OK):
                raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        except OSError as error:
            problem = f"cannot save incidents in {self.directory}: {error.strerror}"
            raise ConfigError(problem, "Choose another --state-dir.") from error

    def save(self, incident: Incident, command: str = "") -> Path:
        """Raises OSError, and then leaves every earlier file as it was."""
        self.directory.mkdir(mode=0o750, parents=True, exist_ok=True)
        path = self.path(incident.id)
        write(path, incident, command)
        self._prune(keep=path)
        return path

    def _prune(self, keep: Path) -> None:
        """Delete the oldest files, only after a save. Other daemons may share the folder."""
        total = 0
        others = [path for path in reversed(self._files()) if path != keep]
        try:
            for count, path in enumerate([keep, *others]):
                total += path.stat().st_size
                if count and (count >= self._max_count or total > self._max_bytes):
                    path.unlink()
            for path in self._files(".*.partial"):
                if time.time() - path.stat().st_mtime > 600:
                    path.unlink()
        except FileNotFoundError:
            pass
