"""What the gateway costs on top of llama.cpp: python -m benchmarks.serving [SOURCE]"""

import argparse
import ctypes
import json
import os
import random

import llama_cpp as llama
import numpy as np

from benchmarks.racing import complete, print_ratios, race
from gateway import ModelSettings
from gateway.settings.schema import DEFAULT_SOURCE
from gateway_common.cores import usable_cores
from gateway_llama_cpp.native import metadata
from gateway_llama_cpp.options import Options
from gateway_llama_cpp.source import find_gguf
from tests.support.process import gateway_process, peak_memory

PROMPT_TOKENS = 8
NEW_TOKENS = 128
CACHE_TOKENS = 8192
MB = 1e6
COMPARISONS = [
    ("one stream", "bare loop"),
    ("one stream, top-p", "bare loop"),
    ("one stream, 5 logprobs", "bare loop"),
    ("eight streams", "one stream"),
    ("bare loop of eight", "bare loop"),
    ("eight streams", "bare loop of eight"),
]


class BareLoop:
    """llama.cpp's C API and nothing else: decode, argmax, repeat."""

    def __init__(self, path, sequences):
        self.model = llama.llama_model_load_from_file(
            bytes(path), llama.llama_model_default_params()
        )
        self.vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(self.model))
        settings = llama.llama_context_default_params()
        settings.n_threads = settings.n_threads_batch = usable_cores()
        settings.n_seq_max, settings.n_ctx = sequences, 256 * sequences
        self.context = llama.llama_init_from_model(self.model, settings)
        self.batch = llama.llama_batch_ext_init(self.context)

    def generate(self, prompts):
        llama.llama_memory_clear(llama.llama_get_memory(self.context), False)
        feeds, start = prompts, 0
        for _ in range(NEW_TOKENS):
            llama.llama_batch_ext_clear(self.batch)
            rows = [self._add(sequence, start, tokens) for sequence, tokens in enumerate(feeds)]
            assert not llama.llama_process(
                self.context, llama.LLAMA_PROCESS_TYPE_DECODE, self.batch
            )
            start += len(feeds[0])
            feeds = [[self._best(row)] for row in rows]

    def _add(self, sequence, start, tokens):
        for position, token in enumerate(tokens, start):
            index = llama.llama_batch_ext_add_token(self.batch, sequence, token)
            llama.llama_batch_ext_set_pos(self.batch, index, ctypes.c_int32(position))
        llama.llama_batch_ext_set_output_logits(self.batch, index, True)
        return index

    def _best(self, row):
        logits = llama.llama_get_logits_ith(self.context, row)
        return int(np.ctypeslib.as_array(logits, (self.vocabulary,)).argmax())

    def cache_bytes(self):
        """Of the server's cache: keys and values, in 16 bits."""
        width = int(metadata(self.model, "llama.attention.key_length"))
        heads = llama.llama_model_n_head_kv(self.model)
        return CACHE_TOKENS * llama.llama_model_n_layer(self.model) * heads * width * 2 * 2


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", nargs="?", default=DEFAULT_SOURCE)
    parser.add_argument("--rounds", type=int, default=9)
    flags = parser.parse_args()
    path = find_gguf(ModelSettings(source=flags.source), Options())
    bare, bare_eight = BareLoop(path, 1), BareLoop(path, 8)
    seeded = random.Random(0)

    def fresh_prompt(length=PROMPT_TOKENS):
        return [seeded.randrange(100, bare.vocabulary) for _ in range(length)]

    def streams(count, length=PROMPT_TOKENS, **fields):
        complete(server.url, [fresh_prompt(length) for _ in range(count)], NEW_TOKENS, **fields)

    workloads = {
        "bare loop": (NEW_TOKENS, lambda: bare.generate([fresh_prompt()])),
        "one stream": (NEW_TOKENS, lambda: streams(1)),
        "one stream, top-p": (NEW_TOKENS, lambda: streams(1, temperature=1, top_p=0.9)),
        "one stream, 5 logprobs": (NEW_TOKENS, lambda: streams(1, logprobs=5)),
        "eight streams": (8 * NEW_TOKENS, lambda: streams(8)),
        "bare loop of eight": (
            8 * NEW_TOKENS,
            lambda: bare_eight.generate([fresh_prompt() for _ in range(8)]),
        ),
    }
    options = json.dumps({"m": {"source": flags.source, "options": {"cache_tokens": CACHE_TOKENS}}})
    with gateway_process(env=os.environ | {"GATEWAY_MODELS": options}) as server:
        # Fills the prefix cache, as on a server that has been up for a while.
        with peak_memory(server) as memory:
            streams(8, length=CACHE_TOKENS // 8 - NEW_TOKENS)
        speeds = race(workloads, flags.rounds, lambda: memory.append(server.memory()))

    print(f"{path.name}, {usable_cores()} threads, median and range of {flags.rounds} rounds")
    print_ratios(speeds, COMPARISONS)
    weights, cache = path.stat().st_size, bare.cache_bytes()
    print(
        f"peak memory {max(memory) / MB:.0f} MB: weights {weights / MB:.0f}, cache "
        f"{cache / MB:.0f}, the rest {(max(memory) - weights - cache) / MB:.0f}"
    )


if __name__ == "__main__":
    main()
