"""How well the watermark is found: python -m benchmarks.watermark [SOURCE]"""

import argparse
import random
from pydoc_data.topics import topics

import numpy as np

from gateway_watermark.scheme import p_value
from tests.support.reference import SMOL
from tests.support.server import running, user

THINGS = ["a lighthouse", "a lost dog", "a long winter", "a market", "an old map"]
LENGTHS, EDITED, SECRETS = (25, 50, 100, 200), (0.1, 0.2, 0.3), 20


def report(name, values):
    found = np.mean(np.array(values) < 1e-6)
    print(f"{name:28}median p {np.median(values):.0e}; under 1e-6: {found:.0%}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", nargs="?", default=SMOL)
    parser.add_argument("--temperature", type=float, default=0.7)
    flags, chance = parser.parse_args(), random.Random(0)
    config = {"models": {"m": {"source": flags.source}}, "prompt_cache": {"disk": False}}
    with running(config | {"plugins": {"watermark": {"secret": "a benchmark's secret"}}}) as client:
        tokenizer = client.gateway.models[0].tokenizer

        def detect(text):
            return client.http.post("/v1/watermark/detect", json={"text": text}).json()["p_value"]

        def start_of(text, length):
            ids = tokenizer.encode(text, control=False)[:length]
            return b"".join(tokenizer.pieces[it] for it in ids).decode(errors="ignore")

        def edited(text, share):
            words = text.split(" ")
            return " ".join(chance.choice(words) if chance.random() < share else it for it in words)

        asked = {"n": 4, "min_tokens": 200, "max_tokens": 200, "watermark": True, "seed": 0}
        asked["temperature"] = flags.temperature
        chats = (user(f"Write a story about {each}.") for each in THINGS)
        texts = [text for each in chats for text in client.texts(messages=each, **asked)]
        for length in LENGTHS:
            report(f"{length} tokens", [detect(start_of(it, length)) for it in texts])
        for share in EDITED:
            report(f"{share:.0%} of words replaced", [detect(edited(it, share)) for it in texts])
        # People wrote Python's manual, and it repeats itself.
        ids = tokenizer.encode(" ".join(" ".join(topics.values()).split()), control=False)
    passages = [ids[at : at + 200] for at in range(0, len(ids) - 200, 200)]
    values = np.array([p_value(b"%d" % n, it)[0] for n in range(SECRETS) for it in passages])
    for limit in (1e-2, 1e-3, 1e-6):
        print(f"Unmarked, under {limit:.0e}: {(values < limit).sum()} of {len(values)}")


if __name__ == "__main__":
    main()
