"""The same workloads on the gateway and on its peers: python -m benchmarks.peers"""

import argparse
import re
from contextlib import ExitStack
from pathlib import Path

from benchmarks.peers.contestants import Contestants
from benchmarks.peers.report import plot, table
from benchmarks.peers.workloads import Workloads


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", nargs="?", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--quantization", default="q8_0", help="for llama.cpp, on both sides")
    parser.add_argument("--llama-server", metavar="PATH_OR_URL")
    parser.add_argument("--python-server", metavar="URL", help="of `python -m llama_cpp.server`")
    parser.add_argument("--others", action="store_true", help="run the second table's workloads")
    parser.add_argument("--only", metavar="REGEX", default="", help="of the workloads' names")
    parser.add_argument("--device", default="cpu", help="for torch and transformers")
    parser.add_argument("--dtype", default="float32", help="for torch and transformers")
    parser.add_argument("--full-cache", action="store_true", help="fill our KV cache first")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--out", type=Path, default=Path("benchmark"), help="adds .md and .svg")
    flags = parser.parse_args()

    with ExitStack() as stack:
        contestants = Contestants(flags, stack)
        workloads = Workloads(contestants)
        races = [
            race
            for race in (workloads.other_races() if flags.others else workloads.main_races())
            if re.search(flags.only, race.name) and contestants.has(race.peer)
        ]
        for number in range(flags.rounds):
            for race in races:
                race.run(contestants, ours_first=number % 2 == 0)
            print(f"Round {number + 1} of {flags.rounds}", flush=True)
            flags.out.with_suffix(".md").write_text(text := table(races, contestants))
            plot(races, flags.out.with_suffix(".svg"))
    print(text)
    return any(race.disputed for race in races)


if __name__ == "__main__":
    raise SystemExit(main())
