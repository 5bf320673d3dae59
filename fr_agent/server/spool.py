"""Reads what ranks leave beside the socket, and judges from outside whether each is alive.

fr_agent/hook/spool.py lists the files. Any member of the socket's group can write there, so a file
is opened without following links or blocking, and read only up to a limit.
"""

import logging
import os
import stat
import struct
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from fr_agent.errors import AgentError
from fr_agent.health import Health
from fr_agent.model import Thread
from fr_agent.server import procfs, spy
from fr_agent.server.intake import Intake, parse
from fr_agent.store.process import Process
from fr_agent.store.registry import Registry
from fr_agent.wire.convert import TOKEN, faulthandler_threads

MAX_FILE_BYTES = 64 << 20
MAX_ADOPTED_PER_SCAN = 64
_QUIET_SECONDS = 0.9  # a running rank is heard more often than this
_RECONNECT_SECONDS = 2.0
_SPY_AFTER_SECONDS = 1.6
_KEEP_SECONDS = 5.0  # after a death: for the parent's note, and until the incident is saved
_LITTER_SECONDS = 600.0

log = logging.getLogger(__name__)


@dataclass
class _Trail:
    """How far one process's files have been read."""

    process: Process | None = None
    offset: int = 0
    dump_stamp: tuple[int, int] = (0, 0)
    watched: procfs.Watched | None = None
    spying: Future[tuple[Thread, ...]] | None = None
    was_alive: bool = False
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
        self._trails: dict[str, _Trail] = {}
        self._spies = ThreadPoolExecutor(1, "py-spy")
        self._warned = False

    def close(self) -> None:
        self._spies.shutdown(wait=False, cancel_futures=True)
        for token, trail in list(self._trails.items()):
            if trail.process and trail.process.ending.at is not None:
                self._remove(token)
            elif trail.watched:
                trail.watched.close()

    def pids(self) -> list[int]:
        """The living processes, as the kernel names them."""
        trails = [trail for trail in self._trails.values() if trail.gone_at is None]
        return [trail.watched.pid for trail in trails if trail.watched]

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
        new = [token for token in journals if token not in self._trails and TOKEN.fullmatch(token)]
        new.sort(key=lambda token: self._stamp(token, "lock"))
        self._trails |= {token: _Trail() for token in new[:MAX_ADOPTED_PER_SCAN]}
        for token, trail in list(self._trails.items()):
            self._follow(token, trail, now)
        with self._jobs.lock:
            for token, process in self._jobs.processes.items():
                if token not in self._trails and token not in new:
                    self._judge_by_stream(process, now)
        for name in names:
            if name.startswith("pid-") or name.partition(".")[0] not in self._trails:
                self._sweep(name, now)

    def _sweep(self, name: str, now: float) -> None:
        with suppress(OSError):
            found = os.lstat(path := f"{self._directory}/{name}")
            old = now - found.st_mtime > (0 if name.startswith("pid-") else _LITTER_SECONDS)
            journal = f"{self._directory}/{name.partition('.')[0]}.journal"
            if found.st_nlink == 1 and old and not os.path.exists(journal):
                os.unlink(path)

    @staticmethod
    def _judge_by_stream(process: Process, now: float) -> None:
        """Without files to go by, a process that does not call back has gone."""
        wait = 0.0 if process.ending.goodbye else _RECONNECT_SECONDS
        wait = _LITTER_SECONDS if process.refused else wait
        since = max(process.disconnected_at, process.heard_at)
        if not process.streams and process.ending.at is None and now - since >= wait:
            process.ending.at = since

    def _apply(self, token: str, trail: _Trail, data: bytes) -> int:
        end = 0
        for end, body in _requests(data):  # noqa: B007
            try:
                request = parse(body)
                if request.HasField("hello") and request.hello.token != token:
                    raise AgentError("its token is not its name")
                trail.process = self._intake.take(trail.process, request, live=False)
            except AgentError as error:
                self._health.add("messages_malformed")
                log.debug("refused a message in the spool of %s: %s", token, error)
        return end

    def _read_dump(self, token: str, trail: _Trail) -> None:
        if (stamp := self._stamp(token, "dump")) != trail.dump_stamp:
            trail.dump_stamp = stamp
            self._apply(token, trail, self._read(token, "dump"))

    def _follow(self, token: str, trail: _Trail, now: float) -> None:
        # The lock comes first: once it is free, the files are complete.
        with self._open(token, "lock") as lock:
            holder = None if lock is None else procfs.lock_holder(lock)
        # A job that closes inherited descriptors frees the lock too, until the hook takes it again.
        if holder is None and trail.watched and self._still_runs(trail.watched):
            holder = trail.watched.pid
        trail.offset += self._apply(token, trail, self._read(token, "journal", trail.offset))
        process = trail.process
        trail.gone_at = (trail.gone_at or now) if holder is None else None
        if process and holder is not None:
            self._while_alive(token, trail, process, holder, now)
        elif process:
            self._once_gone(token, trail, process, now)
        done = not process or process.ending.at is not None
        if done and trail.gone_at is not None and now - trail.gone_at > _KEEP_SECONDS:
            self._remove(token)

    def _still_runs(self, watched: procfs.Watched) -> bool:
        """False once it has ended, or has executed a program that reports under its PID."""
        return watched.runs_the_same_program() and self.pids().count(watched.pid) == 1

    def _stacks(self, token: str) -> tuple[Thread, ...]:
        return faulthandler_threads(self._read(token, "stacks").decode(errors="replace"))

    def _while_alive(
        self, token: str, trail: _Trail, process: Process, pid: int, now: float
    ) -> None:
        trail.was_alive = True
        if pid and trail.watched is None:
            trail.watched = procfs.Watched(pid)
        watched, ending = trail.watched, process.ending
        if watched:
            watched.oom_killed()
        if process.streams and now - process.heard_at < _QUIET_SECONDS:
            process.frozen = trail.spying = None
            process.frozen_usage.clear()
            ending.at = None
            return
        self._read_dump(token, trail)
        stacks, stopped = self._stacks(token), bool(watched and watched.is_stopped())
        # Without its native library, a rank in which a thread holds the GIL writes no stacks.
        mute = not stacks and not ending.goodbye and now - process.heard_at > _SPY_AFTER_SECONDS
        if watched and (stopped or mute):
            spying = trail.spying or self._spies.submit(spy.read_stacks, watched.pid, not stopped)
            trail.spying, stacks = spying, (spying.done() and spying.result()) or stacks
        cpu = self._read(token, "lock")[:8]
        with self._jobs.lock:
            process.threads = stacks or process.threads
            if ending.caught_at >= process.heard_at - 0.5 and now - ending.caught_at > 1:
                # It is writing a core, which can take minutes.
                ending.at, ending.stacks_written = ending.caught_at, bool(stacks)
            elif stopped:
                process.frozen = "stopped"
            elif stacks and not ending.caught:
                process.frozen = "gil"
                used = watched.cpu_seconds() if watched else 0.0
                used = used or (struct.unpack("q", cpu)[0] / 1e9 if len(cpu) == 8 else 0.0)
                process.frozen_usage.add(now, used, 0, ())
            else:
                process.frozen = None

    def _once_gone(self, token: str, trail: _Trail, process: Process, now: float) -> None:
        ending, gone_at = process.ending, trail.gone_at or now
        if trail.watched:
            ending.out_of_memory |= now - gone_at < 1 and trail.watched.oom_killed()
            if ending.code is None and ending.signal is None:
                code = trail.watched.return_code()
                if code is not None:
                    ending.set_return_code(code)
        # What it sent before it died is read first. A job may also close our descriptors and live.
        if process.streams and (now - gone_at < 1 or now - process.heard_at < _QUIET_SECONDS):
            return
        self._read_dump(token, trail)
        if ending.at is None:
            stacks = self._stacks(token)
            last_write = max(self._stamp(token, part)[0] for part in ("journal", "dump")) / 1e9
            seen = trail.was_alive or process.disconnected_at or not last_write
            with self._jobs.lock:
                process.threads, ending.stacks_written = stacks or process.threads, bool(stacks)
                ending.at = ending.caught_at or (gone_at if seen else min(last_write, now))

    def _remove(self, token: str) -> None:
        trail = self._trails.pop(token)
        if trail.watched:
            trail.watched.close()
        for name in self._names():
            if name.startswith(f"{token}."):
                with suppress(OSError):
                    os.unlink(f"{self._directory}/{name}")
