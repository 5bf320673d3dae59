"""Whether a rank that issues nothing is visibly working."""

from collections import deque
from itertools import pairwise
from typing import NamedTuple

from fr_agent.diagnose.thresholds import CPU_SHARE, IO_BYTES_PER_SECOND
from fr_agent.model import Frame


class _Sample(NamedTuple):
    at: float
    cpu_seconds: float
    io_bytes: int
    stack: int


class Work(NamedTuple):
    """As `Rank.working` and `Rank.exerting`."""

    text: str = ""
    exerting: bool = False


class Usage:
    """Samples taken since the rank's last operation."""

    def __init__(self, cpu_share: float = CPU_SHARE) -> None:
        self._cpu_share = cpu_share
        self._samples: deque[_Sample] = deque(maxlen=1024)

    def clear(self) -> None:
        self._samples.clear()

    def add(self, at: float, cpu_seconds: float, io_bytes: int, stack: tuple[Frame, ...]) -> None:
        self._samples.append(_Sample(at, cpu_seconds, io_bytes, hash(stack)))

    def work(self, window_seconds: float) -> Work:
        """What shows work in the last `window_seconds` of samples, or nothing."""
        samples = list(self._samples)
        recent = [s for s in samples if s.at >= samples[-1].at - window_seconds]
        samples = recent if len(recent) >= 2 else samples[-2:]
        if len(samples) < 2:
            return Work()
        # Sums of rises, since the totals drop when a child exits.
        steps = list(pairwise(samples))
        seconds = max(samples[-1].at - samples[0].at, 0.1)
        cpu = sum(max(b.cpu_seconds - a.cpu_seconds, 0) for a, b in steps) / seconds
        if cpu >= self._cpu_share:
            return Work(f"it uses {cpu:.0%} of a core", True)
        if sum(max(b.io_bytes - a.io_bytes, 0) for a, b in steps) / seconds >= IO_BYTES_PER_SECOND:
            return Work("it reads or writes data", True)
        stacks = [sample.stack for sample in samples]
        # A polling loop is now and then caught on its other line. That is not movement.
        usual = max(set(stacks), key=stacks.count)
        blips = len(stacks) > 3 and stacks.count(usual) >= len(stacks) - 1 and stacks[0] == usual
        return Work("its stack moves" if len(set(stacks)) > 1 and not blips else "")
