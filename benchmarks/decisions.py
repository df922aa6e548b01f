"""How good and how fast decisions are: python -m benchmarks.decisions --clinc FOLDER

The folder has `data_full.json` and `domains.json` of CLINC150 (Larson et al., 2019), whose texts
crowd workers wrote. It is at https://github.com/clinc/oos-eval.
"""

import argparse
import json
import random
from pathlib import Path

import numpy as np

from gateway import Delta
from gateway_decisions.search import LOGPROBS
from tests.support.plugins import plugin
from tests.support.server import running, user

QUESTION = "What is this about?"
OPTIONS, TEXTS_AN_OPTION, BINS = 4, 5, 10


def tasks(folder):
    """For each of the ten domains, four of its intents, and test texts with the right place."""
    texts, chance = json.loads((folder / "data_full.json").read_bytes())["test"], random.Random(0)
    for intents in json.loads((folder / "domains.json").read_bytes()).values():
        chosen = chance.sample(intents, OPTIONS)
        own = ([(text, at) for text, it in texts if it == each] for at, each in enumerate(chosen))
        cases = [case for each in own for case in chance.sample(each, TEXTS_AN_OPTION)]
        yield [it.replace("_", " ") for it in chosen], cases


def by_letters(client, scores, options, cases):
    """For each text, the probabilities in each of the two orders that the server asks in."""
    question = {"type": "choice", "instructions": QUESTION}
    question["choices"] = [{"value": each} for each in options]
    for text, _ in cases:
        scores.clear()
        client.sdk.decisions.create(model="m", input=text, questions=[question])
        yield np.exp(scores) / np.exp(scores).sum(axis=1, keepdims=True)


def by_guided_choice(client, options, cases):
    """The options come first, as they would for many texts, so that they are prefilled once."""
    orders = []
    for listed in options, options[::-1]:
        task = f"What is this message about? Answer with only one of: {', '.join(listed)}."
        asked = {"guided_choice": listed, "temperature": 0}
        chats = (user(f'{task}\n\nMessage: "{text}"') for text, _ in cases)
        orders.append([options.index(client.text(messages=it, **asked)) for it in chats])
    return np.eye(OPTIONS)[np.transpose(orders)]


def report(name, chances, truth):
    """`chances` is by text, order and option."""
    picks, sure = chances.argmax(axis=2), chances.max(axis=2)
    right, bins = picks == np.c_[truth], np.minimum(sure * BINS, BINS - 1).astype(int)
    error = sum(abs((right - sure)[bins == it].sum()) for it in range(BINS)) / right.size
    flips = f"  flips {(picks[:, 0] != picks[:, -1]).mean():.3f}" * (picks.shape[1] > 1)
    print(f"{name:16}accuracy {right.mean():.3f}  calibration error {error:.3f}{flips}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", nargs="?", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--clinc", type=Path, required=True)
    parser.add_argument("--quantization", default="q4")
    flags, scores = parser.parse_args(), []

    async def record(events):
        async for event in events:
            if isinstance(event, Delta) and LOGPROBS in event.extra:
                scores.append(event.extra[LOGPROBS])
            yield event

    model = {"source": flags.source, "options": {"quantization": flags.quantization}}
    config = {"models": {"m": model | {"context_length": 2048}}, "prompt_cache": {"disk": False}}
    truth, letters, guided = [], [], []
    with running(config, {"record": plugin(gateway_transform=lambda: record)}) as client:
        for options, cases in tasks(flags.clinc):
            truth += [at for _, at in cases]
            letters += by_letters(client, scores, options, cases)
            guided += list(by_guided_choice(client, options, cases))
            print(f"After {len(truth)} texts:")
            report("both orders", np.mean(letters, axis=1, keepdims=True), truth)
            report("one order", np.array(letters), truth)
            report("guided_choice", np.array(guided), truth)


if __name__ == "__main__":
    main()
