"""MLX over HTTP, against mlx-lm's own generation: python -m benchmarks.mlx_speed"""

import argparse
from functools import partial

from mlx_lm import batch_generate, generate, load

from benchmarks.racing import complete, print_ratios, race
from tests.support.process import gateway_process
from tests.support.reference import SMOL


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", nargs="?", default=SMOL)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    flags = parser.parse_args()
    model, tokenizer = load(flags.source)
    tokenizer.eos_token_ids.clear()
    prompts, count = [[1000 + n] for n in range(8)], flags.tokens
    with gateway_process(flags.source, "--backend", "mlx") as process:
        workloads = {
            "one stream": (count, partial(complete, process.url, prompts[:1], count)),
            "mlx-lm": (count, partial(generate, model, tokenizer, prompts[0], max_tokens=count)),
            "eight streams": (8 * count, partial(complete, process.url, prompts, count)),
            "its batch": (
                8 * count,
                partial(batch_generate, model, tokenizer, prompts, max_tokens=count),
            ),
        }
        speeds = race(workloads, flags.rounds)
    print_ratios(speeds, [("one stream", "mlx-lm"), ("eight streams", "its batch")])


if __name__ == "__main__":
    main()
