"""File descriptors that stay safe to use in a process that may close them at any time.

Code that daemonizes closes every inherited descriptor, and its next files get the same numbers. So
each of ours carries a tag, which is checked before every use. It also has a high number, which the
job cannot reach in the moment between that check and the use.
"""

from __future__ import annotations

import ctypes
import errno
import os
import stat

# The tags. native/native.h checks the first four.
JOURNAL, STACKS, DUMP, LOCK, CHANNEL, WAKEUP, TEMPORARY = range(1, 8)

_MAX_PAGES = 256
_F_GETFL, _F_SETFL, _F_SETSIG, _F_GETSIG, _F_DUPFD_CLOEXEC = 3, 4, 10, 11, 1030
# Flags that ordinary code does not combine, by which a file is known until it has its tag.
_READING = os.O_RDONLY | os.O_NONBLOCK | os.O_DSYNC
_WRITING = os.O_WRONLY | os.O_NONBLOCK | os.O_APPEND
_HIGHEST = 1024  # select() takes none from here on
_ROOM = 64
_MAX_ABANDONED = 16
_DIRENT_NAME_OFFSET = 19

# These calls keep the GIL, so the job's Python cannot open a file between two of them.
_libc = ctypes.PyDLL(None, use_errno=True)
_libc.fdopendir.restype = ctypes.c_void_p
_blocking_libc = ctypes.CDLL(None)
_blocking_libc.readdir.restype = ctypes.c_void_p
_abandoned = 0


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


class Descriptor:
    """Takes over a descriptor that was just made."""

    def __init__(self, number: int, tag: int) -> None:
        lowest = max(min(os.sysconf("SC_OPEN_MAX"), _HIGHEST) - _ROOM, 0)
        moved = _libc.fcntl(number, _F_DUPFD_CLOEXEC, lowest)
        if moved >= 0:
            _libc.close(number)
        self._number, self._tag = moved if moved >= 0 else number, tag
        # This sets the signal for O_ASYNC, which is never on. It has no other effect.
        if _libc.fcntl(self._number, _F_SETSIG, tag) < 0:
            _libc.close(self._number)
            raise OSError(errno.ENOTSUP, "a descriptor cannot be tagged")

    @property
    def ours(self) -> bool:
        return bool(_libc.fcntl(self._number, _F_GETSIG) == self._tag)

    def fileno(self) -> int:
        """Its number, for one use. Raises OSError once it has been closed, by us or by the job."""
        if not self.ours:
            raise OSError(errno.EBADF, "the descriptor was closed")
        return self._number

    def close(self) -> None:
        if self.ours:
            _libc.close(self._number)
        self._number = -1

    def __enter__(self) -> Descriptor:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _open(path: str, marks: int, flags: int, tag: int) -> Descriptor:
    """Opening can block, so it releases the GIL, and the number may be the job's afterwards."""
    global _abandoned
    if _abandoned >= _MAX_ABANDONED:  # this kernel forgets the flags, and each open would leak
        raise OSError(errno.ENOTSUP, "opened files cannot be recognised")
    number = os.open(path, marks | flags, 0o600)
    found = _libc.fcntl(number, _F_GETFL)
    if found < 0 or found & (marks | os.O_ACCMODE) != marks:
        _abandoned += 1
        raise OSError(errno.EBADF, "the job closed the descriptor")
    _abandoned = 0
    return Descriptor(number, tag)


def open_to_write(path: str, tag: int, create: bool = False) -> Descriptor:
    """Every write appends, except to the lock file, whose one value is overwritten."""
    opened = _open(path, _WRITING, os.O_NOFOLLOW | (os.O_CREAT | os.O_EXCL) * create, tag)
    if tag == LOCK:
        _libc.fcntl(opened.fileno(), _F_SETFL, os.O_NONBLOCK)
    return opened


def eventfd() -> Descriptor:
    return Descriptor(_checked(_libc.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)), WAKEUP)


def socket(family: int, kind: int) -> Descriptor:
    """One that does not block."""
    number = _libc.socket(family, kind | os.O_NONBLOCK | os.O_CLOEXEC, 0)
    return Descriptor(_checked(number), CHANNEL)


def read(path: str, limit: int = 65536, offset: int = 0) -> bytes:
    """Part of a regular file, or nothing if it cannot be read."""
    try:
        with _open(path, _READING, 0, TEMPORARY) as file:
            regular = stat.S_ISREG(os.fstat(file.fileno()).st_mode)
            return os.pread(file.fileno(), limit, offset) if regular else b""
    except OSError:
        return b""


def read_table(path: str) -> bytes:
    """A table in /proc, which comes a page at a time, or as much of it as can be read."""
    pages: list[bytes] = []
    try:
        with _open(path, _READING, 0, TEMPORARY) as file:
            while len(pages) < _MAX_PAGES and (page := os.read(file.fileno(), 65536)):
                pages.append(page)
    except OSError:
        pass
    return b"".join(pages)


def numbered_entries(path: str) -> list[int]:
    """The numbers in a folder of /proc. os.listdir would close a low descriptor unchecked."""
    try:
        folder = _open(path, _READING, os.O_DIRECTORY, TEMPORARY)
        listing = ctypes.c_void_p(_libc.fdopendir(folder.fileno()))
    except OSError:
        return []
    if not listing:
        folder.close()
        return []
    names = []
    while entry := _blocking_libc.readdir(listing):
        names.append(ctypes.string_at(entry + _DIRENT_NAME_OFFSET))
    if folder.ours:
        _libc.closedir(listing)
    return [int(name) for name in names if name.isdigit()]
