"""How time and memory grow with a request's size: python -m benchmarks.scaling"""

import json
import os
import statistics
import threading
import time
from functools import partial
from itertools import count, pairwise

import httpx

from tests.support.agents import tool
from tests.support.process import gateway_process, peak_memory
from tests.support.reference import SMOL
from tests.support.schemas import record
from tests.support.server import CHAT, COMPLETIONS, user

ROUNDS = 5
SENTENCE = "The ferry left the harbour at six. "
fresh = count()


def fields(number):
    return record(**{f"key_{next(fresh)}": {"type": "integer"} for _ in range(number)})


def go(**fields):
    return {"prompt": f"{next(fresh)}", "max_tokens": 8, "ignore_eos": True, **fields}


# Each with its usual size.
WORKLOADS = {
    "characters to tokenise": (100_000, "/tokenize", lambda n: {"prompt": (SENTENCE * n)[:n]}),
    "messages": (400, "/tokenize", lambda n: {"messages": user(SENTENCE) * n}),
    "tools": (
        20,
        "/tokenize",
        lambda n: {"messages": user("Go"), "tools": [tool(f"f{at}", fields(5)) for at in range(n)]},
    ),
    "prompts in a batch": (
        20,
        COMPLETIONS,
        lambda n: go(prompt=[f"{next(fresh)}" for _ in range(n)], max_tokens=2),
    ),
    "n": (12, COMPLETIONS, lambda n: go(n=n)),
    "stop strings": (6, COMPLETIONS, lambda n: go(stop=[f"{at:0200}" for at in range(n)])),
    "properties of a schema": (50, COMPLETIONS, lambda n: go(guided_json=fields(n))),
}


def measure(server, http, path, make, size):
    times, before = [], server.memory()
    with peak_memory(server) as samples:
        for _ in range(ROUNDS):
            body, start = make(size), time.perf_counter()
            http.post(path, json=body).raise_for_status()
            times.append(time.perf_counter() - start)
    return statistics.median(times), (max(samples) - before) / 1e6


def gaps(http, beside):
    """Between the tokens of a stream under a grammar, while `beside` runs."""
    body = {"messages": user("Go"), "guided_regex": "([a-z]+ and then ){999}", "stream": True}
    other, stamps = threading.Thread(target=beside), []
    with http.stream("POST", CHAT, json=body | {"max_tokens": 4000, "temperature": 0}) as stream:
        for _ in filter(None, stream.iter_lines()):
            stamps.append(time.perf_counter())
            if len(stamps) == 5:
                other.start()
            elif len(stamps) > 100 and not other.is_alive():
                break
    return [1000 * (after - before) for before, after in pairwise(stamps[4:])]


def main():
    models = {"m": {"source": SMOL, "options": {"threads": 1}}}
    with (
        gateway_process(env=os.environ | {"GATEWAY_MODELS": json.dumps(models)}) as server,
        httpx.Client(base_url=server.url, timeout=300) as http,
    ):
        for name, (usual, path, make) in WORKLOADS.items():
            (small, _), (large, memory) = (
                measure(server, http, path, make, usual * by) for by in (1, 10)
            )
            times = f"{1000 * small:6.0f} ms, ten times that {1000 * large:6.0f} ms"
            print(f"{name:24}{usual:8}{times} ({large / small:.1f}x), +{memory:.0f} MB")
        for path, size in ((COMPLETIONS, 1), (COMPLETIONS, 600_000), ("/tokenize", 15_000_000)):
            body = {"prompt": (SENTENCE * size)[:size]}
            found = gaps(http, partial(http.post, path, json=body))
            summary = f"median {statistics.median(found):.0f} ms, worst {max(found):.0f} ms"
            print(f"A stream's gaps beside {size} characters for {path}: {summary}")


if __name__ == "__main__":
    main()
