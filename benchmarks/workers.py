"""A model in another process, against one in the front: python -m benchmarks.workers"""

import argparse
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import psutil
import yaml

from benchmarks.racing import complete, print_ratios, race
from tests.support.plugins import SLOW_BACKEND
from tests.support.process import gateway_process, on_local_ray
from tests.support.reference import SMOL

TOKENS = 64


def start(stack, place, options):
    models = {
        "smol": {"source": SMOL, "options": options},
        "scripted": {"source": "scripted", "backend": "slow", "options": {"delay": 0.01}},
    }
    models = {name: model | {"isolate": place == "isolated"} for name, model in models.items()}
    config = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "a.yaml"
    config.write_text(yaml.safe_dump({"models": models, "plugins": SLOW_BACKEND}))
    serving = on_local_ray if place == "on Ray" else gateway_process
    return stack.enter_context(serving("--config", config))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ray", action="store_true", help="on Ray, in place of `isolate: true`")
    parser.add_argument("--rounds", type=int, default=40)
    flags = parser.parse_args()
    # Ray's own processes need a core.
    apart, options = ("on Ray", {"threads": 1}) if flags.ray else ("isolated", {})
    with ExitStack() as stack:
        servers = {place: start(stack, place, options) for place in ("in the front", apart)}
        workloads = {
            f"{streams} {place}": (
                streams * TOKENS,
                partial(complete, server.url, [*"abcdefgh"[:streams]], TOKENS, model="smol"),
            )
            for streams in (1, 8)
            for place, server in servers.items()
        }
        pairs = [(f"{streams} {apart}", f"{streams} in the front") for streams in (1, 8)]
        print_ratios(race(workloads, flags.rounds), pairs)

        front = psutil.Process(servers[apart].popen.pid)
        before = sum(front.cpu_times()[:2])
        complete(servers[apart].url, ["a"] * 8, 256, model="scripted")
        spent = sum(front.cpu_times()[:2]) - before
        print(f"The front spends {1000 * spent / (8 * 256):.2f} ms of CPU on a streamed token.")


if __name__ == "__main__":
    main()
