"""Learns where a rank has stood idle before, and gone on by itself."""

from fr_agent.diagnose.state.stacks import user_frame
from fr_agent.diagnose.thresholds import LEARNED_FROM_SECONDS
from fr_agent.model import Frame

MAX_PLACES = 256
Place = tuple[str, int]


def _place(stack: tuple[Frame, ...]) -> Place | None:
    frame = user_frame(stack)
    return (frame.file, frame.line) if frame else None


class Pauses:
    def __init__(self) -> None:
        self._ended: dict[Place, float] = {}  # the longest at each place
        self._current: set[Place] = set()
        self._seconds = 0.0

    def observe(self, stack: tuple[Frame, ...], idle_seconds: float) -> None:
        self._seconds = max(self._seconds, idle_seconds)
        if idle_seconds and len(self._current) < MAX_PLACES and (place := _place(stack)):
            self._current.add(place)

    def end(self) -> None:
        for place in self._current if self._seconds >= LEARNED_FROM_SECONDS else ():
            self._ended[place] = max(self._ended.pop(place, 0.0), self._seconds)
        for place in list(self._ended)[:-MAX_PLACES]:
            del self._ended[place]
        self._current, self._seconds = set(), 0.0

    def longest_at(self, stack: tuple[Frame, ...]) -> float:
        place = _place(stack) if self._ended else None
        return self._ended.get(place, 0.0) if place else 0.0
