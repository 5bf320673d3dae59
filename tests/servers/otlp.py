"""An OTLP receiver on loopback, over gRPC or HTTP, built on the official protos."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as service
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service_grpc


@dataclass
class OtlpSpan:
    trace_id: str
    id: str
    parent: str  # empty for a root
    name: str
    start_ns: int
    end_ns: int
    attributes: dict
    events: dict  # attributes by event name
    error: str
    resource: dict


class OtlpReceiver:
    """`with OtlpReceiver("grpc") as receiver:`, or "http/protobuf".

    Clear `answering` to leave requests hanging, and set `refusing` to reject them.
    """

    def __init__(self, protocol="grpc"):
        self.protocol = protocol
        self.spans = []
        self.headers = []  # one dictionary for each request, accepted or not
        self.answering = threading.Event()
        self.answering.set()
        self.refusing = False
        self.rejected = 0  # spans of each request

    def __enter__(self):
        port = self._serve_grpc() if self.protocol == "grpc" else self._serve_http()
        self.environment = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{port}",
            "OTEL_EXPORTER_OTLP_PROTOCOL": self.protocol,
        }
        return self

    def __exit__(self, *_):
        self.answering.set()
        if self.protocol == "grpc":
            self._server.stop(None).wait()
        else:
            self._server.shutdown()
            self._server.server_close()

    def trace(self, trace_id):
        return [span for span in self.spans if span.trace_id == trace_id]

    def traces(self):
        """Every trace's spans, by trace id."""
        traces = {}
        for span in list(self.spans):
            traces.setdefault(span.trace_id, []).append(span)
        return traces

    def _accept(self, request, headers):
        refusing = self.refusing
        self.headers.append({name.lower(): value for name, value in headers})
        self.answering.wait()
        if not refusing:
            self.spans += [
                _span(span, batch.resource)
                for batch in request.resource_spans
                for scope in batch.scope_spans
                for span in scope.spans
            ]
        return not refusing

    def _answer(self):
        return service.ExportTraceServiceResponse(partial_success={"rejected_spans": self.rejected})

    def _serve_grpc(self):
        accept, answer = self._accept, self._answer

        class Servicer(service_grpc.TraceServiceServicer):
            def Export(self, request, context):
                if not accept(request, context.invocation_metadata()):
                    context.abort(grpc.StatusCode.PERMISSION_DENIED, "not today")
                return answer()

        self._server = grpc.server(ThreadPoolExecutor(4))
        service_grpc.add_TraceServiceServicer_to_server(Servicer(), self._server)
        port = self._server.add_insecure_port("127.0.0.1:0")
        self._server.start()
        return port

    def _serve_http(self):
        accept, answer = self._accept, self._answer

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                if self.path == "/v1/traces":
                    request = service.ExportTraceServiceRequest.FromString(body)
                    self.send_response(200 if accept(request, self.headers.items()) else 403)
                else:
                    self.send_response(404)
                self.send_header("Content-Type", "application/x-protobuf")
                self.send_header("Content-Length", str(answer().ByteSize()))
                self.end_headers()
                self.wfile.write(answer().SerializeToString())

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self._server.server_port


def _attributes(pairs):
    return {pair.key: getattr(pair.value, pair.value.WhichOneof("value")) for pair in pairs}


def _span(span, resource):
    return OtlpSpan(
        span.trace_id.hex(),
        span.span_id.hex(),
        span.parent_span_id.hex(),
        span.name,
        span.start_time_unix_nano,
        span.end_time_unix_nano,
        _attributes(span.attributes),
        {event.name: _attributes(event.attributes) for event in span.events},
        span.status.message if span.status.code == span.status.STATUS_CODE_ERROR else "",
        _attributes(resource.attributes),
    )
