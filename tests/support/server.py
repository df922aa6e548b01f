"""A gateway on a real socket, in a thread, and a client that checks every reply's shape."""

import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import cached_property
from http.client import HTTPResponse

import httpx
import openai
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from gateway.api.server import Server
from gateway.testing.serving import listening, make_gateway
from tests.support import replies

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
REPLY_TYPES = {CHAT: ChatCompletion, COMPLETIONS: Completion}
CHUNK_TYPES = {CHAT: ChatCompletionChunk, COMPLETIONS: replies.CompletionChunk}
# Each client would spend longer making its own than its test takes.
TLS = httpx.create_ssl_context()

JSON = {"content-type": "application/json"}
RAW_HEAD = (
    b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    b"Content-Length: %d\r\n\r\n"
)
BACKENDS = ["llama_cpp", "torch"]


def float32(source, backend, **options):
    """A model's settings."""
    precision = {"quantization": "f32"} if backend == "llama_cpp" else {"dtype": "float32"}
    return {"source": str(source), "backend": backend, "options": precision | options}


def user(text):
    return [{"role": "user", "content": text}]


def path_for(body):
    return CHAT if "messages" in body else COMPLETIONS


def text_of(chunks, index=0):
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    return "".join(
        choice["text"] if "text" in choice else choice["delta"].get("content", "")
        for choice in choices
        if choice["index"] == index
    )


def wait_until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "It never happened."
        time.sleep(0.005)


def wait_until_still(read, seconds=0.3):
    """Returns the value, once it has stopped changing."""
    values = [object()]

    def is_still():
        time.sleep(seconds)
        values.append(read())
        return values[-1] == values[-2]

    wait_until(is_still)
    return values[-1]


def read_reply(connection):
    """The body that `Client.unread` had left."""
    with closing(HTTPResponse(connection)) as response:
        response.begin()
        return response.read()


class Client:
    """`messages` in a body sends it to the chat route."""

    def __init__(self, url, model=None):
        self.url = url
        self.model = model
        self.http = httpx.Client(base_url=url, headers=JSON, timeout=120, verify=TLS)

    @cached_property
    def sdk(self):
        return openai.OpenAI(
            base_url=f"{self.url}/v1",
            api_key="none",
            max_retries=0,
            http_client=openai.DefaultHttpxClient(verify=TLS),
        )

    def with_key(self, key):
        self.http.headers["authorization"] = f"Bearer {key}"
        return self

    def close(self):
        self.http.close()
        if "sdk" in vars(self):
            self.sdk.close()

    def post(self, body):
        return self.http.post(path_for(body), json={"model": self.model, **body})

    def unread(self, *, keep_alive=False, **body):
        """A socket that has sent the request. It takes in little of a reply that is not read."""
        connection, content = socket.socket(), json.dumps(body).encode()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.settimeout(60)
        connection.connect(("127.0.0.1", self.http.base_url.port))
        head = RAW_HEAD.replace(b"Host", b"Host" if keep_alive else b"Connection: close\r\nHost")
        head = head.replace(b"/v1/completions", path_for(body).encode())
        connection.sendall(head % len(content) + content)
        return connection

    def reply(self, **body):
        response = self.post(body)
        assert response.status_code == 200, response.text
        return replies.parse(response.text, REPLY_TYPES[path_for(body)])

    def choice(self, **body):
        [choice] = self.reply(**body)["choices"]
        return choice

    def texts(self, **body):
        choices = self.reply(**body)["choices"]
        return [each["text"] if "text" in each else each["message"]["content"] for each in choices]

    def text(self, **body):
        [text] = self.texts(**body)
        return text

    def frames(self, **body):
        response = self.post({**body, "stream": True})
        assert response.status_code == 200, response.text
        assert response.headers["content-type"].startswith("text/event-stream")
        *frames, rest = response.text.split("\n\n")
        assert not rest
        return frames

    def chunks(self, **body):
        *frames, done = (frame for frame in self.frames(**body) if not frame.startswith(":"))
        assert done == "data: [DONE]"
        kind = CHUNK_TYPES[path_for(body)]
        return [replies.parse(frame.removeprefix("data: "), kind) for frame in frames]

    def error(self, status=400, **body):
        return error_in(self.post(body), status)


def error_in(response, status):
    assert response.status_code == status, response.text
    return replies.parse(response.text, replies.ErrorReply)["error"]


@contextmanager
def running(config, plugins=None):
    gateway = make_gateway(config, plugins)
    with listening(gateway) as (url, server), closing(Client(url)) as client:
        client.gateway, client.server = gateway, server
        yield client


@contextmanager
def starting(gateway):
    """On loopback whatever its settings say, and without waiting for its models."""
    server = Server(gateway)
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as thread:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread.submit(server.serve_on, listener)
        try:
            with closing(Client(url)) as client:
                yield client
        finally:
            server.should_exit = True
