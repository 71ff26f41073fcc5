"""An HTTP service that acts on each request, and then drops the connection or answers with a gateway timeout."""

import json
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextmanager
def unreliable_service(ledger):
    """Run the service, and yield its URL."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["content-length"])))
            with ledger.open("a") as file:
                file.write(json.dumps({**request["call"], "at": time.time()}) + "\n")
            if request["failure"] == "gateway timeout":
                self.send_error(504)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
