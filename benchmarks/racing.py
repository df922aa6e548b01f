"""What the benchmarks share: a light client, interleaved rounds, and ratios within each round."""

import asyncio
import json
import statistics
import time
from itertools import pairwise, starmap
from typing import NamedTuple
from urllib.parse import urlsplit


class Answer(NamedTuple):
    text: str
    """Of the first choice."""
    tokens: int
    first_token: float | None
    longest_gap: float | None = None


def complete(url, prompts, tokens, **fields):
    """Streams `tokens` tokens after each prompt, all at once, and returns the texts."""
    request = {
        "max_tokens": tokens,
        "ignore_eos": True,
        "temperature": 0,
        "prompt_lookup": False,
        **fields,
    }
    replies = stream_all(url, [request | {"prompt": each} for each in prompts])
    assert all(each.tokens == tokens * fields.get("n", 1) for each in replies)
    return [each.text for each in replies]


def stream_all(url, requests, stagger=0):
    """Together, each `stagger` seconds after the one before."""

    async def one(place, request):
        await asyncio.sleep(place * stagger)
        return await stream(url, request)

    async def together():
        return await asyncio.gather(*starmap(one, enumerate(requests)))

    return asyncio.run(together())


async def stream(url, request):
    """Bare HTTP, since it shares the server's cores."""
    options = {"stream": True, "stream_options": {"include_usage": True}}
    body, address = json.dumps(request | options).encode(), urlsplit(url)
    path = b"/v1/chat/completions" if "messages" in request else b"/v1/completions"
    began, times, lines = time.perf_counter(), [], []
    reader, writer = await asyncio.open_connection(address.hostname, address.port)
    writer.write(
        b"POST %b HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
        b"Content-Type: application/json\r\nContent-Length: %d\r\n\r\n%b" % (path, len(body), body)
    )
    async for line in reader:
        if line.startswith(b"data: {"):
            times.append(time.perf_counter() - began)
            lines.append(line[6:])
    writer.close()
    chunks = list(map(json.loads, lines))
    choices = [choice for chunk in chunks for choice in chunk["choices"] if not choice["index"]]
    texts = (each.get("text") or each.get("delta", {}).get("content") or "" for each in choices)
    # llama-server reports each choice's usage by itself.
    tokens = sum(chunk["usage"]["completion_tokens"] for chunk in chunks if chunk.get("usage"))
    gap = max((later - earlier for earlier, later in pairwise(times)), default=None)
    return Answer("".join(texts), tokens, times[0], gap)


def race(workloads, rounds, after_each=lambda: None):
    """Tokens a second. Each round runs each workload once, so a drift touches them alike."""
    speeds = {name: [] for name in workloads}
    for _, warm_up in workloads.values():
        warm_up()
    for _ in range(rounds):
        for name, (tokens, run) in workloads.items():
            start = time.perf_counter()
            run()
            speeds[name].append(tokens / (time.perf_counter() - start))
            after_each()
    return speeds


def print_ratios(speeds, comparisons):
    for name, peer in comparisons:
        ratios = [mine / theirs for mine, theirs in zip(speeds[name], speeds[peer], strict=True)]
        print(
            f"{name:24}{statistics.median(speeds[name]):6.1f} tokens/s  "
            f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}) x {peer}, "
            f"at {statistics.median(speeds[peer]):.1f}"
        )
