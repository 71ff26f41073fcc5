"""A loopback proxy before a bucket's server, which can play a worse one."""

import http.client
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

_FULL = b"<Error><Code>XMinioStorageFull</Code><Message>Storage backend has reached its minimum</Message></Error>"


class BucketFront:
    """`full` refuses writes. A request for which `lose_answer` is true is carried out, but gets a 500."""

    def __init__(self, endpoint):
        self.full = False
        self.lose_answer = lambda method, path, body: False
        front, behind = self, urlsplit(endpoint)

        class Handler(BaseHTTPRequestHandler):
            def relay(self):
                body = self.rfile.read(int(self.headers.get("content-length", 0)))
                if front.full and self.command == "PUT":
                    return self.answer(507, [], _FULL)
                connection = http.client.HTTPConnection(behind.hostname, behind.port)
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

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()
