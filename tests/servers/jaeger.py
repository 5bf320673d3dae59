"""A real Jaeger, fed through Zipkin, with every port on loopback."""

import json
import os
import socket
import subprocess
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass
from urllib.error import HTTPError
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

from tests.support import free_port, program, wait_for

# Jaeger listens on every interface for each of these that is left out.
TCP_FLAGS = (
    "admin.http.host-port",
    "collector.grpc-server.host-port",
    "collector.http-server.host-port",
    "collector.zipkin.host-port",
    "http-server.host-port",
    "query.grpc-server.host-port",
    "query.http-server.host-port",
)
UDP_FLAGS = (
    "processor.jaeger-binary.server-host-port",
    "processor.jaeger-compact.server-host-port",
    "processor.zipkin-compact.server-host-port",
)


@dataclass
class JaegerSpan:
    trace_id: str
    id: str
    parent: str  # empty for a root
    name: str
    start_us: int
    duration_us: int
    tags: dict  # Zipkin turns every value into text


class Jaeger:
    """`with Jaeger() as jaeger:` starts it and waits until it takes spans."""

    def __enter__(self):
        command = [program("jaeger-all-in-one")]
        ports = {flag: free_port() for flag in TCP_FLAGS + UDP_FLAGS}
        command += [f"--{flag}=127.0.0.1:{port}" for flag, port in ports.items()]
        self.url = f"http://127.0.0.1:{ports['query.http-server.host-port']}"
        self.zipkin_url = f"http://127.0.0.1:{ports['collector.zipkin.host-port']}/api/v2/spans"
        self.environment = {"OTEL_EXPORTER_ZIPKIN_ENDPOINT": self.zipkin_url}
        # Jaeger traces its own queries, to a fixed port unless it is told otherwise.
        quiet = {
            "PATH": os.environ["PATH"],
            "JAEGER_DISABLED": "true",
            "JAEGER_AGENT_HOST": "127.0.0.1",
            "JAEGER_AGENT_PORT": str(ports["processor.jaeger-compact.server-host-port"]),
        }
        with ExitStack() as stack:
            self._log = stack.enter_context(tempfile.TemporaryFile())
            self.process = stack.enter_context(
                subprocess.Popen(command, env=quiet, stdout=self._log, stderr=self._log)
            )
            stack.callback(self.process.kill)
            for flag in ("collector.zipkin.host-port", "query.http-server.host-port"):
                wait_for(lambda port=ports[flag]: self._listens(port), "Jaeger to start")
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def trace(self, trace_id):
        """The spans of one trace; none while Jaeger does not know it."""
        return [span for trace in self._get(f"/api/traces/{trace_id}") for span in trace]

    def traces(self, service="fr-agent", operation=None, tags=None, limit=1000):
        """The traces, each a list of spans, that have a span with this name and these tags."""
        query = {"service": service, "limit": limit, "start": 1, "end": 2**53}
        if operation:
            query["operation"] = operation
        if tags:
            query["tags"] = json.dumps({key: str(value) for key, value in tags.items()})
        return self._get(f"/api/traces?{urlencode(query)}")

    def _get(self, path):
        try:
            with build_opener(ProxyHandler({})).open(self.url + path, timeout=30) as response:
                traces = json.load(response)["data"] or []
        except HTTPError as error:
            if error.code != 404:
                raise
            return []
        return [[_span(span) for span in trace["spans"]] for trace in traces]

    def _listens(self, port):
        if self.process.poll() is not None:
            self._log.seek(0)
            raise AssertionError(f"Jaeger ended:\n{self._log.read().decode()[-2000:]}")
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0


def _span(span):
    return JaegerSpan(
        span["traceID"],
        span["spanID"],
        next((reference["spanID"] for reference in span["references"]), ""),
        span["operationName"],
        span["startTime"],
        span["duration"],
        {tag["key"]: tag["value"] for tag in span["tags"]},
    )
