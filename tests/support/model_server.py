"""A scripted Chat Completions server on loopback.

An entry of the script answers one request. Its keys:

    content, thinking, finish_reason
    tool_calls   [{name, arguments}], and `id` to choose one
    usage        {prompt_tokens, completion_tokens}, in place of an estimate
    error        {status, message}, and optionally `code` and `headers`
    sleep        seconds or a Go duration to wait first
    hold         a threading.Event to wait for first
    raw          bytes, or an iterable of pieces: the body of a 200 stream, or the whole response if it starts "HTTP/"
    hang_up      drop the connection: after `raw`, or with no answer at all

A request that OpenAI would reject gets a 400 and uses no entry. So does one that finds the script empty.
"""

import itertools
import json
import re
import socket
import threading
import time
import uuid
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler
from urllib.parse import quote, unquote, urlsplit

from goduration import Duration

from chainwright.activities.models.protocols.names import wire_name

_PATH = re.compile(r"(?:/providers/([^/]+))?/v1/chat/completions")
_POLL_SECONDS = 0.02


@dataclass
class ReceivedRequest:
    """A request that the server received."""

    provider: str | None
    """The name given to `url_for`; None for a request to `base_url`."""
    body: dict
    headers: dict
    """Names in lower case."""
    path: str
    connection: int
    """Requests on one connection have the same number."""
    disconnected: threading.Event = field(default_factory=threading.Event)
    answered: threading.Event = field(default_factory=threading.Event)


class ModelServer:
    """Answers each request with the next entry of its script, and records it in `requests`."""

    paths = _PATH

    def __init__(self, *entries, tls=None):
        self.requests = []
        self.respond = None
        """A function from a `ReceivedRequest` to an entry, used in place of the script."""
        self._script = deque(entries)
        self._tls = tls
        self._changed = threading.Condition()
        self._closing = threading.Event()
        self._sockets = set()
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
        self.port = self._listener.getsockname()[1]
        self.origin = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}"
        self.base_url = f"{self.origin}/v1"
        self._acceptor = threading.Thread(target=self._accept, daemon=True)
        self._acceptor.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def url_for(self, provider):
        return f"{self.origin}/providers/{quote(provider, safe='')}/v1"

    def script(self, *entries):
        self._script.extend(entries)

    @property
    def unused(self):
        return list(self._script)

    def wait_for_requests(self, count, timeout=60):
        """Block until `count` requests have arrived, and return the last of them."""
        with self._changed:
            arrived = self._changed.wait_for(lambda: len(self.requests) >= count, timeout)
        assert arrived, f"{len(self.requests)} of {count} model requests arrived"
        return self.requests[count - 1]

    def rejection_for(self, request):
        return _rejection(request.body)

    def stream_for(self, entry, request, request_bytes):
        return _events(entry, request.body, request_bytes)

    def drop_connections(self):
        for connection in self._sockets.copy():
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def close(self):
        if self._closing.is_set():
            return
        self._closing.set()
        # Closing a socket does not wake the thread that accepts on it.
        socket.create_connection(("127.0.0.1", self.port)).close()
        self._acceptor.join()
        self._listener.close()
        self.drop_connections()

    def _accept(self):
        for number in itertools.count():
            connection, _ = self._listener.accept()
            if self._closing.is_set():
                connection.close()
                return
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if self._tls:
                connection = self._tls.wrap_socket(connection, server_side=True, do_handshake_on_connect=False)
            self._sockets.add(connection)
            threading.Thread(target=self._serve, args=(connection, number), daemon=True).start()

    def _serve(self, connection, number):
        with connection, suppress(OSError):
            _Handler(connection, ("127.0.0.1", number), self)
        self._sockets.discard(connection)

    def _entry_for(self, request):
        respond = self.respond
        rejection = self.rejection_for(request)
        with self._changed:
            self.requests.append(request)
            self._changed.notify_all()
            if not rejection and not respond and self._script:
                return self._script.popleft()
        if rejection or not respond:
            return {"error": {"status": 400, "message": rejection or "the model script has no entry left"}}
        return respond(request)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def do_POST(self):
        length = int(self.headers["Content-Length"])
        raw = self.rfile.read(length)
        if len(raw) < length:
            raise ConnectionError("the client left while sending")
        path = self.server.paths.fullmatch(urlsplit(self.path).path)
        if not path:
            self._send_error({"status": 404, "message": f"no such path: {self.path}"})
            return
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = ReceivedRequest(
            path[1] and unquote(path[1]), json.loads(raw), headers, self.path, self.client_address[1]
        )
        entry = self.server._entry_for(request)
        try:
            self._wait(entry)
            self._answer(entry, request, length)
        except OSError:
            if not self.server._closing.is_set():
                request.disconnected.set()
            raise
        request.answered.set()

    def _wait(self, entry):
        sleep, hold = entry.get("sleep", 0), entry.get("hold")
        end = time.monotonic() + (Duration.parse(sleep).total_seconds() if isinstance(sleep, str) else sleep)
        while (left := end - time.monotonic()) > 0:
            self.server._closing.wait(min(left, _POLL_SECONDS))
            self._check_connection()
        while hold:
            released = hold.wait(_POLL_SECONDS)
            self._check_connection()
            if released:
                return

    def _check_connection(self):
        self.connection.setblocking(False)
        try:
            # Through the base class, because a TLS socket cannot peek.
            if not socket.socket.recv(self.connection, 1, socket.MSG_PEEK):
                raise ConnectionError("the connection is closed")
        except BlockingIOError:
            pass
        finally:
            self.connection.setblocking(True)

    def _answer(self, entry, request, length):
        hang_up = bool(entry.get("hang_up"))
        raw = entry.get("raw")
        if "error" in entry:
            self._send_error(entry["error"])
        elif isinstance(raw, bytes) and raw.startswith(b"HTTP/"):
            self.wfile.write(raw)
            hang_up = True
        elif raw is not None:
            self._send_stream([raw] if isinstance(raw, bytes) else raw, finish=not hang_up)
        elif not hang_up:
            self._send_stream(self.server.stream_for(entry, request, length), finish=True)
        self.close_connection |= hang_up

    def _send_error(self, error):
        kind = "server_error" if error["status"] >= 500 else "invalid_request_error"
        fields = {"message": error.get("message", ""), "type": kind, "param": None, "code": error.get("code")}
        body = json.dumps({"error": fields}).encode()
        headers = {"Content-Type": "application/json", "Content-Length": len(body), **error.get("headers", {})}
        self._send_head(error["status"], headers)
        self.wfile.write(body)

    def _send_stream(self, pieces, finish):
        self._send_head(200, {"Content-Type": "text/event-stream", "Transfer-Encoding": "chunked"})
        for piece in filter(None, pieces):
            self.wfile.write(b"%x\r\n%b\r\n" % (len(piece), piece))
        if finish:
            self.wfile.write(b"0\r\n\r\n")

    def _send_head(self, status, headers):
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()


def _events(entry, body, request_bytes):
    head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "object": "chat.completion.chunk", "model": body["model"]}

    def event(**fields):
        return f"data: {json.dumps(head | fields)}\n\n".encode()

    deltas = list(_deltas(entry, {tool["function"]["name"] for tool in body.get("tools", ())}))
    for delta in deltas:
        yield event(choices=[{"index": 0, "delta": delta, "finish_reason": None}])
    reason = entry.get("finish_reason") or ("tool_calls" if entry.get("tool_calls") else "stop")
    yield event(choices=[{"index": 0, "delta": {}, "finish_reason": reason}])
    if body.get("stream_options", {}).get("include_usage"):
        estimate = {"prompt_tokens": request_bytes // 4, "completion_tokens": len(deltas)}
        yield event(choices=[], usage=entry.get("usage", estimate))
    yield b"data: [DONE]\n\n"


def _deltas(entry, advertised):
    yield {"role": "assistant", "content": ""}
    yield from ({"reasoning": part} for part in _parts(entry.get("thinking")))
    yield from ({"content": part} for part in _parts(entry.get("content")))
    for index, call in enumerate(entry.get("tool_calls") or ()):
        name = wire_name(call["name"]) if wire_name(call["name"]) in advertised else call["name"]
        call_id = call.get("id", f"call_{uuid.uuid4().hex[:24]}")
        function = {"name": name, "arguments": ""}
        yield {"tool_calls": [{"index": index, "id": call_id, "type": "function", "function": function}]}
        arguments = call.get("arguments", "")
        for part in _parts(arguments if isinstance(arguments, str) else json.dumps(arguments)):
            yield {"tool_calls": [{"index": index, "function": {"arguments": part}}]}


def _parts(text):
    size = len(text or "") // 3 + 1
    return [text[start : start + size] for start in range(0, len(text or ""), size)]


def _rejection(body):
    """Return why OpenAI would reject this request, or None."""
    if not body.get("messages"):
        return "'messages' must not be empty"
    calls = [call for message in body["messages"] for call in message.get("tool_calls", ())]
    for named in (*body.get("tools", ()), *calls):
        if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", named["function"]["name"]):
            return f"invalid tool name {named['function']['name']!r}"
    for call in calls:
        if not 0 < len(call["id"]) <= 40:
            return f"invalid tool call id {call['id']!r}"
    return _pairing_rejection(body["messages"])


def _pairing_rejection(messages):
    waiting = []
    for message in messages:
        if message["role"] == "tool":
            if message.get("tool_call_id") not in waiting:
                return f"the tool message for {message.get('tool_call_id')!r} answers no preceding tool call"
            waiting.remove(message["tool_call_id"])
        elif waiting:
            break
        else:
            waiting = [call["id"] for call in message.get("tool_calls", ())]
    return f"these tool calls have no tool message: {', '.join(waiting)}" if waiting else None
