"""The server's CPU time for a streamed token, against a release: python -m benchmarks.host"""

import argparse
import json
import re
import statistics
import tempfile
from contextlib import ExitStack
from itertools import count
from pathlib import Path

import httpx
import numpy as np

from benchmarks.host.history import environment_for, export_commit
from benchmarks.racing import stream_all
from tests.support.process import gateway_process
from tests.support.schemas import record
from tests.support.server import TLS

RELEASE = "b27e456"
VOCABULARY = 150_000
ITEM = record(name={"type": "string"}, note={"type": "string"})
SCHEMA = {"type": "array", "items": ITEM, "minItems": 500}
# Each has its streams, its prompts' length, and its fields.
WORKLOADS = {
    "greedy": (32, 100, {}),
    "greedy, no prompt lookup": (32, 100, {"prompt_lookup": False}),
    "greedy, context 30,000": (32, 30_000, {}),
    "top-p 0.9": (32, 100, {"temperature": 1, "top_p": 0.9, "seed": 1}),
    "greedy, 5 logprobs": (32, 100, {"logprobs": 5}),
    "greedy under a schema": (32, 100, {"guided_json": SCHEMA}),
    "one stream": (1, 100, {}),
    "one stream, context 30,000": (1, 30_000, {}),
}
SALTS = count()


def start(stack, packages):
    backend = {"ready_rows": {"path": str(Path(__file__).with_name("ready_rows.py"))}}
    env = environment_for(packages) | {
        "GATEWAY_MODELS": json.dumps({"m": {"source": "m", "backend": "ready_rows"}}),
        "GATEWAY_PLUGINS": json.dumps(backend),
    }
    return stack.enter_context(gateway_process(env=env))


def measure(server, workload, tokens):
    """Microseconds for each token, and the texts."""
    streams, length, fields = workload
    tokens *= 8 if streams == 1 else 1
    usual = {"temperature": 0, "ignore_eos": True, "max_tokens": tokens}
    prompts = np.random.default_rng(0).integers(VOCABULARY, size=(streams, length)).tolist()
    bodies = [usual | fields | {"prompt": it, "cache_salt": str(next(SALTS))} for it in prompts]
    answers = stream_all(server.url, bodies)
    seconds = httpx.post(f"{server.url}/stopwatch?streams={streams}", verify=TLS).json()
    assert all(answer.tokens == tokens for answer in answers)
    return 1e6 * seconds, [answer.text for answer in answers]


def spread(values):
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", metavar="COMMIT", default=RELEASE)
    parser.add_argument("--only", metavar="REGEX", default="", help="of the workloads' names")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--tokens", type=int, default=250, help="in each stream")
    flags = parser.parse_args()
    costs = {name: ([], []) for name in WORKLOADS if re.search(flags.only, name)}

    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        servers = start(stack, []), start(stack, export_commit(folder, flags.against))
        for number in range(flags.rounds):
            for name, both in costs.items():
                texts = set()
                for side in (0, 1) if number % 2 else (1, 0):
                    cost, text = measure(servers[side], WORKLOADS[name], flags.tokens)
                    both[side].append(cost)
                    texts.add(str(text))
                assert len(texts) == 1, f"{name}: the two servers' replies differ."

    print(f"| workload | µs a token | at {flags.against} | ratio |\n|---|---|---|---|")
    for name, (ours, theirs) in costs.items():
        medians = " | ".join(f"{statistics.median(each):.0f}" for each in (ours, theirs))
        print(f"| {name} | {medians} | {spread(np.divide(ours, theirs))} |")
    for name in costs:
        short = name.removesuffix(", context 30,000")
        if short != name and short in costs:
            print(f"{name}, against 100: {spread(np.divide(costs[name][0], costs[short][0]))}")


if __name__ == "__main__":
    main()
