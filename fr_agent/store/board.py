"""What a daemon shows to other daemons and readers: the latest state of each of its jobs."""

import hashlib
import threading
import zlib
from collections.abc import Hashable, Mapping
from typing import NamedTuple, Protocol

from fr_agent.diagnose import KINDS, Diagnosis
from fr_agent.diagnose import thresholds as limits
from fr_agent.diagnose.cause import Course
from fr_agent.diagnose.state.rank import Life, RankState
from fr_agent.model import JobState, Snapshot
from fr_agent.wire.v1 import query_pb2 as pb


class Part(NamedTuple):
    """This node's part of a job."""

    state: JobState
    alarm: int  # as in query.proto
    uneven: bool


def _is_alarming(rank: RankState) -> bool:
    waits = rank.stalled and (rank.waits or rank.in_unknown_wait or rank.behind_kernels)
    return bool(waits) or rank.victim or rank.life is not Life.RUNNING


def alarm_of(snapshot: Snapshot, diagnosis: Diagnosis) -> int:
    found = [f for f in diagnosis.report.findings if KINDS[f.kind].course is not Course.TREND]
    ranks = diagnosis.states.values()
    if not (found or diagnosis.settling or any(map(_is_alarming, ranks))):
        return 0
    facts = [
        (r.number, r.facts.status, len(r.facts.errors), r.facts.exit, r.stalled, r.gpu == "lost")
        for r in ranks
    ]
    verdicts = [(finding.kind, finding.severity, finding.culprit_ranks) for finding in found]
    return zlib.crc32(repr((facts, verdicts, snapshot.ended)).encode()) or 1


def is_uneven(diagnosis: Diagnosis) -> bool:
    """Whether a rank is late enough for this node's others to be a straggler."""
    waiters = max(len(diagnosis.states) - 1, 1)
    return max(diagnosis.wait_caused.values(), default=0.0) / waiters >= limits.HINT_SHARE


class Meeting(Protocol):
    """Takes the calls that carry one job's secret. Both methods raise ProtocolError."""

    key: Hashable

    def take_introduction(self, request: pb.IntroduceRequest) -> None: ...

    def take_verdict(self, request: pb.TellRequest) -> None: ...


def _digest(secret: str) -> bytes:
    """So that the time of a look-up says nothing about a secret."""
    return hashlib.sha256(secret.encode()).digest()


class Board:
    def __init__(self) -> None:
        self.parts: Mapping[Hashable, Part] = {}  # oldest first; replaced, never changed
        self._changed = threading.Condition()
        self._news: object = ()
        self._meetings: dict[bytes, Meeting] = {}

    def post(self, parts: Mapping[Hashable, Part]) -> None:
        news = [(key, p.alarm, len(p.state.snapshot.ranks)) for key, p in parts.items()]
        with self._changed:
            self.parts = parts
            if news != self._news:
                self._news = news
                self._changed.notify_all()

    def wait(self, known: object, seconds: float) -> object:
        """Until a job, a rank or an alarm differs from what an earlier call returned."""
        with self._changed:
            self._changed.wait_for(lambda: self._news != known, seconds)
            return self._news

    def admit(self, secret: str, meeting: Meeting) -> None:
        self._meetings[_digest(secret)] = meeting

    def dismiss(self, secret: str, meeting: Meeting) -> None:
        if self.meeting(secret) is meeting:
            del self._meetings[_digest(secret)]

    def meeting(self, secret: str) -> Meeting | None:
        return self._meetings.get(_digest(secret))
