"""This process's life as a rank: its start, its uncaught exceptions, its forks and its exit."""

from __future__ import annotations

import atexit
import os
import sys
import threading

from fr_agent.hook import (
    collector,
    describe,
    exits,
    filesystem,
    frames,
    identity,
    native,
    pb,
    spool,
    startup,
    threads,
    throws,
)
from fr_agent.hook.builtin import posix, thread
from fr_agent.hook.guard import contained, wrap
from fr_agent.hook.reporter import MAX_ERRORS, Reporter

RESERVED_NAMES = {"setup", "comm_split", "p2p", "gloo", "nccl", "nccl2"}

current: Reporter | None = None
_lock = thread.RLock()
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
        collector.guard()
        throws.intercept()
        filesystem.start()
        current = Reporter(who)
        current.each_second.append(_find_unreported)
        os.environ[identity.PARENT] = f"{current.token} {posix.getpid()} {identity.claim()}"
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
            text, where = (
                "this and any later errors of the child are hidden",
                f"pid {posix.getpid()}",
            )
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
            describe.exception(
                error, pb.ERROR_SOURCE_CHILD, f"{child} (pid {posix.getpid()})".strip()
            )
        )


def _find_unreported() -> None:
    """Catch up on an exception that went to a hook which replaced ours and did not chain."""
    error = getattr(sys, "last_value", None)
    if isinstance(error, BaseException) and getattr(threading, "_SHUTTING_DOWN", False):
        traceback = error.__traceback__
        # Test runners and shells also leave one there, but theirs did not unwind the whole stack.
        if traceback and traceback.tb_frame.f_back is None:
            report_uncaught(error)


def catch_exceptions() -> None:
    global _hooked
    if _hooked:
        return
    _hooked = True

    def excepthook(_kind: object, error: BaseException, _traceback: object) -> None:
        report_uncaught(error)

    def thread_excepthook(arguments: threading.ExceptHookArgs) -> None:
        error, name = arguments.exc_value, arguments.thread.name if arguments.thread else ""
        if error is not None and not isinstance(error, SystemExit):
            where = f"thread {name}" if current else f"thread {name} of pid {posix.getpid()}"
            report(describe.exception(error, pb.ERROR_SOURCE_THREAD, where))

    def unraisablehook(arguments: sys.UnraisableHookArgs) -> None:
        error, bare_thread = arguments.exc_value, "thread started" in (arguments.err_msg or "")
        if error is not None and bare_thread:
            report(describe.exception(error, pb.ERROR_SOURCE_THREAD, "an unnamed thread"))

    wrap(sys, "excepthook", excepthook)
    wrap(threading, "excepthook", thread_excepthook)
    wrap(sys, "unraisablehook", unraisablehook)
    exits.watch(_report_exit)
    atexit.register(end)
    posix.register_at_fork(after_in_child=_forked)


def end(exit_code: int | None = None) -> None:
    if current:
        with contained:
            _find_unreported()
        with contained:
            current.close(exit_code)


def _forked() -> None:
    global current, _lock
    inherited, current, _lock = current, None, thread.RLock()
    threads.own.clear()
    with contained:
        native.library.fr_forget()
        frames.find_main()
        filesystem.forget()
        if inherited:
            inherited.abandon()
