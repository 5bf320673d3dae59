"""The daemon's log, as text or as one JSON object a line."""

import logging
import sys

import msgspec

from fr_agent.text import printable


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {"time": record.created, "level": record.levelname.lower(), "logger": record.name}
        entry["message"] = printable(record.getMessage())
        if record.exc_info:
            entry["exception"] = printable(self.formatException(record.exc_info))
        return msgspec.json.encode(entry | getattr(record, "fields", {})).decode()


class _Text(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


def configure(form: str, level: str, prefix: str = "%(asctime)s %(levelname)s") -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Json() if form == "json" else _Text(f"{prefix} %(message)s"))
    logging.basicConfig(level=level.upper(), handlers=[handler], force=True)
    logging.getLogger("urllib3").setLevel("CRITICAL")  # it logs URLs, which may be secret
    # The SDK logs every retry. Our own warning about lost spans is rare.
    logging.getLogger("opentelemetry.exporter").setLevel(
        "DEBUG" if level == "debug" else "CRITICAL"
    )
