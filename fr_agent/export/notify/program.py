"""--on-finding."""

import logging
import os
import shutil
import signal
import tempfile

import psutil

from fr_agent.context import Context
from fr_agent.errors import ConfigError
from fr_agent.export.notify.failures import Notifier

TIMEOUT_SECONDS = 30.0

log = logging.getLogger(__name__)


class Program(Notifier):
    """It is run once for each event, since it may not be safe to repeat."""

    name = "on_finding"

    def __init__(self, context: Context, path: str) -> None:
        super().__init__(context)
        self._path = path

    def _start(self, body: bytes) -> int:
        environment = {k: v for k, v in os.environ.items() if k != "FR_AGENT_SOCKET"}
        with tempfile.TemporaryFile(buffering=0) as file:
            file.write(body)
            file.seek(0)
            return os.posix_spawn(
                self._path,
                [self._path],
                environment,
                file_actions=[(os.POSIX_SPAWN_DUP2, file.fileno(), 0), (os.POSIX_SPAWN_DUP2, 2, 1)],
                setpgroup=0,
                setsigmask=(),  # the daemon blocks those that it waits for
                setsigdef=(signal.SIGPIPE,),
            )

    def send(self, event: str, body: bytes) -> bool:
        stopping = self.stopping.is_set()
        try:
            process = psutil.Process(self._start(body))
            code = process.wait(self.drain_seconds if stopping else TIMEOUT_SECONDS)
            problem = f"it exited with {int(code)}" if code else ""
        except OSError as error:
            problem = str(error.strerror)
        except psutil.TimeoutExpired:
            if stopping:  # it may finish without us
                return True
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            problem = f"it was killed after {TIMEOUT_SECONDS:.0f} s"
        if problem:
            log.warning("--on-finding %s failed: %s", self._path, problem)
        return not problem


def program(context: Context) -> Program | None:
    if not (name := context.settings.on_finding):
        return None
    if not (path := shutil.which(name)):
        advice = "Give one executable file, without arguments."
        raise ConfigError(f"--on-finding is {name!r}, which is not a program", advice)
    return Program(context, os.path.abspath(path))
