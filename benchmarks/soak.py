"""Mixed traffic, with every kind of mishap, on a real model: python -m benchmarks.soak"""

import argparse
import logging

import psutil

from tests.support.reference import SMOL
from tests.support.server import BACKENDS, float32, running
from tests.support.soak import Soak, soak_config


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", nargs="?", default=SMOL)
    parser.add_argument("--backend", choices=BACKENDS, default="llama_cpp")
    flags = parser.parse_args()
    logging.disable(logging.ERROR)
    model = float32(flags.source, flags.backend, threads=1)
    with running(
        soak_config(model, request_seconds=120) | {"prompt_cache": {"disk": False}}
    ) as client:
        soak = Soak(client, fault_rate=0.03, patience=2)
        for _ in range(2):
            outcomes = soak.run(1000, 64, kills=5)
            memory = psutil.Process().memory_info().rss
            print(dict(outcomes), soak.holdings(), f"{memory / 1e6:.0f} MB", flush=True)


if __name__ == "__main__":
    main()
