"""A rank's connection to the daemon, and the thread that sends its reports."""

from __future__ import annotations

import ctypes
import os
from collections import deque
from collections.abc import Callable

from fr_agent.hook import (
    describe,
    descriptors,
    exits,
    flight,
    hello,
    identity,
    native,
    pb,
    periods,
    startup,
    stderr,
    threads,
    throws,
)
from fr_agent.hook.activity import Observer, in_flight
from fr_agent.hook.builtin import posix, time
from fr_agent.hook.call_sites import CallSites
from fr_agent.hook.channel import Channel, wait
from fr_agent.hook.guard import contained
from fr_agent.hook.heartbeat import Heartbeat, each_beat
from fr_agent.hook.nccl_calls import NcclCalls
from fr_agent.hook.operations import Log
from fr_agent.hook.reader import DumpScheduler
from fr_agent.hook.spool_files import Spool
from fr_agent.hook.stall_file import StallFile

EXIT_SECONDS = 1.2
MAX_ERRORS = 100
MAX_REPEATED_GROUPS = 4096  # told again to a daemon that has restarted
_STILL_SECONDS = 0.35
_KEPT_STALL_SECONDS = 2.0  # from when a stall is kept, unless a daemon has said what it calls one
_BEFORE_THE_SIGNAL_NS = 500_000_000  # an error dated after the signal would count as its effect
_BACKLOG_BYTES = 1 << 18  # beyond this the daemon is not keeping up, and nothing routine is added


def _seconds(text: str) -> float:
    """0 for what is no time. The daemon tells the user."""
    try:
        return float(text) if text and 0 < float(text) < 1e9 else 0.0
    except ValueError:
        return 0.0


class Reporter:
    def __init__(self, who: identity.Identity) -> None:
        self.token = posix.urandom(8).hex()
        self.identity = who
        self.sites = CallSites()
        self.reader = DumpScheduler(self.wake, self.sites.drain)
        self.logs: list[Log] = []
        self.each_second: list[Callable[[], None]] = []
        self._parent_token = identity.parent()[0]
        self._launcher = f"{identity.namespace('pid')}-{posix.getppid()}"
        self._started_ns = time.time_ns()
        self._observer = Observer(self.token)
        self._groups: list[bytes] = []
        self._errors: list[bytes] = []
        self._errors_hidden = 0
        self._section: list[bytes] = []
        self._sent_section = self._section
        self._outbox: deque[bytes] = deque(maxlen=MAX_REPEATED_GROUPS + 2 * MAX_ERRORS)
        self._channel: Channel | None = None
        self._spool: Spool | None = None
        self._stall_file = StallFile(self.token)
        self._had_daemon = False
        self._heartbeat: Heartbeat | None = None
        self._nccl: NcclCalls | None = None
        self._own_stall_after = os.environ.get("FR_AGENT_STALL_AFTER", "")[:64]
        self._stall_after = 10.0
        self._still = 0.0
        self._ticked_at = time.monotonic()
        self._due = dict.fromkeys(
            ("tick", "connect", "pulse", "activity", "second", "arrivals", "throws", "section"), 0.0
        )
        self._urgent = self._was_still = False
        self._deadline: float | None = None
        self._exit_code: int | None = None
        self._goodbye, self._left_ns = b"", 0
        self._wakeup, self._wakeups = descriptors.eventfd(), ctypes.create_string_buffer(8)
        self._open_spool()
        self._ended = threads.start(self._run)

    # Called from the job's threads.

    def wake(self) -> None:
        try:
            posix.eventfd_write(self._wakeup.fileno(), 1)
        except OSError:
            pass  # the job closed it; the thread makes another when its wait ends

    def _tell(self, request: bytes, reserve: int = 0) -> None:
        self._outbox.append(request)
        with contained:
            if self._spool:
                self._spool.note(request, reserve)
        self.wake()

    def identify(self, who: identity.Identity) -> None:
        self.identity = who
        self._tell(self._hello())

    def set_store(self, address: str) -> None:
        if address != self.identity.store:
            self.identity.store = address
            self._tell(self._hello())

    def add_group(self, request: bytes) -> None:
        self._groups.append(request)
        if len(self._groups) > MAX_REPEATED_GROUPS:
            del self._groups[MAX_REPEATED_GROUPS // 4]  # the first groups last as long as the job
        self._tell(request, reserve=4 << 20)

    def add_error(self, body: bytes, fatal: bool = False) -> None:
        if len(self._errors) >= MAX_ERRORS + 10 * fatal:
            self._errors_hidden += 1
            return
        self._errors.append(pb.ReportRequest.error(body))
        self._urgent = True
        self._tell(self._errors[-1], reserve=0 if fatal else 1 << 20)

    def set_section(self, request: bytes, opens: bool) -> None:
        """The next tick sends the latest. The journal is for one that holds the GIL at once."""
        self._section = [request]
        if opens and self._spool and self._is_due("section", time.monotonic(), 1.0):
            self._spool.note(request, reserve=6 << 20)

    def follow_nccl(self, calls: NcclCalls) -> None:
        self._nccl = calls
        self.reader.batches, self._observer.blocked_call = calls.batches, calls.blocked_call

    def hurry(self) -> None:
        """Send what there is now, rather than at the next tick."""
        self._due["tick"] = 0.0
        self.wake()

    def close(self, exit_code: int | None = None) -> None:
        if self._deadline is not None:
            return
        if self._heartbeat:
            self._heartbeat.stop()
        self._beat(last=True)
        self._exit_code, self._left_ns = exit_code, time.time_ns()
        self._goodbye = pb.ReportRequest.goodbye(
            pb.Goodbye.exit_code(exit_code), pb.Goodbye.unix_ns(self._left_ns)
        )
        self._deadline = time.monotonic() + EXIT_SECONDS
        self.wake()
        if self._nccl:
            self._nccl.probe.stop()
        self._ended.wait(self._deadline + 0.3 - time.monotonic())
        native.library.fr_drop_sources()

    def abandon(self) -> None:
        """In a forked child: close the parent's descriptors, and send nothing."""
        self._deadline = 0.0
        if self._nccl:
            self._nccl.probe.device = None
        if self._heartbeat:
            self._heartbeat.abandon()
        if self._channel:
            self._channel.close()
        if self._spool:
            self._spool.close()
        self._stall_file.close()
        self._wakeup.close()

    # The reporter's own thread.

    def _hello(self) -> bytes:
        who = self.identity
        return pb.ReportRequest.hello(
            hello.common(who),
            pb.Hello.token(self.token),
            pb.Hello.rank(who.rank),
            pb.Hello.provisional(who.provisional),
            pb.Hello.parent_token(self._parent_token),
            pb.Hello.launcher(self._launcher),
            pb.Hello.launch_index(who.launch_index),
            pb.Hello.started_unix_ns(self._started_ns),
            pb.Hello.stall_after(self._own_stall_after),
        )

    def _introduction(self) -> list[bytes]:
        return [self._hello(), *self._groups.copy(), *self._errors, *self._section]

    def _open_spool(self) -> None:
        try:
            spool = Spool(self.token)
        except OSError:
            return  # tried again whenever the daemon answers
        self._spool = spool
        with contained:
            for request in self._introduction():
                spool.note(request)
            self._heartbeat = Heartbeat(spool)
            self._heartbeat.lend_descriptors(self._wakeup.fileno())

    @staticmethod
    def _beat(last: bool) -> None:
        for task in each_beat:
            with contained:
                task(last)

    def _note_last(self) -> None:
        """A fatal signal has come. An exception held up in cleanup would go with the process."""
        for error, where in in_flight():
            if self._spool and not describe.is_handled(error, without_source=True):
                before = time.time_ns() - _BEFORE_THE_SIGNAL_NS
                body = describe.exception(error, pb.ERROR_SOURCE_TRAPPED, where) + pb.Error.unix_ns(
                    before
                )
                self._spool.note(pb.ReportRequest.error(body))
        for request in self.sites.drain():
            if self._spool:
                self._spool.note(request)

    def _is_due(self, what: str, now: float, interval: float) -> bool:
        if now < self._due[what]:
            return False
        self._due[what] = now + interval
        return True

    def _connect(self) -> None:
        try:
            channel = Channel(startup.socket_path)
        except OSError:
            return
        if self._spool:
            self._spool.share()
        else:
            self._open_spool()
        self._outbox.clear()
        for request in self._introduction():
            channel.send(request)
        self._channel, self._had_daemon = channel, True
        self.reader.forget()
        for log in self.logs:
            log.forget()

    def _run(self) -> None:
        while self._deadline is None:
            now = time.monotonic()
            if self._heartbeat and self._heartbeat.asked.value:
                with contained:
                    self._note_last()
                self._heartbeat.asked.value = 0
            with contained:
                if not self._channel and self._is_due("connect", now, periods.RECONNECT):
                    self._connect()
                self._send(self.reader.collect())
                tick = periods.IDLE_TICK if self._still > 2 else self.reader.tick_seconds(now)
                if self._is_due("tick", now, tick) or self._urgent:
                    self._tick(now)
            failures = contained.failures
            with contained:
                self._exchange(self._due["tick"])
            if contained.failures > failures:
                threads.sleep(periods.RECONNECT)  # the job may have used up its descriptors
        self._finish(self._deadline)

    def _send(self, requests: list[bytes]) -> None:
        self._stall_file.add(requests)
        if channel := self._channel:
            while self._outbox:
                channel.send(self._outbox.popleft())
            for request in requests:
                channel.send(request)

    def _exchange(self, until: float) -> None:
        """Write what can be written, then wait for the daemon, a wake-up or `until`."""
        if not self._wakeup.ours:
            self._wakeup = descriptors.eventfd()
        channel = self._channel
        try:
            if channel:
                channel.write()
            answered, woken = wait(channel, self._wakeup.fileno(), until - time.monotonic())
            if woken:
                native.libc.eventfd_read(self._wakeup.fileno(), self._wakeups)
            if channel and answered:
                channel.read()
                if channel.takes_ring_dumps is not None:
                    self.reader.follow_daemon(channel.takes_ring_dumps)
                while channel.texts:
                    stderr.write(channel.texts.pop(0))
        except OSError:
            self._channel = None
            if channel:
                channel.close()

    def _tick(self, now: float) -> None:
        urgent, self._urgent = self._urgent, False
        moved = any([self.reader.observe(now), *(log.observe() for log in self.logs)])
        # A tick counts for a second at most, so that a suspended job does not wake up stalled.
        self._still = 0.0 if moved else self._still + min(now - self._ticked_at, 1.0)
        self._ticked_at = now
        if moved:
            self._due["tick"] = now + self.reader.tick_seconds(now)
        self._beat(last=False)
        with contained:
            if self._heartbeat:
                self._heartbeat.lend_descriptors(self._wakeup.fileno())
        if self._is_due("second", now, periods.ROUTINE):
            for task in self.each_second:
                with contained:
                    task()
        channel = self._channel
        told = _seconds(self._own_stall_after) or (channel.stall_after_seconds if channel else 0)
        self._stall_after = told or self._stall_after
        self._keep_stall(now, moved, known=bool(told) or self._had_daemon)
        if not self._stall_file.is_sampling and (
            not channel or channel.queued_bytes > _BACKLOG_BYTES
        ):
            return
        native.variable("fr_stall_ms").value = int(min(self._stall_after, 3600) * 500)
        if self._sent_section is not self._section:
            self._sent_section = self._section
            self._send(self._sent_section)
        still = self._still >= _STILL_SECONDS
        due = self._is_due("pulse", now, periods.PULSE) or (self._was_still and not still)
        pulse = [self._pulse()] if due else []
        records = [request for log in self.logs for request in log.drain()]
        # Records go before a pulse that says it is still, as a diagnosis may fall between the two.
        self._send(records + pulse if still else pulse + records)
        self.reader.request(now, self._stall_after, urgent)
        watched = still and self._still < self._stall_after + 2
        if still and not self._was_still:
            self._due["activity"] = 0.0
        self._was_still = still
        period = periods.STALLED_STACKS if watched else periods.IDLE_STACKS
        if self._is_due("activity", now, period if still else periods.STACK):
            communicating = bool(self._groups) and not self.identity.provisional
            self._send([self._observer.sample(self._still if still else 0.0, communicating)])
        if self._nccl and self._is_due("arrivals", now, periods.ROUTINE):
            self._send(self._nccl.probe.drain())
        if self._is_due("throws", now, periods.THROWS):
            self._send(self._throws())

    def _since_completion(self) -> float:
        typed = [log.stalls.since_completion for log in self.logs]
        return min([*self.reader.since_completion, *typed], default=0.0)

    def _stalled_seconds(self) -> float:
        return max(self._since_completion(), self._still)

    def _keep_stall(self, now: float, moved: bool, known: bool) -> None:
        """`known`: `_stall_after` is the daemon's or the job's, and not a guess."""
        half = self._stall_after / 2
        begin_after = half if known or self.reader.is_expensive else min(half, _KEPT_STALL_SECONDS)
        stalled = self._stalled_seconds() if self._spool else 0.0
        if self._stall_file.follow(now, stalled, moved, (begin_after, self._stall_after)):
            self.reader.request_full_dumps(now)
            self._sent_section = []
            for log in self.logs:
                log.forget()

    def _pulse(self) -> bytes:
        return pb.ReportRequest.pulse(
            pb.Pulse.still_seconds(self._still),
            self.reader.report(bool(self._nccl and self._nccl.probe.held)),
            pb.Pulse.recorder_off(self.reader.off),
            pb.Pulse.internal_errors(contained.failures),
            pb.Pulse.errors_hidden(self._errors_hidden),
            *(log.report_stalls() for log in self.logs),
            pb.Pulse.since_completion_seconds(self._since_completion()),
            self._nccl.probe.report(self._stalled_seconds()) if self._nccl else b"",
            pb.Pulse.blocking_wait(bool(self._nccl) and flight.blocking_wait()),
        )

    @staticmethod
    def _throws() -> list[bytes]:
        return [pb.ReportRequest.thrown(body) for body in throws.new()]

    def _finish(self, deadline: float) -> None:
        """Hand over the last records: to the daemon, and to the spool in case it does not last."""
        last: list[bytes] = []
        self._stall_file.close()
        with contained:
            if self._channel and not self._channel.is_open:
                self._channel = None
                self._connect()
            if any([self.reader.observe(time.monotonic()), *(log.observe() for log in self.logs)]):
                self._still = 0.0  # told before the records, as in a tick
                self._send([self._pulse()])
            self.reader.request_full_dumps(time.monotonic())
            while self.reader.in_flight and time.monotonic() < deadline - 0.4:
                self._exchange(deadline - 0.4)
                last += self.reader.collect()
            for log in self.logs:
                log.observe()
                last += log.drain()
        last += [*self._throws(), self._pulse(), self._goodbye]
        channel = self._channel
        if channel:
            self._send(last)
            channel.finish()
            while self._channel and time.monotonic() < deadline:
                self._exchange(deadline)
        with contained:
            if self._spool:
                self._leave_evidence(self._spool, last, bool(channel and channel.delivered))

    def _leave_evidence(self, spool: Spool, last: list[bytes], delivered: bool) -> None:
        failed = bool(self._errors or self._exit_code or exits.failing or spool.others_wrote())
        if not failed and self._stalled_seconds() < _KEPT_STALL_SECONDS:
            self._stall_file.delete()
        unwanted = not (failed or self._had_daemon)  # nobody is there to clean up
        if unwanted and self._exit_code is not None:
            spool.delete()
            return
        for log in self.logs if failed or not delivered else ():
            log.forget()
            last = [*log.drain(), *last]
        spool.keep_last(last)
        spool.await_status(self._left_ns, deletes=unwanted)
