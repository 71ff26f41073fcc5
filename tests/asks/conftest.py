import asyncio
import email
import email.policy
import queue
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from aiosmtpd.smtp import SMTP


@pytest.fixture
def receiver():
    """An HTTP server that answers each post with the next of `statuses`, waiting for one if there is none."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.posts.append((self.rfile.read(int(self.headers["content-length"])), dict(self.headers)))
            self.send_response(server.statuses.get())
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.posts, server.statuses = [], queue.Queue()
        server.url = f"http://127.0.0.1:{server.server_port}/hooks/a-secret-path"
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server
        for _ in range(10):
            server.statuses.put(200)
        server.shutdown()


class Mailbox:
    """The handler of an SMTP server, which keeps each mail with its recipients."""

    def __init__(self):
        self.mails, self.port = [], None

    async def handle_DATA(self, server, session, envelope):  # noqa: N802 - aiosmtpd's name
        self.mails.append((envelope.rcpt_tos, email.message_from_bytes(envelope.content, policy=email.policy.default)))
        return "250 OK"

    def address(self, name):
        return f"mailto://127.0.0.1:{self.port}?from=runs@example.test&to={name}@example.test"

    def to(self, name):
        return [mail for recipients, mail in self.mails if recipients == [f"{name}@example.test"]]


@pytest.fixture
async def mailbox():
    box = Mailbox()
    server = await asyncio.get_running_loop().create_server(lambda: SMTP(box, hostname="localhost"), "127.0.0.1", 0)
    box.port = server.sockets[0].getsockname()[1]
    yield box
    server.close()
