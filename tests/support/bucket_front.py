"""A loopback proxy in front of an S3 server, which simulates that server's failures."""

import http.client
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

_FULL = b"<Error><Code>XMinioStorageFull</Code><Message>Storage backend has reached its minimum</Message></Error>"
_TOO_SOON = b"<Error><Code>TooManyRequests</Code><Message>Too many writes to one object</Message></Error>"


class BucketFront:
    """`full` refuses writes. A request for which `lose_answer` is true is carried out, but gets a 500.

    A write that comes less than `seconds_between_writes` after the last one to its key gets a 429, as from R2.
    """

    def __init__(self, endpoint):
        self.full = False
        self.seconds_between_writes, self.throttled = 0, 0
        self._written, self._lock = {}, threading.Lock()
        self.lose_answer = lambda method, path, body: False
        front, upstream = self, urlsplit(endpoint)

        class Handler(BaseHTTPRequestHandler):
            def relay(self):
                body = self.rfile.read(int(self.headers.get("content-length", 0)))
                if front.full and self.command == "PUT":
                    return self.answer(507, [], _FULL)
                if self.command in ("PUT", "DELETE") and front.is_throttled(self.path):
                    return self.answer(429, [], _TOO_SOON)
                connection = http.client.HTTPConnection(upstream.hostname, upstream.port)
                connection.request(self.command, self.path, body, dict(self.headers))
                response = connection.getresponse()
                content = response.read()
                connection.close()
                if front.lose_answer(self.command, self.path, body):
                    return self.answer(500, [], b"")
                return self.answer(response.status, response.getheaders(), content)

            def answer(self, status, headers, content):
                self.send_response(status)
                for name, value in headers:
                    if name.lower() not in ("transfer-encoding", "date", "server"):
                        self.send_header(name, value)
                self.end_headers()
                self.wfile.write(content)

            do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay  # noqa: N815

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self._server.socket.listen(128)
        self.endpoint = f"http://127.0.0.1:{self._server.server_port}"

    def is_throttled(self, key):
        with self._lock:
            if key in self._written and time.monotonic() - self._written[key] < self.seconds_between_writes:
                self.throttled += 1
                return True
            self._written[key] = time.monotonic()
            return False

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()
