"""The daemon's handle on one sampler process."""

import logging
import os
import select
import subprocess
import sys
from collections.abc import Mapping

import msgspec

from fr_agent.gpu.messages import Message, Plan
from fr_agent.text import printable

log = logging.getLogger(__name__)

MAX_LINE_BYTES = 1 << 16

_decoder: msgspec.json.Decoder[Message] = msgspec.json.Decoder(Message)


class Child:
    def __init__(self, plan: Plan, environment: Mapping[str, str]) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-m", "fr_agent.gpu.sampler", msgspec.json.encode(plan).decode()],
            stdin=subprocess.PIPE,  # never written: it closes when the daemon dies
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,  # an unkillable child must not hold the user's pipes open
            env=environment,
            cwd="/",  # -m puts the working directory, the user's project, on the import path
            start_new_session=True,  # Ctrl-C is for the job
        )
        assert self._process.stdout
        self._output = self._process.stdout.fileno()
        self._poller = select.poll()
        self._poller.register(self._output, select.POLLIN)
        self._partial = b""
        self.last_words = ""

    def read(self, timeout_seconds: float) -> list[Message] | None:
        """The messages that have arrived, or None once the process has ended."""
        if not self._poller.poll(timeout_seconds * 1000):
            return []
        data = os.read(self._output, MAX_LINE_BYTES)
        if not data:
            return None
        *lines, partial = (self._partial + data).split(b"\n")
        self._partial = partial[-MAX_LINE_BYTES:]
        messages = []
        for line in filter(None, lines):
            try:
                messages.append(_decoder.decode(line))
            except (msgspec.DecodeError, UnicodeError):
                self.last_words = printable(line[:200].decode(errors="replace"))
                log.debug("the GPU sampler printed: %s", self.last_words)
        return messages

    def kill(self, wait_seconds: float) -> None:
        """A process that is stuck in the driver survives this."""
        self._process.kill()
        for pipe in (self._process.stdin, self._process.stdout):
            assert pipe
            pipe.close()
        try:
            self._process.wait(wait_seconds)
        except subprocess.TimeoutExpired:
            log.warning("the GPU sampler (pid %d) cannot be killed", self._process.pid)

    def exit_code(self) -> int | None:
        return self._process.poll()
