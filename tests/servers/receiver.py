"""A webhook's receiver on loopback."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Receiver(ThreadingHTTPServer):
    """Answers with the `statuses` in turn, and then with 200. Clear `answering` to make it hang."""

    def __init__(self, *statuses):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.statuses, self.tries, self.bodies = list(statuses), 0, []
        self.answering = threading.Event()
        self.answering.set()
        self.url = f"http://127.0.0.1:{self.server_port}/s3cret"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.answering.set()
        self.shutdown()
        self.server_close()

    @property
    def events(self):
        return [body["event"] for body in self.bodies]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        server.tries += 1
        server.answering.wait()
        status = server.statuses.pop(0) if server.statuses else 200
        server.bodies += [json.loads(body)] * (status == 200)
        self.send_response(status)
        self.end_headers()

    def log_message(self, *_):
        pass
