"""100 documents, against transformers: python -m benchmarks.rerank [SOURCE]"""

import argparse
import random
from contextlib import ExitStack
from functools import partial
from pydoc_data.topics import topics

import httpx
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from benchmarks.racing import print_ratios, race
from tests.support.process import gateway_process
from tests.support.server import BACKENDS

QUERY, BATCH = "How are exceptions handled in a try statement?", 32


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", nargs="?", default="cross-encoder/ms-marco-MiniLM-L6-v2")
    parser.add_argument("--rounds", type=int, default=7)
    flags = parser.parse_args()
    words, chance = " ".join(topics.values()).split(), random.Random(0)
    documents = [" ".join(words[at * 200 :][: chance.randint(20, 120)]) for at in range(100)]
    tokenizer = AutoTokenizer.from_pretrained(flags.source)
    model = AutoModelForSequenceClassification.from_pretrained(flags.source)
    options = {"padding": True, "truncation": "only_second", "return_tensors": "pt"}

    @torch.inference_mode()
    def by_transformers(texts):
        batches = (texts[at : at + BATCH] for at in range(0, len(texts), BATCH))
        return torch.cat(
            [model(**tokenizer([QUERY] * len(it), it, **options)).logits for it in batches]
        )

    def by_us(url):
        body = {"query": QUERY, "documents": documents, "truncate": True}
        return http.post(f"{url}/v1/rerank", json=body).json()["results"]

    runs = {
        "transformers": partial(by_transformers, documents),
        "transformers, sorted": partial(by_transformers, sorted(documents, key=len)),
    }
    with ExitStack() as stack:
        http, expected = (
            stack.enter_context(httpx.Client(timeout=600)),
            runs["transformers"]().sigmoid(),
        )
        for backend in BACKENDS:
            server = stack.enter_context(gateway_process(flags.source, "--backend", backend))
            runs[backend] = partial(by_us, server.url)
            gap = max(
                abs(it["relevance_score"] - expected[it["index"]].item()) for it in runs[backend]()
            )
            print(f"{backend}: scores within {gap:.1g}")
        tokens = sum(len(tokenizer.encode(QUERY, each)) for each in documents)
        speeds = race({name: (tokens, run) for name, run in runs.items()}, flags.rounds)
    print_ratios(speeds, [(it, peer) for it in BACKENDS for peer in runs if peer not in BACKENDS])


if __name__ == "__main__":
    main()
