"""Mixed traffic, with disconnects and faults, on a real model: python -m tests.benchmarks.soak"""

import argparse
import logging

import psutil

from tests.support.reference import SMOL
from tests.support.server import BACKENDS, float32, running
from tests.support.soak import PLUGINS, Soak


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", nargs="?", default=SMOL)
    parser.add_argument("--backend", choices=BACKENDS, default="llama_cpp")
    flags = parser.parse_args()
    logging.disable(logging.ERROR)
    with running({"models": {"m": float32(flags.source, flags.backend)}}, PLUGINS) as client:
        soak = Soak(client, fault_rate=0.03, patience=2)
        for _ in range(3):
            outcomes = soak.run(100, 64)
            print(dict(outcomes), f"{psutil.Process().memory_info().rss / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
