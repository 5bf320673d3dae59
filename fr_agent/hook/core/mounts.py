"""Describes a file from /proc alone. Asking its filesystem would block if that has hung."""

from __future__ import annotations

import re

from fr_agent.hook.transport import descriptors, pb


def decoded(name: bytes) -> str:
    return name.decode("utf-8", "surrogateescape")


def _mounts() -> list[tuple[str, str]]:
    """Mount points and their types, the latest first."""
    found = []
    for line in descriptors.read_table("/proc/self/mountinfo").splitlines():
        fields, _, rest = line.partition(b" - ")
        if rest:
            point = re.sub(rb"\\([0-7]{3})", lambda m: bytes([int(m[1], 8)]), fields.split()[4])
            found.append((decoded(point), decoded(rest.split()[0])))
    return found[::-1]


class Files:
    """Make one for each occasion: it reads the mounts once."""

    def __init__(self) -> None:
        self._mounts: list[tuple[str, str]] = []

    def describe(self, path: str, inode: int = 0) -> bytes:
        """The body of a File message."""
        self._mounts = self._mounts or _mounts()
        above = (m for m in self._mounts if f"{path}/".startswith(f"{m[0].rstrip('/')}/"))
        mount, filesystem = max(above, key=lambda m: len(m[0]), default=("", ""))
        return (
            pb.File.path(path)
            + pb.File.inode(inode)
            + pb.File.mount(mount)
            + pb.File.filesystem(filesystem)
        )
