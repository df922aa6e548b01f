"""A replica on Ray, against the same model in the front: python -m tests.benchmarks.workers"""

import tempfile
from functools import partial
from pathlib import Path

import psutil
import yaml

from tests.benchmarks.racing import complete, print_ratios, race
from tests.support.plugins import SLOW_BACKEND
from tests.support.process import gateway_process, on_local_ray
from tests.support.reference import SMOL

TOKENS, ROUNDS = 64, 5
MODELS = {
    "smol": {"source": SMOL, "options": {"threads": 1}},
    "scripted": {"source": "scripted", "backend": "slow", "options": {"delay": 0.01}},
}


def main():
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder) / "a.yaml"
        config.write_text(yaml.safe_dump({"models": MODELS, "plugins": SLOW_BACKEND}))
        with gateway_process("--config", config) as plain, on_local_ray("--config", config) as ray:
            workloads = {
                f"{streams} {name}": (
                    streams * TOKENS,
                    partial(complete, server.url, [*"abcdefgh"[:streams]], TOKENS, model="smol"),
                )
                for streams in (1, 8)
                for name, server in (("in the front", plain), ("on Ray", ray))
            }
            pairs = [(f"{streams} on Ray", f"{streams} in the front") for streams in (1, 8)]
            print_ratios(race(workloads, ROUNDS), pairs)

            front = psutil.Process(ray.popen.pid)
            before = sum(front.cpu_times()[:2])
            complete(ray.url, ["a"] * 8, 256, model="scripted")
            spent = sum(front.cpu_times()[:2]) - before
            print(f"The front spends {1000 * spent / (8 * 256):.2f} ms of CPU on a streamed token.")


if __name__ == "__main__":
    main()
