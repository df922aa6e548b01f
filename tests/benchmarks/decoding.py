"""Jump-forward and beam search on llama.cpp: python -m tests.benchmarks.decoding [SOURCE]"""

import argparse
import json
import os
import random
import statistics
import time
from itertools import count

import httpx
import jsonschema
import torch

from gateway_local.cores import usable_cores
from tests.benchmarks.racing import complete, print_ratios, race
from tests.support.process import gateway_process
from tests.support.reference import SMOL, Reference
from tests.support.schemas import record, response_format
from tests.support.server import user

BEAMS, PROMPT_TOKENS, NEW_TOKENS = 4, 200, 32
INVOICE = record(
    customer_name={"type": "string", "maxLength": 20},
    total_amount={"type": "integer", "minimum": 1, "maximum": 999},
    currency_code={"enum": ["USD", "EUR", "GBP"]},
    payment_status={"enum": ["paid", "pending", "overdue"]},
    is_recurring={"type": "boolean"},
)


def ask(http):
    request = {"messages": user("Write an invoice as JSON."), "temperature": 0}
    reply = http.post("/v1/chat/completions", json=request | response_format(INVOICE)).json()
    text = reply["choices"][0]["message"]["content"]
    jsonschema.validate(json.loads(text), INVOICE)
    return text, reply["usage"]["completion_tokens"]


def time_schemas(http, rounds):
    """Milliseconds that a new schema adds. The reply is cut to one token, for less noise."""
    added = []
    for number in range(5 * rounds):
        request = {"prompt": "Hi", "max_tokens": 1, "guided_json": INVOICE | {"title": str(number)}}
        times = []
        for _ in range(2):
            start = time.perf_counter()
            http.post("/v1/completions", json=request).raise_for_status()
            times.append(1000 * (time.perf_counter() - start))
        added.append(times[0] - times[1])
    return added


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", nargs="?", default=SMOL)
    parser.add_argument("--rounds", type=int, default=7)
    flags = parser.parse_args()
    torch.set_num_threads(usable_cores())
    reference, seeds = Reference(flags.source), count()

    def fresh():
        return random.Random(next(seeds)).choices(range(100, 10000), k=PROMPT_TOKENS)

    def generate(prompt):
        options = {"num_beams": BEAMS, "eos_token_id": None}
        return reference.decode(reference.greedy(prompt, NEW_TOKENS, **options))

    def search(prompt):
        return complete(server.url, [prompt], NEW_TOKENS, use_beam_search=True, best_of=BEAMS)[0]

    def serving(**settings):
        models = {"m": {"source": flags.source, "backend": "llama_cpp", **settings}}
        return gateway_process(env=os.environ | {"GATEWAY_MODELS": json.dumps(models)})

    with (
        serving() as server,
        serving(jump_forward=False) as plain,
        httpx.Client(base_url=server.url) as jumping,
        httpx.Client(base_url=plain.url) as stepping,
    ):
        text, tokens = ask(jumping)
        print(f"{flags.source}, {usable_cores()} threads\n{tokens} tokens: {text}")
        print("Equal without jump-forward:", ask(stepping)[0] == text)
        prompt = fresh()
        print("The best beam equals transformers':", search(prompt) == generate(prompt))
        workloads = {
            "record, token by token": (tokens, lambda: ask(stepping)),
            "record": (tokens, lambda: ask(jumping)),
            "transformers' beams": (NEW_TOKENS, lambda: generate(fresh())),
            "beams": (NEW_TOKENS, lambda: search(fresh())),
        }
        speeds = race(workloads, flags.rounds)
        added = time_schemas(jumping, flags.rounds)

    print(f"Median and range of {flags.rounds} rounds:")
    print_ratios(speeds, [("record", "record, token by token"), ("beams", "transformers' beams")])
    print(f"A new schema adds {statistics.median(added):.1f} ms, the median of {len(added)}.")


if __name__ == "__main__":
    main()
