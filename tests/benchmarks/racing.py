"""What the benchmarks share: a light client, interleaved rounds, and ratios within each round."""

import asyncio
import json
import statistics
import time
from urllib.parse import urlsplit


def complete(url, prompts, tokens, **fields):
    """Streams `tokens` tokens after each prompt, all at once, and returns the texts."""
    request = {"max_tokens": tokens, "ignore_eos": True, "temperature": 0, **fields}

    async def together():
        return await asyncio.gather(*(stream(url, request | {"prompt": each}) for each in prompts))

    replies = asyncio.run(together())
    assert all(count == tokens * fields.get("n", 1) for _, count in replies)
    return [text for text, _ in replies]


async def stream(url, request):
    """The first choice's text, and the tokens in all. Bare HTTP: it shares the server's cores."""
    options = {"stream": True, "stream_options": {"include_usage": True}}
    body = json.dumps(request | options).encode()
    address = urlsplit(url)
    reader, writer = await asyncio.open_connection(address.hostname, address.port)
    writer.write(
        b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
        b"Content-Type: application/json\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)
    )
    lines = [line async for line in reader]
    writer.close()
    *chunks, last = (json.loads(line[6:]) for line in lines if line.startswith(b"data: {"))
    choices = [choice for chunk in chunks for choice in chunk["choices"] if not choice["index"]]
    return "".join(choice["text"] for choice in choices), last["usage"]["completion_tokens"]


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
