"""Keeps the evidence of a stall in the spool, for a daemon that comes only after the job's end."""

from __future__ import annotations

from fr_agent.hook.core.builtin import posix, time
from fr_agent.hook.transport import descriptors, pb, proto, spool
from fr_agent.hook.transport.spool_files import File

_SAMPLED_SECONDS = 4.0  # beyond stall_after, after each operation, and ever more seldom later on
_TEARDOWN_SECONDS = 5.0  # a job that is being ended seems to move for a moment
_MAX_BYTES = 32 << 20


class StallFile:
    """Its modification time is the last moment at which the stall was known to last."""

    def __init__(self, token: str) -> None:
        self._path = spool.path(token, "stall")
        self._file: File | None = None
        self._bytes = 0
        self._seen_at = self._touched_at = self._sampled_until = self._resample_at = 0.0
        self._lasts = self._exists = False
        self.is_sampling = False  # it wants pulses and stacks, with a daemon or without

    def follow(self, now: float, stalled: float, issued: bool, limits: tuple[float, float]) -> bool:
        """True if a file was begun, which needs all the records.

        `limits`: from how many seconds a stall is kept, and from how many it is a hang.
        """
        if stalled < limits[0]:
            self.close()
            self._lasts = False
            if self._exists and now - self._seen_at > _TEARDOWN_SECONDS:
                self.delete()
            return False
        begins, self._lasts, self._seen_at = not self._lasts, True, now
        if begins or issued or now >= self._resample_at:
            self._sampled_until = now + max(limits[1] - stalled, 0) + _SAMPLED_SECONDS
            self._resample_at = self._sampled_until + stalled
        try:
            if begins:
                self.delete()
                self._file, self._bytes = File(self._path, descriptors.TEMPORARY), 0
                self._exists = True
            if self._file and now - self._touched_at >= 1.0:
                self._touched_at = now
                posix.utime(self._path)
        except OSError:
            self.close()  # the spool is full or gone
        self.is_sampling = bool(self._file) and now < self._sampled_until
        return begins and self.is_sampling

    def add(self, requests: list[bytes]) -> None:
        if not (self._file and self.is_sampling and requests):
            return
        moment = pb.ReportRequest.moment(pb.Moment.unix_ns(time.time_ns()))
        data = b"".join(map(proto.framed, [moment, *requests]))
        self._bytes += len(data)
        try:
            if self._bytes > _MAX_BYTES or descriptors.write(self._file.fileno(), data) < len(data):
                self.close()
        except OSError:
            self.close()

    def delete(self) -> None:
        self.close()
        self._exists = False
        spool.remove(self._path)

    def close(self) -> None:
        if self._file:
            self._file.close()
        self._file, self.is_sampling = None, False
