"""Reads what ranks leave beside the socket, and judges from outside whether each is alive.

fr_agent/hook/spool.py lists the files. Any member of the socket's group can write there, so a file
is opened without following links or blocking, and read only up to a limit.
"""

import logging
import os
import stat
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from fr_agent.errors import AgentError
from fr_agent.health import Count, Health
from fr_agent.model import Thread
from fr_agent.server import procfs
from fr_agent.server.intake import Intake, parse
from fr_agent.store.process import Process
from fr_agent.store.registry import Registry
from fr_agent.wire.convert import TOKEN
from fr_agent.wire.stack_text import faulthandler_threads

MAX_FILE_BYTES = 64 << 20
MAX_ADOPTED_PER_SCAN = 64
_QUIET_SECONDS = 0.9  # a running rank is heard more often than this
_RECONNECT_SECONDS = 2.0
_SILENT_SECONDS = 1.6
_KEEP_SECONDS = 5.0  # after a death: for the parent's note, and until the incident is saved
_ABANDONED_SECONDS = 600.0

log = logging.getLogger(__name__)


@dataclass
class _Cursor:
    """How far one process's files have been read."""

    process: Process | None = None
    offset: int = 0
    dump_stamp: tuple[int, int] = (0, 0)
    watched: procfs.Watched | None = None
    was_alive: bool = False
    stopped_at: float = 0.0
    gone_at: float | None = None


def _requests(data: bytes) -> Iterator[tuple[int, bytes]]:
    """Each whole request, with the offset behind it."""
    at = 0
    while at + 4 <= len(data) and (end := at + 4 + int.from_bytes(data[at : at + 4], "big")) <= len(
        data
    ):
        yield end, data[at + 4 : end]
        at = end


class Spool:
    def __init__(self, directory: str, jobs: Registry, intake: Intake, health: Health) -> None:
        self._directory, self._jobs, self._intake, self._health = directory, jobs, intake, health
        self._cursors: dict[str, _Cursor] = {}
        self._warned = False

    def close(self) -> None:
        for token, cursor in list(self._cursors.items()):
            if cursor.process and cursor.process.ending.at is not None:
                self._remove(token)
            elif cursor.watched:
                cursor.watched.close()

    def pids(self) -> list[int]:
        """The living processes, as the kernel names them."""
        cursors = [cursor for cursor in self._cursors.values() if cursor.gone_at is None]
        return [cursor.watched.pid for cursor in cursors if cursor.watched]

    @contextmanager
    def _open(self, token: str, suffix: str) -> Iterator[int | None]:
        try:
            path = f"{self._directory}/{token}.{suffix}"
            descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        except OSError as error:
            if isinstance(error, PermissionError) and not self._warned:
                self._warned = True
                log.warning("cannot read %s: its owner is not yet in the socket's group", path)
            yield None
            return
        try:
            yield descriptor if stat.S_ISREG(os.fstat(descriptor).st_mode) else None
        finally:
            os.close(descriptor)

    def _read(self, token: str, suffix: str, offset: int = 0) -> bytes:
        with self._open(token, suffix) as file:
            size = 0 if file is None else min(os.fstat(file).st_size, MAX_FILE_BYTES) - offset
            return os.pread(file, size, offset) if file is not None and size > 0 else b""

    def _stamp(self, token: str, suffix: str) -> tuple[int, int]:
        with self._open(token, suffix) as file:
            found = None if file is None else os.fstat(file)
            return (found.st_mtime_ns, found.st_size) if found else (0, 0)

    def _names(self) -> list[str]:
        try:
            return os.listdir(self._directory)
        except OSError:
            return []

    def scan(self, now: float) -> None:
        names = self._names()
        journals = [name.removesuffix(".journal") for name in names if name.endswith(".journal")]
        new = [token for token in journals if token not in self._cursors and TOKEN.fullmatch(token)]
        new.sort(key=lambda token: self._stamp(token, "lock"))
        self._cursors |= {token: _Cursor() for token in new[:MAX_ADOPTED_PER_SCAN]}
        for token, cursor in list(self._cursors.items()):
            self._follow(token, cursor, now)
        with self._jobs.lock:
            for token, process in self._jobs.processes.items():
                if token not in self._cursors and token not in new:
                    self._judge_by_stream(process, now)
        for name in names:
            if name.startswith("pid-") or name.partition(".")[0] not in self._cursors:
                self._sweep(name, now)

    def _sweep(self, name: str, now: float) -> None:
        with suppress(OSError):
            found = os.lstat(path := f"{self._directory}/{name}")
            old = now - found.st_mtime > (0 if name.startswith("pid-") else _ABANDONED_SECONDS)
            journal = f"{self._directory}/{name.partition('.')[0]}.journal"
            if found.st_nlink == 1 and old and not os.path.exists(journal):
                os.unlink(path)

    @staticmethod
    def _judge_by_stream(process: Process, now: float) -> None:
        """A process without spool files has ended if it does not reconnect in time."""
        wait = 0.0 if process.ending.goodbye else _RECONNECT_SECONDS
        wait = _ABANDONED_SECONDS if process.refused or not process.hooked else wait
        since = max(process.disconnected_at, process.heard_at)
        if not process.streams and process.ending.at is None and now - since >= wait:
            process.ending.at = since

    def _apply(self, token: str, cursor: _Cursor, data: bytes) -> int:
        end = 0
        for end, body in _requests(data):  # noqa: B007
            try:
                request = parse(body)
                if request.HasField("hello") and request.hello.token != token:
                    raise AgentError("its token is not its name")
                cursor.process = self._intake.take(cursor.process, request, live=False)
            except AgentError as error:
                self._health.add(Count.messages_malformed)
                log.debug("refused a message in the spool of %s: %s", token, error)
        return end

    def _read_dump(self, token: str, cursor: _Cursor) -> None:
        if (stamp := self._stamp(token, "dump")) != cursor.dump_stamp:
            cursor.dump_stamp = stamp
            self._apply(token, cursor, self._read(token, "dump"))

    def _follow(self, token: str, cursor: _Cursor, now: float) -> None:
        # Check the lock before reading: once it is free, the files are complete.
        with self._open(token, "lock") as lock:
            holder = None if lock is None else procfs.lock_holder(lock)
        # A job that closes inherited descriptors frees the lock too, until the hook takes it again.
        if holder is None and cursor.watched and self._still_runs(cursor.watched):
            holder = cursor.watched.pid
        cursor.offset += self._apply(token, cursor, self._read(token, "journal", cursor.offset))
        process = cursor.process
        cursor.gone_at = (cursor.gone_at or now) if holder is None else None
        if process and holder is not None:
            self._while_alive(token, cursor, process, holder, now)
        elif process:
            self._once_gone(token, cursor, process, now)
        done = not process or process.ending.at is not None
        if done and cursor.gone_at is not None and now - cursor.gone_at > _KEEP_SECONDS:
            self._remove(token)

    def _still_runs(self, watched: procfs.Watched) -> bool:
        """False once it has ended, or has executed a program that reports under its PID."""
        return watched.runs_the_same_program() and self.pids().count(watched.pid) == 1

    def _stacks(self, token: str) -> tuple[float, tuple[Thread, ...]]:
        threads = faulthandler_threads(self._read(token, "stacks").decode(errors="replace"))
        return self._stamp(token, "stacks")[0] / 1e9, threads

    def _while_alive(
        self, token: str, cursor: _Cursor, process: Process, pid: int, now: float
    ) -> None:
        cursor.was_alive = True
        if pid and cursor.watched is None:
            cursor.watched = procfs.Watched(pid)
        watched, ending = cursor.watched, process.ending
        if watched:
            watched.oom_killed()
        with self._jobs.lock:
            process.pid = watched.pid if watched else 0
            if process.streams and now - process.heard_at < _QUIET_SECONDS:
                process.frozen = process.needs_stacks = ending.at = None
                process.frozen_usage.clear()
                return
        self._read_dump(token, cursor)
        (written_at, written), cpu = self._stacks(token), self._read(token, "lock")[:8]
        stopped, used = watched.stopped_and_cpu_seconds() if watched else (False, 0.0)
        with self._jobs.lock:
            if written:
                process.stacks["spool"] = written_at, written
            # Without its native library, a rank in which a thread holds the GIL writes no stacks.
            silent = not (written or ending.goodbye) and now - process.heard_at > _SILENT_SECONDS
            # A source reads a silent rank's stacks only if they show the GIL held.
            cursor.stopped_at = now if stopped else cursor.stopped_at
            since = max(process.heard_at, cursor.stopped_at) + _QUIET_SECONDS
            traced = silent and any(
                at > since for by, (at, _) in process.stacks.items() if by != "spool"
            )
            process.needs_stacks = "stopped" if stopped else "silent" if silent else None
            if ending.caught_at >= process.heard_at - 0.5 and now - ending.caught_at > 1:
                # It is writing a core, which can take minutes.
                ending.at, ending.stacks_written = ending.caught_at, bool(written)
            elif stopped:
                process.frozen = "stopped"
            elif (written or traced) and not ending.caught:
                process.frozen = "gil"
                used = used or (struct.unpack("q", cpu)[0] / 1e9 if len(cpu) == 8 else 0.0)
                process.frozen_usage.add(now, used, 0, ())
            else:
                process.frozen = None

    def _once_gone(self, token: str, cursor: _Cursor, process: Process, now: float) -> None:
        ending, gone_at, watched = process.ending, cursor.gone_at or now, cursor.watched
        out_of_memory = bool(watched and now - gone_at < 1 and watched.oom_killed())
        code = watched.return_code() if watched else None
        with self._jobs.lock:
            process.pid = 0  # the kernel may give it to another process
            ending.out_of_memory |= out_of_memory
            if code is not None and ending.code is None and ending.signal is None:
                ending.set_return_code(code)
            # Its last messages are read first. A job may also close our descriptors and live.
            if process.streams and (now - gone_at < 1 or now - process.heard_at < _QUIET_SECONDS):
                return
        self._read_dump(token, cursor)
        if ending.at is None:
            written_at, written = self._stacks(token)
            last_write = max(self._stamp(token, part)[0] for part in ("journal", "dump")) / 1e9
            with self._jobs.lock:
                if written:
                    process.stacks["spool"] = written_at, written
                seen = cursor.was_alive or process.disconnected_at or not last_write
                ending.stacks_written = bool(written)
                ending.at = ending.caught_at or (gone_at if seen else min(last_write, now))

    def _remove(self, token: str) -> None:
        cursor = self._cursors.pop(token)
        if cursor.watched:
            cursor.watched.close()
        for name in self._names():
            if name.startswith(f"{token}."):
                with suppress(OSError):
                    os.unlink(f"{self._directory}/{name}")
