"""Bulk work: python -m benchmarks.batches [SOURCE]

`beside` times a batch against 64 clients, and a chat beside a batch against the chat alone.
`kills` kills the server twice in 10,000 extractions, and compares its memory with that for 1,000.
"""

import argparse
import json
import os
import random
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pydoc_data.topics import topics

import jsonschema

from benchmarks.racing import stream_all
from tests.support.batches import ended, jsonl, results, submit, waited
from tests.support.process import gateway_process, peak_memory
from tests.support.server import CHAT, Client, user

WORDS = " ".join(topics.values()).split()
FIELDS = {"topic": {"enum": ["classes", "syntax", "numbers"]}, "code": {"type": "boolean"}}
SCHEMA = {
    "type": "object",
    "properties": FIELDS,
    "required": [*FIELDS],
    "additionalProperties": False,
}


def passage(chance, words):
    return " ".join(WORDS[chance.randrange(len(WORDS) - words) :][:words])


def extractions(count, seed, words=30):
    chance, format = random.Random(seed), {"name": "label", "schema": SCHEMA}
    usual = {"temperature": 0, "response_format": {"type": "json_schema", "json_schema": format}}
    return [
        usual | {"messages": user(f"Label this: {passage(chance, words)}")} for _ in range(count)
    ]


def check(replies):
    for reply in replies:
        jsonschema.validate(json.loads(reply["choices"][0]["message"]["content"]), SCHEMA)


@contextmanager
def server(source, state):
    env = os.environ | {"XDG_STATE_HOME": state}
    with gateway_process(source, env=env) as process, closing(Client(process.url)) as client:
        client.process = process
        yield client


def poll(is_done):
    while not is_done():
        time.sleep(0.1)


def beside(source, rounds):
    def as_a_batch(client, seed):
        batch = submit(client.sdk, jsonl(extractions(128, seed), CHAT), CHAT)
        poll(lambda: ended(client.sdk, batch))
        return [
            it["response"]["body"] for it in results(client.sdk, waited(client.sdk, batch)).values()
        ]

    def from_clients(client, seed):
        def ask(body):
            with closing(Client(client.url)) as own:
                return own.post(body).json()

        with ThreadPoolExecutor(64) as threads:
            return [*threads.map(ask, extractions(128, seed))]

    def seconds(run, client, seed):
        start, replies = time.perf_counter(), run(client, seed)
        took = time.perf_counter() - start
        check(replies)
        return took

    def chat(client, words):
        time.sleep(chance.uniform(0.3, 0.6))
        body = {"messages": user(passage(chance, words)), "max_tokens": 48, "ignore_eos": True}
        start, [answer] = (
            time.perf_counter(),
            stream_all(client.url, [body | {"prompt_lookup": False}]),
        )
        return answer.first_token, time.perf_counter() - start

    chance = random.Random(0)
    with tempfile.TemporaryDirectory() as state, server(source, state) as client:
        seconds(as_a_batch, client, 0)
        alone, clients, later = (
            seconds(it, client, 1 + at)
            for at, it in enumerate([as_a_batch, from_clients, as_a_batch])
        )
        print(f"a batch: {clients / alone:.2f} x the speed of 64 clients")
        print(f"a batch just after other requests: {clients / later:.2f} x")
        for words in (10, 300):
            quiet = [chat(client, words) for _ in range(rounds)]
            batch = submit(client.sdk, jsonl(extractions(2000, words), CHAT), CHAT)
            busy = [chat(client, words) for _ in range(rounds)]
            waited(client.sdk, client.sdk.batches.cancel(batch.id))
            for at, name in enumerate(("first", "last")):
                one, other = (statistics.median(it[at] for it in runs) for runs in (quiet, busy))
                title = f"a chat of {words} words, to its {name} token"
                print(f"{title}: {one:.3f} s alone, {other / one:.2f} x beside a batch")


def kills(source):
    for count, kills in [(1000, 0), (10_000, 2)]:
        with tempfile.TemporaryDirectory() as state:
            batch, peaks, start = None, [], time.perf_counter()
            for life in range(1, kills + 2):
                with server(source, state) as client, peak_memory(client.process) as memory:
                    sdk, goal = client.sdk, count * life // (kills + 1)
                    batch = batch or submit(sdk, jsonl(extractions(count, 0), CHAT), CHAT)
                    while (
                        sum(sdk.batches.retrieve(batch.id).request_counts.to_dict().values())
                        < count + goal
                    ):
                        time.sleep(0.5)
                    peaks.append(max(memory))
                    if life <= kills:
                        client.process.popen.kill()
                    else:
                        found = results(sdk, waited(sdk, batch))
                        peaks.append(max(memory))
        assert found.keys() == {*map(str, range(count))}
        check(it["response"]["body"] for it in found.values())
        took = time.perf_counter() - start
        memory = f"at most {max(peaks) / 1e6:.0f} MB"
        print(f"{count} lines, each once, after {kills} kills: {took:.0f} s, {memory}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--only", choices=("beside", "kills"))
    parser.add_argument("--rounds", type=int, default=7)
    flags = parser.parse_args()
    if flags.only != "kills":
        beside(flags.source, flags.rounds)
    if flags.only != "beside":
        kills(flags.source)


if __name__ == "__main__":
    main()
