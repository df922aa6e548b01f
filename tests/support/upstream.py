"""A mock of an OpenAI-compatible server, which does with each request what it is told to."""

import json
import select
import threading
import time
from collections import deque
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

USAGE = {"prompt_tokens": 3, "completion_tokens": 2, "total_tokens": 5}
DONE = b"data: [DONE]\n\n"


def chunk(text, finish_reason=None, **more):
    return {"choices": [{"index": 0, "text": text, "finish_reason": finish_reason, **more}]}


def answering(status, body, **headers):
    def act(handler):
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        handler.begin(status, content_length=len(content), **headers)
        handler.wfile.write(content)

    return act


def streaming(*parts):
    """A part is an event, bytes to send as they are, or another act to end with."""

    def act(handler):
        handler.begin(200, content_type="text/event-stream", transfer_encoding="chunked")
        for part in parts:
            if callable(part):
                return part(handler)
            data = part if isinstance(part, bytes) else b"data: %b\n\n" % json.dumps(part).encode()
            handler.wfile.write(b"%x\r\n%b\r\n" % (len(data), data))
        return handler.wfile.write(b"0\r\n\r\n")

    return act


def saying(text):
    def act(handler):
        if handler.seen.body.get("stream"):
            parts = chunk(text), chunk("", "stop"), {"choices": [], "usage": USAGE}, DONE
            return streaming(*parts)(handler)
        return answering(200, chunk(text, "stop") | {"usage": USAGE})(handler)

    return act


def cut(handler):
    handler.close_connection = True


def stall(handler):
    """Until the client leaves."""
    handler.seen.left = bool(select.select([handler.connection], [], [], 30)[0])
    cut(handler)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self.server.listing(self)

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.seen = SimpleNamespace(body=body, headers=self.headers, path=self.path, left=False)
        self.seen.at, self.seen.connection = time.monotonic(), self.client_address
        self.server.seen.append(self.seen)
        try:
            (self.server.acts.popleft() if self.server.acts else self.server.usual)(self)
        except ConnectionError:
            self.seen.left = True

    def begin(self, status, **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()

    def log_message(self, *_):
        pass


def listing(*names, owner="someone"):
    return answering(200, {"data": [{"id": name, "owned_by": owner} for name in names]})


@contextmanager
def mock_upstream(*acts, usual=None, owner="someone"):
    """It does each of `acts` once, and then the usual. `seen` has the requests."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.acts, server.usual, server.seen = deque(acts), usual or saying("Hello"), []
        server.listing = listing("theirs", owner=owner)
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
