"""What the gateway costs in front of a server: python -m benchmarks.proxy LITELLM_COMMAND"""

import argparse
import asyncio
import json
import multiprocessing
import os
import re
import socket
import statistics
import subprocess
import tempfile
import time
from collections import defaultdict
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

import httpx

from tests.support.process import gateway_process
from tests.support.server import text_of, user, wait_until

WORDS = [f" word{number}" for number in range(16)]
HEAD = {"id": "1", "created": 1, "model": "m"}
USAGE = {"prompt_tokens": 9, "completion_tokens": len(WORDS), "total_tokens": 9 + len(WORDS)}
KEY = "sk-benchmark"
CLIENTS, SECONDS = 32, 2


def response(kind, body):
    head = f"HTTP/1.1 200 OK\r\ncontent-type: {kind}\r\ncontent-length: {len(body)}\r\n\r\n"
    return (head + body).encode()


def canned_replies():
    """The whole one, and the streamed one."""
    choice = {"index": 0, "message": {"role": "assistant", "content": "".join(WORDS)}}
    whole = {**HEAD, "object": "chat.completion", "choices": [choice | {"finish_reason": "stop"}]}
    parts = [{"delta": {"content": word}} for word in WORDS]
    parts.append({"delta": {}, "finish_reason": "stop"})
    chunks = [{"choices": [{"index": 0, **part}]} for part in parts]
    chunks.append({"choices": [], "usage": USAGE})
    frames = (json.dumps({**HEAD, "object": "chat.completion.chunk", **each}) for each in chunks)
    stream = "".join(f"data: {frame}\n\n" for frame in [*frames, "[DONE]"])
    return (
        response("application/json", json.dumps(whole | {"usage": USAGE})),
        response("text/event-stream", stream),
    )


async def read_message(reader):
    """Bare HTTP, since the client and the mock share the proxy's cores."""
    head = (await reader.readuntil(b"\r\n\r\n")).lower()
    if length := re.search(rb"\ncontent-length: (\d+)", head):
        return head, await reader.readexactly(int(length[1]))
    body = b""
    while b"chunked" in head:
        size = int(await reader.readline(), 16)
        body += (await reader.readexactly(size + 2))[:-2]
        if not size:
            break
    return head, body


def serve_mock(listener):
    whole, streamed = canned_replies()

    async def answer(reader, writer):
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                _, body = await read_message(reader)
                writer.write(streamed if json.loads(body or "{}").get("stream") else whole)

    async def serve():
        await (await asyncio.start_server(answer, sock=listener)).serve_forever()

    asyncio.run(serve())


async def keep_asking(url, stream, seconds):
    """The time of each request on one connection."""
    body = json.dumps({"model": "m", "messages": user("Hello"), "stream": stream})
    request = (
        f"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {KEY}\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}"
    ).encode()
    reader, writer = await asyncio.open_connection("127.0.0.1", urlsplit(url).port)
    times, end = [], time.perf_counter() + seconds
    while (start := time.perf_counter()) < end:
        writer.write(request)
        head, reply = await read_message(reader)
        times.append(time.perf_counter() - start)
        assert head.startswith(b"http/1.1 200"), reply
        assert WORDS[-1].encode() in reply, reply
    writer.close()
    if stream:
        text = text_of(map(json.loads, re.findall(rb"data: (\{.*)", reply)))
    else:
        text = json.loads(reply)["choices"][0]["message"]["content"]
    assert text == "".join(WORDS)
    return times


async def measure(url, stream):
    """The median milliseconds of one client, and the requests a second of many."""
    latency = statistics.median(await keep_asking(url, stream, SECONDS))
    start = time.perf_counter()
    latencies = await asyncio.gather(*(keep_asking(url, stream, SECONDS) for _ in range(CLIENTS)))
    return 1000 * latency, sum(map(len, latencies)) / (time.perf_counter() - start)


@contextmanager
def litellm_process(command, upstream):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"

    def is_up():
        with suppress(httpx.TransportError):
            return httpx.get(f"{url}/health/liveliness").is_success

    params = {"model": "openai/m", "api_base": upstream, "api_key": "none"}
    config = {"model_list": [{"model_name": "m", "litellm_params": params}]}
    env = os.environ | {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_LOG": "ERROR"}
    env |= {"LITELLM_MODE": "PRODUCTION", "LITELLM_MASTER_KEY": KEY}
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / "config.yaml").write_text(json.dumps(config))
        flags = f"--host 127.0.0.1 --port {port} --num_workers 1 --telemetry False".split()
        arguments = [command, "--config", path, *flags]
        with subprocess.Popen(arguments, env=env, stdout=subprocess.DEVNULL) as process:
            try:
                wait_until(is_up, 180)
                yield url
            finally:
                process.terminate()


def report(name, ours, theirs):
    ratios = [mine / other for mine, other in zip(ours, theirs, strict=True)]
    print(
        f"{name:32}{statistics.median(ours):8.2f} against {statistics.median(theirs):7.2f}: "
        f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("litellm", help="the path of the command, in an environment of its own")
    parser.add_argument("--rounds", type=int, default=5)
    flags = parser.parse_args()
    listener = socket.create_server(("127.0.0.1", 0))
    mock = f"http://127.0.0.1:{listener.getsockname()[1]}"
    multiprocessing.Process(target=serve_mock, args=(listener,), daemon=True).start()
    models = {"m": {"source": f"{mock}/v1", "options": {"profile": "openai", "model": "m"}}}
    env = {"GATEWAY_MODELS": json.dumps(models), "GATEWAY_SERVER__API_KEYS": json.dumps([KEY])}
    added, rates = defaultdict(list), defaultdict(list)
    with (
        gateway_process(env=os.environ | env) as gateway,
        litellm_process(flags.litellm, f"{mock}/v1") as litellm,
    ):
        for _ in range(1 + flags.rounds):
            for stream in (False, True):
                direct = 1000 * statistics.median(asyncio.run(keep_asking(mock, stream, 0.3)))
                for url in (gateway.url, litellm):
                    latency, rate = asyncio.run(measure(url, stream))
                    added[url, stream].append(latency - direct)
                    rates[url, stream].append(rate)
    print(f"The gateway against LiteLLM: median and range of {flags.rounds} rounds")
    for stream, kind in ((False, "whole"), (True, "streamed")):
        for name, found in (("added milliseconds", added), ("requests a second", rates)):
            # The first round warms them up.
            report(f"{kind}, {name}", found[gateway.url, stream][1:], found[litellm, stream][1:])


if __name__ == "__main__":
    main()
