"""Mixed traffic with every kind of mishap, where each reply must be right or a clear error."""

import asyncio
import gc
import json
import os
import random
import signal
from collections import Counter
from contextlib import ExitStack, suppress

import psutil

from tests.support.agents import LAMP
from tests.support.plugins import MISBEHAVING, SLOW_BACKEND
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
    (COMPLETIONS, {"prompt": "Pets:", "fault": "raise"}),
]
USUAL = {"max_tokens": 5, "temperature": 0, "seed": 1}

UNREAD = {"prompt": "Go", "fault": "pad", "max_tokens": 1500, "ignore_eos": True, "stream": True}
OVERSIZED = [b'{"messages": "%b"}' % (b"a" * 2**24), b'{"messages": [%b1]}' % (b"1," * 2**21)]
MODELS = ["inside", "apart", "either"]
# How the message of each mishap begins.
MISHAPS = {
    "The backend failed with ZeroDivisionError.": "fault",
    "The process of the model 'apart' has crashed": "crashed",
    "The process of the model 'apart' has failed, and is restarting.": "restarting",
    "The request is over this server's limits.request_seconds": "timed out",
}


def soak_config(model, request_seconds):
    """The model twice: in the server's process, and isolated. A route has both."""
    routing = {"routing": {"routes": {"either": ["apart", "inside"]}, "cooldown_seconds": 0}}
    return {
        "models": {"inside": model, "apart": model | {"isolate": True}},
        "plugins": SLOW_BACKEND | MISBEHAVING | routing,
        "limits": {"request_seconds": request_seconds},
    }


async def post(port, path, body, patience=None):
    """The texts by choice, or the error's message. Bare HTTP, since it shares the server's core."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    sent = b"" if len(body) > 2**24 else body  # It is refused by its length alone.
    writer.write(
        b"POST %b HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Length: %d\r\n"
        b"Content-Type: application/json\r\n\r\n%b" % (path.encode(), len(body), sent)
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


def ask(port, kind, model, *, stream, patience=None):
    path, fields = KINDS[kind]
    body = USUAL | fields | {"stream": stream, "model": model}
    return post(port, path, json.dumps(body).encode(), patience)


class Soak:
    def __init__(self, client, *, fault_rate, patience):
        self._client, self._port = client, client.http.base_url.port
        self._inside, self._apart = client.gateway.models
        self._worker = self._inside.generator._worker
        self._random, self._patience = random.Random(0), patience
        self._expected = [
            asyncio.run(ask(self._port, at, "inside", stream=False)) for at in range(len(KINDS))
        ]
        assert [isinstance(each, dict) for each in self._expected] == [*[True] * 7, False, False]
        runner, faults = self._worker._runner, random.Random(1)
        forward = runner.forward
        runner.forward = lambda feeds: forward(feeds) if faults.random() > fault_rate else 1 / 0

    def run(self, requests, clients, *, kills):
        """How many requests ended in each way. Afterwards, nothing may be held for any."""
        outcomes, killed = Counter(), []

        async def client():
            while outcomes.total() < requests or len(killed) < kills:
                # Only early ones go unread, since each has to last until the time limit.
                is_early = outcomes.total() < requests / 2
                outcome = await self._request(unread if is_early else None)
                outcomes[outcome] += 1

        def kill():
            apart = self._apart
            for _ in range(kills):
                wait_until(lambda: apart.generator.gauges().get("running"), 120)
                os.kill(apart.generator._process.pid, signal.SIGKILL)
                wait_until(lambda: not apart.generator.gauges())
                killed.append(None)

        async def run_all():
            await asyncio.gather(asyncio.to_thread(kill), *(client() for _ in range(clients)))

        with ExitStack() as unread:
            asyncio.run(run_all())
            limit = self._client.gateway.settings.limits.request_seconds
            wait_until(self._is_at_rest, limit + 60)
        assert not self._worker._scheduler._cache._live
        gc.collect()
        return outcomes

    def holdings(self):
        """The server's open files, and the processes that its isolated model has left."""
        own, left = psutil.Process(), 0
        for child in own.children():
            with suppress(psutil.NoSuchProcess):
                left += child.name() == "sh" or "gateway.workers.child" in child.cmdline()
        return {"sockets": len(own.net_connections("unix")), "processes": left}

    async def _request(self, unread):
        chance = self._random
        kind, model, luck = chance.randrange(len(KINDS)), chance.choice(MODELS), chance.random()
        if luck < 0.01 and unread:
            unread.enter_context(self._client.unread(**UNREAD, model=model))
            return "unread"
        if luck > 0.99:
            assert "over this server's limits." in await post(
                self._port, CHAT, chance.choice(OVERSIZED)
            )
            return "oversized"
        patience = chance.uniform(0, self._patience) if chance.random() < 0.2 else None
        found = await ask(self._port, kind, model, stream=chance.random() < 0.5, patience=patience)
        if found == self._expected[kind]:
            return "right"
        if found == "left":
            return found
        mishaps = [name for start, name in MISHAPS.items() if str(found).startswith(start)]
        assert mishaps, (found, self._expected[kind])
        await asyncio.sleep(self._patience if mishaps == ["restarting"] else 0)
        return mishaps[0]

    def _is_at_rest(self):
        server, apart = self._client.server.server_state, self._apart
        if apart.state != "loaded" or not (gauges := apart.generator.gauges()):
            return False
        held = self._inside.load, apart.load, self._worker._scheduled, gauges["running"]
        return not any([*held, gauges["waiting"], server.connections, server.tasks])
