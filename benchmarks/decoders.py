"""What each decoder adds to the time of a token: python -m benchmarks.decoders [SOURCE]"""

import argparse
from functools import partial
from pydoc_data.topics import topics

import httpx

from benchmarks.racing import complete, print_ratios, race
from tests.support.process import gateway_process
from tests.support.reference import SMOL

TOKENS = 32
USUAL = {"temperature": 0.8, "seed": 1}
LONG_STRING = {"guided_json": {"type": "string", "minLength": 600}, "ignore_eos": False}
FIELDS = {
    "no field": {},  # It shows the noise.
    "bad_words": {
        "bad_words": ["tapestry", "delve", "a testament to", *(f"x{n}" for n in range(97))]
    },
    "DRY": {"dry_multiplier": 0.8},
    "no_repeat_ngram_size": {"no_repeat_ngram_size": 3},
    "XTC": {"xtc_probability": 0.5},
    "top_n_sigma": {"top_n_sigma": 1.0},
    "typical_p": {"typical_p": 0.9},
    "allowed_token_ids": {"allowed_token_ids": list(range(0, 4000, 2))},
    "token_healing": {"token_healing": True},
    "repetition_detection": {"repetition_detection": {"max_pattern_size": 64, "min_count": 64}},
    "watermark": {"watermark": True},
    "confidence": {"confidence": True},
    "guidance": {"guidance_scale": 1.5, "negative_prompt": "Once upon a time"},
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", nargs="?", default=SMOL)
    parser.add_argument("--context", type=int, default=32, help="tokens of prompt, which is cached")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--only", nargs="+", choices=FIELDS, default=list(FIELDS))
    flags, secret = parser.parse_args(), "plugins.watermark.secret=that of a benchmark"
    with gateway_process(flags.source, "--set", secret) as server:
        text = " ".join(" ".join(topics.values()).split())[: 8 * flags.context]
        ids = httpx.post(f"{server.url}/tokenize", json={"prompt": text}).json()["tokens"]
        ask = partial(complete, server.url, [ids[: flags.context]], TOKENS, **USUAL)
        # In pairs, since a shared machine's speed drifts within seconds.
        for name in flags.only:
            plain = partial(ask, **LONG_STRING) if name == "confidence" else ask
            pair = {"plain": (TOKENS, plain), name: (TOKENS, partial(plain, **FIELDS[name]))}
            print_ratios(race(pair, flags.rounds), [(name, "plain")])


if __name__ == "__main__":
    main()
