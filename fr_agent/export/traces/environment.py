"""What the standard OTEL_* variables ask for. Reading them does not import the SDK."""

import logging
import math
from collections.abc import Mapping
from typing import Literal
from urllib.parse import urlsplit

from fr_agent.errors import ConfigError

Transport = Literal["grpc", "http/protobuf", "zipkin"]
_ZIPKIN_ENDPOINT = "OTEL_EXPORTER_ZIPKIN_ENDPOINT"
_EXPORTERS = ("otlp", "zipkin", "zipkin_json", "none")
_MILLISECONDS_FROM = 100
_TIMEOUT_SECONDS, _LONGEST_SECONDS = 10.0, 60.0

log = logging.getLogger(__name__)


def _exporter(listed: str) -> str:
    """The first that we have. As the specification asks, the rest are only logged."""
    names = [name for part in listed.lower().split(",") if (name := part.strip())]
    chosen = next((name for name in names if name in _EXPORTERS), "none" if names else "")
    if ignored := [name for name in names if name != chosen]:
        log.warning("OTEL_TRACES_EXPORTER: %s is ignored. Use otlp, zipkin or none.", ignored)
    return chosen


def otlp_timeout_seconds(environ: Mapping[str, str]) -> float:
    """The specification counts it in milliseconds, and Python's SDK in seconds."""
    given = {name: value for name, value in environ.items() if value.strip()}
    value = float(given.get(_otlp_variable(given, "TIMEOUT"), _TIMEOUT_SECONDS))
    return min(value / 1000 if value >= _MILLISECONDS_FROM else value, _LONGEST_SECONDS)


def requested_transport(environ: Mapping[str, str]) -> Transport | None:
    """How spans are to be sent, if at all."""
    given = {name: value.strip() for name, value in environ.items() if value.strip()}
    if given.get("OTEL_SDK_DISABLED", "").lower() == "true":
        return None
    exporter = _exporter(given.get("OTEL_TRACES_EXPORTER", ""))
    endpoint = _otlp_variable(given, "ENDPOINT")
    if not exporter:
        exporter = "otlp" if endpoint else "zipkin" if _ZIPKIN_ENDPOINT in given else "none"
    if exporter == "none":
        return None
    if exporter in ("zipkin", "zipkin_json"):
        _check_endpoint(given, _ZIPKIN_ENDPOINT, "http://localhost:9411/api/v2/spans")
        _check_timeout(given, "OTEL_EXPORTER_ZIPKIN_TIMEOUT")
        return "zipkin"
    _check_timeout(given, _otlp_variable(given, "TIMEOUT"))
    variable = _otlp_variable(given, "PROTOCOL")
    looks_like_http = given.get(endpoint, "").rstrip("/").endswith((":4318", "/v1/traces"))
    protocol = given.get(variable, "http/protobuf" if looks_like_http else "grpc").lower()
    if protocol == "http/protobuf":
        _check_endpoint(given, endpoint, "http://localhost:4318")
        return "http/protobuf"
    if protocol != "grpc":
        raise ConfigError(f"{variable} is {given[variable]!r}", "Set it to grpc or http/protobuf.")
    if "://" in given.get(endpoint, "") and not given[endpoint].startswith(("unix:", "dns:")):
        _check_endpoint(given, endpoint, "http://localhost:4317")
    return "grpc"


def _otlp_variable(given: dict[str, str], suffix: str) -> str:
    names = (f"OTEL_EXPORTER_OTLP_TRACES_{suffix}", f"OTEL_EXPORTER_OTLP_{suffix}")
    return next((name for name in names if name in given), "")


def _check_endpoint(given: dict[str, str], variable: str, example: str) -> None:
    if variable not in given:
        return
    try:
        url = urlsplit(given[variable])
        usable = url.scheme in ("http", "https") and url.hostname and url.port != 0
    except ValueError:
        usable = False
    if not usable:
        # The value is left out of the message: a URL may hold a password.
        raise ConfigError(f"{variable} is not an http or https URL", f"Write it like {example}.")


def _check_timeout(given: dict[str, str], variable: str) -> None:
    try:
        usable = 0 < float(given.get(variable, 1)) < math.inf
    except ValueError:
        usable = False
    if not usable:
        raise ConfigError(f"{variable} is {given[variable]!r}", "Give seconds, without a unit.")
