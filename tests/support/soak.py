"""Mixed traffic with disconnects and faults, where each reply must be right or a clear error."""

import asyncio
import gc
import json
import random
from collections import Counter

from pydantic import create_model

from gateway import LogitsProcessor
from tests.support.agents import LAMP
from tests.support.plugins import plugin
from tests.support.server import CHAT, COMPLETIONS, user, wait_until

KINDS = [
    (COMPLETIONS, {"prompt": "Pets:"}),
    (COMPLETIONS, {"prompt": "Pets: a cat and", "n": 2, "stop": "e", "temperature": 1}),
    (COMPLETIONS, {"prompt": ["The lamp", "The door"], "echo": True, "logprobs": 1}),
    (COMPLETIONS, {"prompt": "The train left", "use_beam_search": True, "n": 2}),
    (COMPLETIONS, {"prompt": "Is it on?", "guided_choice": ["yes", "no"]}),
    (CHAT, {"messages": user("Hello")}),
    (CHAT, {"messages": user("Go"), "tools": [LAMP], "tool_choice": "required"}),
    (COMPLETIONS, {"prompt": [10**9]}),
    (COMPLETIONS, {"prompt": "Pets:", "faulty": True}),
]
USUAL = {"max_tokens": 5, "temperature": 0, "seed": 1}


class Faulty(LogitsProcessor):
    def apply(self, logits, branch):
        assert len(branch.output) < 2


PLUGINS = {
    "faulty": plugin(
        gateway_request_fields=lambda: create_model("Fields", faulty=(bool, False)),
        gateway_logits_processor=lambda generation: generation.fields.get("faulty") and Faulty(),
    )
}


async def ask(port, kind, *, stream, patience=None):
    """The texts by choice, or the error's message. Bare HTTP, since it shares the server's core."""
    path, fields = KINDS[kind]
    body = json.dumps(USUAL | fields | {"stream": stream}).encode()
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(
        b"POST %b HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Length: %d\r\n"
        b"Content-Type: application/json\r\n\r\n%b" % (path.encode(), len(body), body)
    )
    try:
        lines = (await asyncio.wait_for(reader.read(), patience)).splitlines()
    except TimeoutError:
        return "left"
    finally:
        writer.close()
    texts = {}
    for line in (each.removeprefix(b"data: ") for each in lines):
        reply = json.loads(line) if line.startswith(b"{") else {}
        if "error" in reply:
            return reply["error"]["message"]
        for choice in reply.get("choices", ()):
            message = choice.get("delta") or choice.get("message") or {}
            text = choice.get("text") or message.get("content") or ""
            texts[choice["index"]] = (
                texts.get(choice["index"], "") + text + (choice["finish_reason"] or "")
            )
    return texts


class Soak:
    def __init__(self, client, *, fault_rate, patience):
        self._port = client.http.base_url.port
        [self._model] = client.gateway.models
        self._worker = self._model.generator._worker
        self._random, self._patience = random.Random(0), patience
        self._expected = [
            asyncio.run(ask(self._port, at, stream=False)) for at in range(len(KINDS))
        ]
        assert [isinstance(each, dict) for each in self._expected] == [*[True] * 7, False, False]
        runner, faults = self._worker._runner, random.Random(1)
        forward = runner.forward
        runner.forward = lambda feeds: forward(feeds) if faults.random() > fault_rate else 1 / 0

    def run(self, requests, clients):
        """How many requests ended in each way. Afterwards, nothing may be held for any."""
        outcomes, left = Counter(), iter(range(requests))

        async def client():
            for _ in left:
                kind, stream = self._random.randrange(len(KINDS)), self._random.random() < 0.5
                patience = (
                    self._random.uniform(0, self._patience) if self._random.random() < 0.2 else None
                )
                found = await ask(self._port, kind, stream=stream, patience=patience)
                if found == self._expected[kind]:
                    found = "right"
                elif found != "left":
                    assert (
                        found == "The backend failed with ZeroDivisionError. See the server's log."
                    )
                    found = "fault"
                outcomes[found] += 1

        async def run_clients():
            await asyncio.gather(*(client() for _ in range(clients)))

        asyncio.run(run_clients())
        wait_until(lambda: not self._model.load and not self._worker._scheduled)
        assert not self._worker._scheduler._cache._live
        gc.collect()
        return outcomes
