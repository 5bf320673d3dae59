"""Files beside the daemon's socket, for evidence that must outlive the process or the daemon.

TOKEN.journal   identity, groups, errors and signals, as framed requests
TOKEN.lock      locked while the process lives; holds its CPU time while the GIL is held
TOKEN.stacks    faulthandler's text, while the GIL is held or at a fatal signal
TOKEN.dump      the last records, as framed requests
TOKEN.PID       a child's stacks
pid-NS-PID      a second name of the journal, by which the parent process finds it
"""

from __future__ import annotations

import os

from fr_agent.hook import identity, proto, startup

_FLAGS = os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK
MAX_JOURNAL_BYTES = 8 << 20


def directory() -> str:
    return startup.socket_path + ".spool"


def path(token: str, suffix: object) -> str:
    return f"{directory()}/{token}.{suffix}"


def alias(pid: int) -> str:
    return f"{directory()}/pid-{identity.namespace('pid')}-{pid}"


def create(name: str, flags: int = os.O_APPEND) -> int:
    descriptor = os.open(name, _FLAGS | os.O_CREAT | os.O_EXCL | flags, 0o640)
    os.fchmod(descriptor, 0o640)  # whatever the umask, the daemon reads it through the group
    share(descriptor)
    return descriptor


def share(descriptor: int) -> None:
    """Give a file the socket's group, which it lacks in a spool that a rank had to make."""
    try:
        os.fchown(descriptor, -1, os.stat(startup.socket_path).st_gid)
    except OSError:
        pass  # tried again when the daemon answers


def remove(name: str) -> None:
    try:
        os.unlink(name)
    except OSError:
        pass


def append(name: str, request: bytes) -> None:
    """Add to another process's journal, if there is one."""
    try:
        descriptor = os.open(name, _FLAGS | os.O_APPEND)
    except OSError:
        return
    try:
        if os.fstat(descriptor).st_size < MAX_JOURNAL_BYTES:
            os.write(descriptor, proto.framed(request))
    finally:
        os.close(descriptor)


class Spool:
    """This process's own files. Raises OSError when they cannot be made."""

    def __init__(self, token: str) -> None:
        import fcntl

        if not os.path.isdir(directory()):
            os.makedirs(directory(), exist_ok=True)
            os.chmod(directory(), os.stat(os.path.dirname(directory())).st_mode | 0o1000)
        self._token = token
        self._descriptors: list[int] = []
        self._written: list[int] = []  # any thread may add to it
        try:
            self.lock = self._create("lock", 0)
            # Forked children do not inherit this kind of lock, and the kernel tells the daemon
            # who holds it, in the daemon's own PID namespace.
            fcntl.lockf(self.lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self.stacks, self.dump = self._create("stacks"), self._create("dump")
            self.journal = self._create("journal")
        except OSError:
            self.delete()
            self.close()
            raise
        remove(alias(os.getpid()))
        try:
            os.link(path(token, "journal"), alias(os.getpid()))
        except OSError:
            pass  # only the parent's notes are lost

    def _create(self, suffix: str, flags: int = os.O_APPEND) -> int:
        self._descriptors.append(create(path(self._token, suffix), flags))
        return self._descriptors[-1]

    def share(self) -> None:
        for descriptor in self._descriptors:
            share(descriptor)

    def note(self, request: bytes, reserve: int = 0) -> None:
        if os.fstat(self.journal).st_size < MAX_JOURNAL_BYTES - reserve:
            self._written.append(os.write(self.journal, proto.framed(request)))

    def others_wrote(self) -> bool:
        """Whether the journal has a child's error, or the parent's note."""
        return os.fstat(self.journal).st_size > sum(self._written)

    def keep_last(self, requests: list[bytes]) -> None:
        os.ftruncate(self.dump, 0)
        os.write(self.dump, b"".join(map(proto.framed, requests)))

    def delete(self) -> None:
        remove(alias(os.getpid()))
        for suffix in ("journal", "stacks", "dump", "lock"):
            remove(path(self._token, suffix))

    def close(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.pop())
