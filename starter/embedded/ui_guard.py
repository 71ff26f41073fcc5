"""Keeps other web sites out of the Temporal web UI. It is a script that uses only the standard library.

    ui_guard.py PORT INNER_HOST INNER_PORT SERVER_COMMAND...

A site can point its own name at loopback (DNS rebinding), and the UI, which answers to any name, would then let it read
runs and answer asks. So the UI listens on a port that browsers refuse to connect to, behind this relay, which accepts
only requests for `localhost` or an IP address. The script forks the relay, and then replaces itself with the server.
"""

import http.client
import ipaddress
import os
import socket
import sys
import threading
from contextlib import suppress
from io import BytesIO
from urllib.parse import urlsplit

_CHUNK_BYTES = 64 * 1024
_REFUSAL = b"HTTP/1.1 403 Forbidden\r\nConnection: close\r\n\r\nOpen the web UI at 127.0.0.1 or localhost.\n"


def _is_local(head: bytes) -> bool:
    """Return whether a request's `Host` is `localhost` or an IP address, neither of which a site can rebind."""
    with suppress(ValueError, http.client.HTTPException):
        headers = http.client.parse_headers(BytesIO(head.partition(b"\r\n")[2]))
        name = urlsplit(f"//{headers.get('host', '')}").hostname or ""
        return name == "localhost" or bool(ipaddress.ip_address(name))
    return False


def _relay(browser: socket.socket, inner: tuple[str, int]) -> None:
    """Relay one connection. A browser uses a connection for only one host, so the first request decides."""
    with suppress(OSError), browser:
        head = b""
        while b"\r\n\r\n" not in head:
            if len(head) > _CHUNK_BYTES or not (chunk := browser.recv(_CHUNK_BYTES)):
                return
            head += chunk
        if not _is_local(head):
            browser.sendall(_REFUSAL)
            return
        with socket.create_connection(inner) as ui:
            ui.sendall(head)
            requests = threading.Thread(target=_copy, args=(browser, ui), daemon=True)
            requests.start()
            _copy(ui, browser)
            requests.join()


def _copy(source: socket.socket, target: socket.socket) -> None:
    with suppress(OSError):
        target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while chunk := source.recv(_CHUNK_BYTES):
            target.sendall(chunk)
    with suppress(OSError):
        target.shutdown(socket.SHUT_WR)


def _accept(listener: socket.socket, inner: tuple[str, int]) -> None:
    while True:
        with suppress(ConnectionError):
            threading.Thread(target=_relay, args=(listener.accept()[0], inner), daemon=True).start()


def main() -> None:
    port, inner_host, inner_port, *command = sys.argv[1:]
    listener = socket.create_server(("127.0.0.1", int(port)))
    # The server holds the writing end, so the pipe closes when it ends, however that happens.
    reader, writer = os.pipe()
    if os.fork():
        os.set_inheritable(writer, True)
        os.execv(command[0], command)
    os.close(writer)
    threading.Thread(target=_accept, args=(listener, (inner_host, int(inner_port))), daemon=True).start()
    os.read(reader, 1)
    os._exit(0)


if __name__ == "__main__":
    try:
        main()
    except OSError as error:
        sys.exit(f"could not start {sys.argv[4]}: {error}")
