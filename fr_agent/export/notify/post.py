"""Posts JSON to a URL that may be a secret."""

import logging
import threading
from urllib.parse import urlsplit

TRIES = 6
_TIMEOUT_SECONDS = 5.0
_LAST_TIMEOUT_SECONDS = 1.5  # while the daemon stops
_LONGEST_PAUSE_SECONDS = 30.0

log = logging.getLogger(__name__)


def _post_once(url: str, body: bytes, timeout: float) -> tuple[str, float | None]:
    """The problem, if any, and the least pause before another try, if one could help."""
    import requests  # only a daemon that notifies pays for it

    headers = {"Content-Type": "application/json"}
    try:
        with requests.post(
            url, body, headers=headers, timeout=timeout, allow_redirects=False, stream=True
        ) as answer:
            status, asked = answer.status_code, answer.headers.get("Retry-After", "")
    except (requests.RequestException, ValueError) as error:
        return type(error).__name__, 0.0  # its text holds the URL
    pause = float(asked) if asked.isdecimal() else 0.0
    passing = status in (408, 429) or status >= 500
    return "" if status < 300 else f"status {status}", pause if passing else None


def post(url: str, body: bytes, stopping: threading.Event, tries: int = TRIES) -> bool:
    for attempt in range(tries):
        timeout = _LAST_TIMEOUT_SECONDS if stopping.is_set() else _TIMEOUT_SECONDS
        problem, pause = _post_once(url, body, timeout)
        if not problem:
            return True
        if pause is None or attempt + 1 == tries or stopping.is_set():
            break
        stopping.wait(min(max(pause, 2**attempt), _LONGEST_PAUSE_SECONDS))
    log.warning("cannot notify %s: %s", urlsplit(url).netloc.rpartition("@")[2], problem)
    return False
