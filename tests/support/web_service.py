"""A web service on loopback that records its requests and answers as a test says."""

import json
import threading
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Received:
    method: str
    target: str
    headers: dict
    """The names are in lower case."""
    body: bytes


def reply(body=b"", status=200, **headers):
    """`body` is bytes, an iterator of bytes, or data for JSON. Underscores in a header's name are dashes."""
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    if isinstance(body, dict | list):
        body, headers = json.dumps(body).encode(), {"content-type": "application/json"} | headers
    return status, headers, body


class WebService:
    def __init__(self):
        self.requests = []
        self.respond = lambda request: reply({"ok": True})
        """A function that returns the `reply` to a request, or None to hang up."""
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.service = self
        self.origin = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self._server.shutdown()
        self._server.server_close()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def _answer(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        request = Received(self.command, self.path, {name.lower(): v for name, v in self.headers.items()}, body)
        self.server.service.requests.append(request)
        if (answer := self.server.service.respond(request)) is None:
            return
        status, headers, body = answer
        with suppress(OSError):
            self.send_response(status)
            for name, value in (({"content-length": len(body)} if isinstance(body, bytes) else {}) | headers).items():
                self.send_header(name, value)
            self.end_headers()
            for piece in [body] if isinstance(body, bytes) else body:
                self.wfile.write(piece)

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = _answer  # noqa: N815
