"""A gateway on a real socket, in a thread, and a client that checks every reply's shape."""

import threading
import time
from contextlib import contextmanager

import httpx
import openai

from gateway import Gateway
from gateway.api.app import create_app
from gateway.api.server import bind, make_server
from gateway.settings.schema import Settings
from gateway.settings.section import validate_section
from tests.support import openapi

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
REPLY_SCHEMAS = {CHAT: "CreateChatCompletionResponse", COMPLETIONS: "CreateCompletionResponse"}
CHUNK_SCHEMAS = {CHAT: "CreateChatCompletionStreamResponse", COMPLETIONS: "CompletionChunk"}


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


class Client:
    """`messages` in a body sends it to the chat route."""

    def __init__(self, url):
        self.url = url
        self.http = httpx.Client(base_url=url, timeout=120)
        self.sdk = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)

    def reply(self, **body):
        response = self.http.post(path_for(body), json=body)
        assert response.status_code == 200, response.text
        return openapi.parse(response.text, REPLY_SCHEMAS[path_for(body)])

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
        response = self.http.post(path_for(body), json={**body, "stream": True})
        assert response.status_code == 200, response.text
        assert response.headers["content-type"].startswith("text/event-stream")
        *frames, rest = response.text.split("\n\n")
        assert not rest
        return frames

    def chunks(self, **body):
        *frames, done = (frame for frame in self.frames(**body) if not frame.startswith(":"))
        assert done == "data: [DONE]"
        schema = CHUNK_SCHEMAS[path_for(body)]
        return [openapi.parse(frame.removeprefix("data: "), schema) for frame in frames]

    def error(self, status=400, **body):
        return error_in(self.http.post(path_for(body), json=body), status)


def error_in(response, status):
    assert response.status_code == status, response.text
    return openapi.parse(response.text, "ErrorResponse")["error"]


@contextmanager
def running(config, plugins=None):
    config = {**config, "server": {"port": 0, **config.get("server", {})}}
    gateway = Gateway(validate_section(Settings, config, ()), plugins)
    server = make_server(create_app(gateway))
    with bind(gateway.settings.server) as socket, gateway:
        client = Client(f"http://127.0.0.1:{socket.getsockname()[1]}")
        client.gateway, client.server = gateway, server
        thread = threading.Thread(target=server.run, args=([socket],))
        thread.start()
        try:
            wait_until(lambda: server.started or not thread.is_alive())
            with client.http, client.sdk:
                yield client
        finally:
            server.should_exit = True
            thread.join()
