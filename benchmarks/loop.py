"""A loop of single tokens against one call: python -m benchmarks.loop [SOURCE]"""

import argparse
import random

from benchmarks.racing import print_ratios, race
from gateway import GenerationConfig, Pipeline
from gateway.settings.schema import DEFAULT_SOURCE

PROMPT_TOKENS, NEW_TOKENS = 32, 64
CONFIG = GenerationConfig(PROMPT_TOKENS + NEW_TOKENS, do_sample=False)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", nargs="?", default=DEFAULT_SOURCE)
    parser.add_argument("--backend", default="llama_cpp")
    parser.add_argument("--rounds", type=int, default=7)
    flags = parser.parse_args()
    seeded = random.Random(0)

    def fresh_prompt():
        return [seeded.randrange(100, 5000) for _ in range(PROMPT_TOKENS)]

    def whole(ids):
        # Drafts would save passes, which a loop of single tokens cannot.
        return pipeline.generate(ids, CONFIG, ignore_eos=True, prompt_lookup=False).token_ids

    def loop(ids):
        for _ in range(NEW_TOKENS):
            ids = [*ids, pipeline.model.generate_next_token(ids, CONFIG)]
        return ids[PROMPT_TOKENS:]

    with Pipeline(flags.source, backend=flags.backend, prompt_cache={"disk": False}) as pipeline:
        workloads = {
            "generate": (NEW_TOKENS, lambda: whole(fresh_prompt())),
            "token by token": (NEW_TOKENS, lambda: loop(fresh_prompt())),
        }
        speeds = race(workloads, flags.rounds)
        prompt = fresh_prompt()
        print("The tokens are equal." if whole(prompt) == loop(prompt) else "The tokens differ.")
    print_ratios(speeds, [("token by token", "generate")])


if __name__ == "__main__":
    main()
