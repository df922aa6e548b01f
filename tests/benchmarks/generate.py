"""The torch backend against transformers' `generate`: python -m tests.benchmarks.generate"""

import argparse
import json
import os
import random

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from gateway_local.cores import usable_cores
from tests.benchmarks.racing import complete, print_ratios, race
from tests.support.process import gateway_process
from tests.support.reference import SMOL

ONE, EIGHT = [32], [8, 16, 24, 32, 48, 64, 96, 128]
NEW_TOKENS = 64


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", nargs="?", default=SMOL)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--rounds", type=int, default=7)
    flags = parser.parse_args()
    torch.set_num_threads(usable_cores())
    tokenizer = AutoTokenizer.from_pretrained(flags.source)
    model = AutoModelForCausalLM.from_pretrained(flags.source, dtype=flags.dtype).to(flags.device)
    seeded = random.Random(0)

    def fresh(lengths):
        return [seeded.choices(range(100, len(tokenizer)), k=length) for length in lengths]

    def generate(prompts):
        longest = max(map(len, prompts))
        ids = torch.tensor([[0] * (longest - len(each)) + each for each in prompts])
        ids = ids.to(flags.device)
        output = model.generate(
            ids,
            attention_mask=(ids != 0).long(),
            max_new_tokens=NEW_TOKENS,
            do_sample=False,
            eos_token_id=None,
            pad_token_id=0,
        )
        assert output.shape[1] == longest + NEW_TOKENS
        return tokenizer.batch_decode(output[:, longest:], skip_special_tokens=True)

    def serve(prompts):
        return complete(server.url, prompts, NEW_TOKENS)

    workloads = {
        "generate": (NEW_TOKENS, lambda: generate(fresh(ONE))),
        "one stream": (NEW_TOKENS, lambda: serve(fresh(ONE))),
        "generate, batch of 8": (8 * NEW_TOKENS, lambda: generate(fresh(EIGHT))),
        "eight streams": (8 * NEW_TOKENS, lambda: serve(fresh(EIGHT))),
    }
    options = {"device": flags.device, "dtype": flags.dtype}
    models = {"m": {"source": flags.source, "backend": "torch", "options": options}}
    with gateway_process(env=os.environ | {"GATEWAY_MODELS": json.dumps(models)}) as server:
        prompts = fresh(EIGHT)
        equal = sum(map(str.__eq__, serve(prompts), generate(prompts)))
        speeds = race(workloads, flags.rounds)

    print(f"{flags.source}, {flags.dtype} on {flags.device}, {usable_cores()} threads")
    print(f"{equal} of 8 texts are equal. Median and range of {flags.rounds} rounds:")
    print_ratios(speeds, [("one stream", "generate"), ("eight streams", "generate, batch of 8")])


if __name__ == "__main__":
    main()
