"""A finished span as plain data, so that ingestion threads never pay for the SDK."""

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

from fr_agent.model import Frame

Value = str | int | float | bool
# In the order in which they are sent.
Priority = Literal["incident", "notable", "routine"]
MAX_TEXT = 16_384


class Span(Struct, gc=False):
    trace_id: str
    id: str
    parent: str  # empty for the root
    name: str
    start_ns: int
    end_ns: int
    attributes: dict[str, Value]  # empty strings are left out
    error: str = ""


def clip(text: str, limit: int = MAX_TEXT) -> str:
    return text if len(text) <= limit else text[: limit - 1] + "…"


def stack_text(frames: Iterable[Frame]) -> str:
    return clip("\n".join(f"{frame.function} ({frame.file}:{frame.line})" for frame in frames))
