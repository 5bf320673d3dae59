"""Tells logs from other files, and streams their text."""

import os
import re
import sys
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

from fr_agent.dumps import files as dump_files
from fr_agent.dumps.decode import sniff
from fr_agent.errors import AgentError
from fr_agent.files import GZIP_DAMAGE, HEAD_BYTES, as_text, open_bytes, open_text, unzipped_head

STDIN = Path("-")
_LOG_NAME = re.compile(
    r"(\.(log|out|err|txt|[oe]\d+)|^(std(out|err)|dmesg|messages|syslog))([.-]\d+)?(\.gz)?$", re.I
)
_SLURM_NAME = re.compile(r"slurm-(\d+(?:_\d+)?)\.(out|err)")
_ATTEMPT = re.compile(r"attempt_(\d+)")


def _is_log(path: Path, given: bool) -> bool:
    """In a folder it takes a log's name too. A pipe cannot be looked into beforehand."""
    named = bool(_LOG_NAME.search(path.name)) and not path.name.startswith("._")
    if path == STDIN or (given and (path.is_fifo() or path.is_char_device())):
        return True
    if not (given or named) or not path.is_file():
        return False
    with suppress(OSError, zlib.error), path.open("rb") as file:
        raw = file.read(HEAD_BYTES)
        head = unzipped_head(raw)
        if named:
            return dump_files.content_of(raw) not in ("dump", "archive")
        return bool(head) and sniff(head) is None and "\0" not in as_text(head)
    return False


def _in_folder(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        deep = len(Path(parent).relative_to(folder).parts) >= dump_files.MAX_FOLDER_DEPTH
        folders[:] = [] if deep else sorted(name for name in folders if not name.startswith("."))
        yield from (Path(parent, name) for name in sorted(names))


def logs_at(path: Path) -> list[Path]:
    if path != STDIN and path.is_dir():
        return [p for p in islice(_in_folder(path), dump_files.MAX_PATHS) if _is_log(p, False)]
    return [path] * _is_log(path, True)


def place_in_tree(path: Path) -> tuple[int, int] | None:
    """The attempt and the local rank, in the tree that torchrun's --log-dir makes."""
    attempt, local = _ATTEMPT.fullmatch(path.parent.parent.name), path.parent.name
    return (int(attempt[1]), int(local)) if attempt and local.isdecimal() else None


def slurm_jobs(logs: Sequence[Path]) -> list[str]:
    return sorted({found[1] for log in logs if (found := _SLURM_NAME.match(log.name))})


def of_one_attempt(logs: Sequence[Path]) -> tuple[list[Path], list[str]]:
    """Without those of later attempts, and a note if there were any."""
    if len(jobs := slurm_jobs(logs)) > 1:
        raise AgentError(
            f"these are the logs of several Slurm jobs, such as {jobs[0]} and {jobs[1]}",
            "Give the files of one job.",
        )
    attempts = {log: place[0] for log in logs if (place := place_in_tree(log))}
    first = min(attempts.values(), default=0)
    kept = [log for log in logs if attempts.get(log, first) == first]
    note = f"Only attempt_{first} was read. For a later attempt, give its folder."
    return kept, [note] * (len(kept) < len(logs))


def _check_pipe(path: Path, head: bytes) -> None:
    name = "standard input" if path == STDIN else path
    if not head:
        raise AgentError(f"{name} is empty")
    if "\0" in as_text(head) or dump_files.content_of(head) in ("dump", "archive"):
        advice = "Only a log, plain or gzipped, is read from a pipe. Give dumps by their path."
        raise AgentError(f"{name} is not a log", advice)


def text_of(path: Path, notes: list[str]) -> Iterator[str]:
    """In pieces, with a newline for each kind of line end. What precedes any damage counts."""
    try:
        source = sys.stdin.fileno() if path == STDIN else path
        with open(source, "rb", closefd=path != STDIN) as raw:
            content = open_bytes(raw)
            if path == STDIN or not path.is_file():
                _check_pipe(path, content.peek(HEAD_BYTES)[:HEAD_BYTES])
            yield from open_text(content, "replace")
    except GZIP_DAMAGE as error:
        notes.append(f"{path} is cut short or damaged, and was read up to there: {error}.")
    except OSError as error:
        raise AgentError(f"cannot read {path}: {error.strerror}") from error
