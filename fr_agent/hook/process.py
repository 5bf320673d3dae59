"""This process's life as a rank: its start, its uncaught exceptions, its forks and its exit."""

from __future__ import annotations

import atexit
import os
import sys
import threading
from types import TracebackType

from fr_agent.hook import describe, exits, identity, native, pb, spool, startup, threads
from fr_agent.hook.guard import contained
from fr_agent.hook.reporter import MAX_ERRORS, Reporter

RESERVED_NAMES = {"setup", "comm_split", "p2p", "gloo", "nccl", "nccl2"}

current: Reporter | None = None
_lock = threading.RLock()
_hooked = False
_reported = 0  # the id of the main thread's last uncaught exception
_exited_on: object = None
_child_errors = 0


def begin(who: identity.Identity) -> Reporter:
    """Start reporting as `who`, or tell the daemon that this is who the process now is."""
    global current
    with _lock:
        if current:
            current.identify(who)
            return current
        current = Reporter(who)
        current.each_second.append(_find_unreported)
        os.environ[identity.PARENT] = f"{current.token} {os.getpid()} {identity.claim()}"
        catch_exceptions()
        if sections := sys.modules.get("fr_agent.hook.sections"):
            sections.tell()
        return current


def confirm(rank: int, world_size: int, address: str = "") -> Reporter:
    """The process has begun to communicate as `rank`."""
    with _lock:
        known = current.identity if current else None
        return begin(identity.confirmed(known, rank, world_size, address))


def join(rank: int, world_size: int) -> Reporter | None:
    """As `confirm`, for libraries other than PyTorch. PyTorch's identity overrides theirs."""
    if os.environ.get("FR_AGENT_SOCKET"):
        startup.install(None)
    if current and not current.identity.provisional:
        return current
    return confirm(rank, world_size) if startup.socket_path else None


def report(error: bytes, fatal: bool = False) -> None:
    """Send an Error: as this rank's own or, from a rank's child, through the rank's journal."""
    global _child_errors
    if current:
        current.add_error(error, fatal)
    elif (token := identity.parent()[0]) and _child_errors < MAX_ERRORS:
        _child_errors += 1
        if _child_errors == MAX_ERRORS:
            text, where = "this and any later errors of the child are hidden", f"pid {os.getpid()}"
            error = describe.failure("TooManyErrors", text, pb.ERROR_SOURCE_CHILD, where, ())
        spool.append(spool.path(token, "journal"), pb.ReportRequest.error(error))


def _report_devices(error: BaseException) -> bool:
    """JAX's failed checks were sent as warnings, since the job might have caught them."""
    devices = vars(error).get("_fr_agent_devices", ())
    for body in devices:
        report(body + pb.Error.source(pb.ERROR_SOURCE_DEVICE))
    return bool(devices)


def _report_exit(error: Exception) -> None:
    """The job exits from this exception's handler."""
    global _exited_on
    if current and _exited_on != (id(error), type(error)):
        _exited_on = id(error), type(error)
        if not _report_devices(error):
            report(describe.exception(error, pb.ERROR_SOURCE_TRAPPED), fatal=True)


def report_uncaught(error: BaseException, child: str = "") -> None:
    """Report the exception that ends this process."""
    global _reported
    if id(error) == _reported:
        return
    _reported = id(error)
    if _report_devices(error):
        return
    if current:
        report(describe.exception(error, pb.ERROR_SOURCE_MAIN), fatal=True)
    else:
        report(
            describe.exception(error, pb.ERROR_SOURCE_CHILD, f"{child} (pid {os.getpid()})".strip())
        )


def _find_unreported() -> None:
    """Catch up on an exception that went to a hook which replaced ours and did not chain."""
    error = getattr(sys, "last_value", None)
    if isinstance(error, BaseException) and not threading.main_thread().is_alive():
        traceback = error.__traceback__
        # Test runners and shells also leave one there, but theirs did not unwind the whole stack.
        if traceback and traceback.tb_frame.f_back is None:
            report_uncaught(error)


def catch_exceptions() -> None:
    global _hooked
    if _hooked:
        return
    _hooked = True
    previous, previous_for_threads = sys.excepthook, threading.excepthook
    previous_for_the_rest = sys.unraisablehook

    def excepthook(
        kind: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        with contained:
            report_uncaught(error)
        previous(kind, error, traceback)

    def thread_excepthook(arguments: threading.ExceptHookArgs) -> None:
        with contained:
            error, name = arguments.exc_value, arguments.thread.name if arguments.thread else ""
            if error is not None and not isinstance(error, SystemExit):
                where = f"thread {name}" if current else f"thread {name} of pid {os.getpid()}"
                report(describe.exception(error, pb.ERROR_SOURCE_THREAD, where))
        previous_for_threads(arguments)

    def unraisablehook(arguments: sys.UnraisableHookArgs) -> None:
        with contained:
            error, bare_thread = arguments.exc_value, "thread started" in (arguments.err_msg or "")
            if error is not None and bare_thread:
                report(describe.exception(error, pb.ERROR_SOURCE_THREAD, "an unnamed thread"))
        previous_for_the_rest(arguments)

    sys.excepthook, threading.excepthook = excepthook, thread_excepthook
    sys.unraisablehook = unraisablehook
    exits.watch(_report_exit)
    atexit.register(end)
    os.register_at_fork(after_in_child=_forked)


def end(exit_code: int | None = None) -> None:
    if current:
        with contained:
            _find_unreported()
        with contained:
            current.close(exit_code)


def _forked() -> None:
    global current, _lock
    inherited, current, _lock = current, None, threading.RLock()
    threads.own.clear()
    with contained:
        if native.library:
            native.library.fr_forget()
        if inherited:
            inherited.abandon()
