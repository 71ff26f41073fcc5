"""A Chat Completions server that calls a tool until the turns are up. It prints its address.

It reads only the last mark `[[turn/turns/size]]` of a request, so a long conversation costs it almost nothing.
`GET /` gives the last turn that it saw, and `PUT /` sets the `seconds` that a turn takes and its number of `calls`.
"""

import json
import os
import re
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

MARK = re.compile(rb"\[\[(\d+)/(\d+)/(\d+)\]\]")
USAGE = {"prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 110}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    wbufsize = -1
    last_turn, seconds, calls = 0, 0, 1

    def do_GET(self) -> None:
        self.send("application/json", str(Handler.last_turn))

    def do_PUT(self) -> None:
        given = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        Handler.seconds, Handler.calls = given["seconds"], given["calls"]
        self.send("application/json", "null")

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"]))
        turn, turns, size = map(int, MARK.match(body, body.rfind(b"[[")).groups())
        Handler.last_turn = turn
        message, reason = {"role": "assistant", "content": f"Done after {turns}."}, "stop"
        if turn < turns:
            # Chainwright qualifies the name with its provider.
            name = re.search(rb'"name": ?"([\w-]*fetch[\w-]*)"', body)[1].decode()
            function = {"name": name, "arguments": json.dumps({"turn": turn + 1, "turns": turns, "size": size})}
            calls = [
                {"index": index, "id": f"call_{os.urandom(8).hex()}", "type": "function", "function": function}
                for index in range(self.calls)
            ]
            message, reason = {"role": "assistant", "content": None, "tool_calls": calls}, "tool_calls"
            time.sleep(self.seconds)
        head = {"id": "bench", "created": 1, "model": "bench", "usage": USAGE}
        choice = {"index": 0, "finish_reason": reason}
        if b'"stream":true' in body:
            chunk = head | {"object": "chat.completion.chunk", "choices": [choice | {"delta": message}]}
            self.send("text/event-stream", f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n")
        else:
            whole = head | {"object": "chat.completion", "choices": [choice | {"message": message}]}
            self.send("application/json", json.dumps(whole))

    def send(self, kind: str, text: str) -> None:
        self.send_response(200)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_: object) -> None:
        pass


if __name__ == "__main__":
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        print(f"http://127.0.0.1:{server.server_port}", flush=True)
        server.serve_forever()
