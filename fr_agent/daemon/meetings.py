"""Which of a daemon's jobs span nodes, and whether their findings are its own or a leader's."""

import math
import threading
import time
from collections.abc import Callable, Hashable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from fr_agent.cluster.leader import Look
from fr_agent.cluster.meeting import Host, Meeting, Told
from fr_agent.cluster.roster import Member
from fr_agent.config import join_address, split_address
from fr_agent.daemon.dispatch import Deferred, Dispatcher, Observed
from fr_agent.model import Record, Report, Snapshot
from fr_agent.server import listeners
from fr_agent.server.query import Query
from fr_agent.store.answers import answer
from fr_agent.store.launches import LauncherWait
from fr_agent.store.registry import Attempt
from fr_agent.text import pack_ranks
from fr_agent.wire.v1 import query_pb2 as pb

Job = Attempt | LauncherWait

MAX_MEETINGS = 64
_LOCAL_RANKS_SECONDS = 1.0  # for more of this node's ranks, if their number is not known
_FORMING_SECONDS = 2.0  # for the first other node, and after a job's end for a meeting to begin
_LEADER_SECONDS = 8.0  # for a leader's word, after which a node goes by what it sees itself
_RANKS_PER_SECOND = 1000  # by which that time grows
_AFTER_END_SECONDS = 30.0
_LAST_HISTORY = 128


@dataclass
class _Attendance:
    meeting: Meeting
    began: float
    ranks: str
    adopted: Told | None = None
    look: Look | None = None  # the latest that this node took as leader
    alarm: int = 0
    covered: int | None = None  # the alarm that the job's latest verdict took into account
    waiting_since: float | None = None  # for a verdict that covers `alarm`
    patience: float = _LEADER_SECONDS
    awaits_store: bool = False  # as the job itself does

    def expects_verdict(self, now: float) -> bool:
        meeting = self.meeting
        if meeting.is_alone:
            return now - self.began < _FORMING_SECONDS and not self.awaits_store
        return now - (self.waiting_since or now) < self.patience


def _has_verdict(report: Report) -> bool:
    return any(f.is_open_and_critical for f in report.findings)


def _with_own_rings(look: Look, own: Observed) -> dict[int, list[Record]]:
    return look.records | own.records()


class Meetings:
    """Used on the daemon's loop, except where a method says otherwise."""

    def __init__(self, host: Host, queries: Query, dispatcher: Dispatcher) -> None:
        self._host, self._queries, self._dispatcher = host, queries, dispatcher
        self._settings = host.context.settings
        self._attended: dict[Hashable, _Attendance] = {}
        self._ranks_seen: dict[Hashable, tuple[str, float]] = {}  # and since when
        self._lock, self._listeners = threading.Lock(), ExitStack()
        self._ports: dict[str, int] = {}  # by IP address
        self.query_port = 0

    def __contains__(self, key: Hashable) -> bool:
        return key in self._attended

    def _listen(self, host: str) -> str:
        """On a meeting's thread."""
        if self.query_port:
            given = split_address(self._settings.query_address)[0]
            return join_address(listeners.published(given, host), self.query_port)
        with self._lock:
            if host not in self._ports:
                context = self._host.context
                port = listeners.listen_for_a_job(host, context, self._queries, self._listeners)
                self._ports[host] = port
            return join_address(host, self._ports[host])

    def _member(self, job: Job, snapshot: Snapshot, now: float) -> Member | None:
        """This node, once it is clear that the job has ranks elsewhere and which ones are here."""
        outline, tls = snapshot.outline, bool(self.query_port and self._settings.tls_cert)
        if isinstance(job, LauncherWait):
            return Member(-1 if job.node_rank is None else job.node_rank, outline.host, tls=tls)
        if self._ranks_seen.get(job, ("",))[0] != outline.ranks:
            self._ranks_seen[job] = outline.ranks, now
        here = len(snapshot.ranks)
        stable = now - self._ranks_seen[job][1] >= _LOCAL_RANKS_SECONDS or snapshot.ended
        if stable or here == snapshot.local_world_size:
            return Member(min(snapshot.ranks), outline.host, outline.ranks, tls=tls)
        return None

    def _likely_store(self, job: Job, snapshot: Snapshot, tried: bool) -> str:
        """That port may be another library's, so it is tried only once the ranks seem stuck."""
        stall_after = snapshot.stall_after or self._settings.stall_after
        stuck = any(rank.still_seconds >= stall_after for rank in snapshot.ranks.values())
        return job.likely_store if isinstance(job, Attempt) and (stuck or tried) else ""

    def _attend(self, job: Job, snapshot: Snapshot, now: float) -> _Attendance | None:
        settings, known = self._settings, self._attended.get(job)
        may_listen = settings.meet and (self.query_port or self._host.context.command == "run")
        spans = max(len(snapshot.ranks), snapshot.local_world_size) < snapshot.world_size
        store = job.store or self._likely_store(job, snapshot, bool(known))
        if not (may_listen and spans and store):
            self._leave(job, for_good=False)
            return None
        over = time.time() - (job.ended_at or time.time()) > _FORMING_SECONDS
        if over or (known and known.ranks == pack_ranks(sorted(snapshot.ranks))):
            return known
        if len(self._attended) < MAX_MEETINGS and (me := self._member(job, snapshot, now)):
            if known:
                known.meeting.leave(None)
            first = job.first
            # A job without a name goes by its store's address, which differs between nodes.
            name = "" if first.job == first.rendezvous else first.job
            size = job.nodes if isinstance(job, LauncherWait) else first.world_size
            prefix = f"/fr-agent/{name}/{first.attempt}/{size}/"
            meeting = Meeting(job, self._host, store, prefix, me, self._listen)
            known = self._attended[job] = _Attendance(meeting, now, me.ranks)
            known.patience += snapshot.world_size / _RANKS_PER_SECOND
        return known

    def add_joining(self, job: Job, snapshot: Snapshot) -> None:
        """What a node that has met nobody knows of the nodes that it waits for."""
        attendance = self._attended.get(job)
        if attendance and snapshot.joining and attendance.meeting.is_alone:
            answers = attendance.meeting.enrolment.store_answers
            asked = "one" if answers is None else "all" if answers else "no_store"
            snapshot.joining = replace(snapshot.joining, asked=asked)

    def weigh(self, job: Job, own: Observed, alarm: int, last: bool) -> Observed | Deferred:
        """What the dispatcher is to take in place of this node's own diagnosis."""
        now = time.monotonic()
        attendance = self._attend(job, own.snapshot, now)
        if attendance is None:
            return own
        no_store = attendance.meeting.enrolment.store_answers is False
        attendance.awaits_store = no_store and own.snapshot.joining is not None
        if attendance.awaits_store:
            attendance.began = now
        attendance.alarm, news = alarm, self._news(attendance, own)
        if news or attendance.covered == alarm:
            attendance.waiting_since = None
        if attendance.covered != alarm:
            attendance.waiting_since = attendance.waiting_since or now
        if news:
            return news
        report, state = own.diagnose().report, self._dispatcher.state(job)
        unheard = attendance.covered != alarm and not (state and _has_verdict(state.report))
        if not attendance.expects_verdict(now) or (last and unheard and _has_verdict(report)):
            attendance.covered = None
            return own
        quiet = replace(report, findings=[], errors=[])
        return Deferred(own.snapshot, quiet, False, attendance.meeting.leads)

    def _news(self, attendance: _Attendance, own: Observed) -> Observed | Deferred | None:
        meeting = attendance.meeting
        # A new leader goes on from the last verdict of the one before.
        if (told := meeting.told) and told is not attendance.adopted:
            attendance.adopted, attendance.covered = told, told.alarm
            ours = own.diagnose().report
            report = replace(
                told.report,
                job=ours.job,
                throws=told.report.throws or ours.throws,
                notes=list(dict.fromkeys(told.report.notes + ours.notes)),
            )
            return Deferred(own.snapshot, report, True, leads=False)
        if look := meeting.take_look():
            attendance.look, attendance.covered = look, meeting.covered_here(look)
            ours, whole = own.diagnose().report, look.diagnosis.report
            whole.job, whole.throws = ours.job, whole.throws or ours.throws
            whole.notes = list(dict.fromkeys(whole.notes + ours.notes))
            records = partial(_with_own_rings, look, own)
            return Observed(look.snapshot, lambda: look.diagnosis, records, own=own.snapshot)
        return None

    def after_round(self, jobs: Mapping[Hashable, object]) -> None:
        """Tell the nodes that this one leads, and leave the meetings that are over."""
        self._ranks_seen = {key: seen for key, seen in self._ranks_seen.items() if key in jobs}
        latest = next((key for key in reversed(list(jobs)) if isinstance(key, Attempt)), None)
        for key, attendance in list(self._attended.items()):
            meeting, state = attendance.meeting, self._dispatcher.state(key)
            if state and attendance.look and attendance.covered is not None:
                meeting.tell(state.report, attendance.look.covered)
            ended_at = key.ended_at if isinstance(key, Attempt | LauncherWait) else None
            # torchrun waits for the other nodes before it exits, and they may yet hang.
            waits = self._host.context.command == "run" and key is latest
            stay = (
                _FORMING_SECONDS * 2
                if meeting.is_alone
                else math.inf
                if waits
                else _AFTER_END_SECONDS
            )
            if key not in jobs or time.time() - (ended_at or time.time()) > stay:
                self._leave(key, for_good=key in jobs)

    def _departure(self, key: Hashable, for_good: bool) -> Callable[[], None]:
        part, meeting = self._host.board.parts.get(key), self._attended.pop(key).meeting
        request = pb.GetJobsRequest(history=_LAST_HISTORY, factored=True, all_stacks=True)
        last_answer = answer([part], request) if part and for_good else None

        def depart() -> None:
            meeting.leave(last_answer)
            with self._lock:
                if not self._attended:
                    self._ports.clear()
                    self._listeners.close()

        return depart

    def _leave(self, key: Hashable, for_good: bool) -> None:
        if key in self._attended:
            threading.Thread(target=self._departure(key, for_good), daemon=True).start()

    def owe_nothing(self, leading_too: bool) -> bool:
        """On any thread: whether every job's verdict takes this node's latest state into account.

        With `leading_too`, the nodes that this one leads must also have left.
        """
        now = time.monotonic()
        for each in list(self._attended.values()):
            meeting = each.meeting
            if each.alarm and each.covered != each.alarm and each.expects_verdict(now):
                return False
            if leading_too and meeting.leads and each.alarm and not meeting.others_have_left:
                return False
        return True

    def close(self, jobs_end_too: bool) -> None:
        """After the last round."""
        for key in list(self._attended):
            part = self._host.board.parts.get(key)
            self._departure(key, jobs_end_too or bool(part and part.state.snapshot.ended))()
