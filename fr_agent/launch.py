"""Runs a command under a daemon of its own. The command's fate never depends on the daemon's."""

import os
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from fr_agent.errors import AgentError

HOOK_PATH = Path(__file__).resolve().parent / "hook" / "site"
ABORTED = 124
_FORWARDED = {
    signal.SIGTERM,
    signal.SIGINT,
    signal.SIGHUP,
    signal.SIGQUIT,
    signal.SIGUSR1,
    signal.SIGUSR2,
}
_SI_KERNEL = 0x80
_GRACE_SECONDS = 3.0


class CannotRun(AgentError):
    def __init__(self, program: str, error: OSError) -> None:
        super().__init__(f"cannot run {program}: {error.strerror}", "Check the command after `--`.")
        self.exit_code = 127 if isinstance(error, FileNotFoundError) else 126


def hooked_environment(socket: str) -> dict[str, str]:
    path = os.pathsep.join(filter(None, [str(HOOK_PATH), os.environ.get("PYTHONPATH")]))
    return {**os.environ, "FR_AGENT_SOCKET": os.path.abspath(socket), "PYTHONPATH": path}


class Child:
    """Make it before any thread exists, since it blocks the signals that it passes on."""

    def __init__(self) -> None:
        # An inherited "ignore" would have the kernel discard the child's exit status.
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, {*_FORWARDED, signal.SIGCHLD})
        self._pid = 0

    def start(self, command: Sequence[str], environment: dict[str, str]) -> None:
        try:
            self._pid = os.posix_spawnp(
                command[0],
                list(command),
                environment,
                setsigmask=self._mask,
                setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),  # which Python ignores
            )
        except OSError as error:
            raise CannotRun(command[0], error) from error

    def wait(self, give_up: Callable[[], bool]) -> int | None:
        """Its exit code as a shell gives it, or None once `give_up` says so."""
        while not give_up():
            received = signal.sigtimedwait({*_FORWARDED, signal.SIGCHLD}, 0.1)
            # A terminal signals the whole foreground group, so the child has had its Ctrl-C.
            typed = (
                received and received.si_code == _SI_KERNEL and received.si_signo != signal.SIGHUP
            )
            if received and received.si_signo != signal.SIGCHLD and not typed:
                os.kill(self._pid, received.si_signo)
            pid, status = os.waitpid(self._pid, os.WNOHANG)
            if pid:
                code = os.waitstatus_to_exitcode(status)
                return code if code >= 0 else 128 - code
        return None

    def end(self, rank_pids: Sequence[int]) -> None:
        """End the command and all below it. `rank_pids` are ranks that may have left its tree."""
        roots = [psutil.Process(self._pid)]
        for pid in rank_pids:
            with suppress(psutil.Error):
                roots.append(psutil.Process(pid))
        tree: set[psutil.Process] = set(roots)
        for signals, seconds in (
            ((signal.SIGTERM, signal.SIGCONT), _GRACE_SECONDS),
            ((signal.SIGKILL,), 10.0),
        ):
            for process in list(tree):
                with suppress(psutil.Error):
                    tree.update(process.children(recursive=True))
            for number in signals:
                for process in tree:
                    with suppress(psutil.Error):
                        process.send_signal(number)
            deadline = time.monotonic() + seconds
            while any(map(_lives, tree)) and time.monotonic() < deadline:
                time.sleep(0.05)
        os.waitpid(self._pid, os.WNOHANG)


def _lives(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
