"""The conformance suite and a benchmark on each GPU backend, as one report: scripts/gpu-check"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

BACKENDS = ("torch", "tensorrt_llm", "mlx")
SECONDS = 540


class Stages:
    """Each has a process of its own, so that it has the whole GPU and can fail alone."""

    def __init__(self, folder, tiny):
        self._arguments = [folder, "tiny" if tiny else "8B"]
        self._deadline = time.monotonic() + SECONDS
        self.failures = []

    def run(self, name, backend=""):
        print(f"Running {name} {backend}", flush=True)
        command = [sys.executable, "-m", "checks.gpu.stages", name, backend]
        with tempfile.NamedTemporaryFile("w+") as log, tempfile.NamedTemporaryFile("r") as result:
            command += [*self._arguments, result.name]
            process = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)
            try:
                ending = process.wait(max(self._deadline - time.monotonic(), 0))
            except subprocess.TimeoutExpired:
                ending = "no time left"
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
            if ending:
                tail = Path(log.name).read_text(errors="replace")[-3000:]
                self.failures.append(f"## {name} {backend} failed: {ending}\n\n```\n{tail}\n```")
            return {name: it for line in result for name, it in json.loads(line).items()}


def table(ours, peer):
    rows = (
        ("one stream", "the memory-bandwidth limit", peer.get("limit"), 0.65),
        ("64 streams, top-p", "transformers' continuous batching", peer.get("batch"), 2),
        ("64 streams, a schema on each", "the same without", ours.get("64 streams, top-p"), 0.85),
        ("4 beams after 1,000 tokens", "transformers", peer.get("beams"), 3),
    )
    lines = ["| workload | tokens/s | against | ratio | target |", "|---|---|---|---|---|"]
    for name, against, theirs, target in rows:
        speed = f"{ours[name]:.1f}" if name in ours else "-"
        ratio = f"{ours[name] / theirs:.2f}" if name in ours and theirs else "-"
        lines.append(f"| {name} | {speed} | {against} | {ratio} | {target} |")
    return "\n".join(lines)


def quoted(results):
    texts = (results[it] for it in ("log", "checks", "adapters", "kinds") if it in results)
    return "\n".join(["```", *texts, "```"])


def main():
    parser = argparse.ArgumentParser("scripts/gpu-check", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-report.md"))
    on_a_mac = "mlx" if sys.platform == "darwin" else None
    parser.add_argument("--only", choices=BACKENDS, default=on_a_mac)
    parser.add_argument("--tiny", action="store_true", help="a tiny model, which needs no GPU")
    flags = parser.parse_args()
    if not (installed := [it for it in BACKENDS if flags.only in (None, it) and find_spec(it)]):
        parser.error(f"{flags.only or 'torch'} is not installed. Set PYTHON to one that has it.")
    backends = [it for it in installed if it != "mlx"]
    with tempfile.TemporaryDirectory() as folder:
        stages = Stages(folder, flags.tiny)
        machine = stages.run("checkpoint") if backends else {}
        parts = ["# GPU check", machine.get("about", "")]
        if machine:
            peer = machine | stages.run("peer")
            for backend in backends:
                ours = stages.run("conformance", backend) | stages.run("serving", backend)
                ours |= stages.run("adapters", backend)
                ours |= stages.run("kinds", backend) if backend == "torch" else {}
                parts += [f"## {backend}", table(ours, peer), quoted(ours)]
        if "mlx" in installed:
            parts += ["## mlx", quoted(stages.run("kinds", "mlx"))]
    flags.out.write_text(report := "\n\n".join(parts + stages.failures) + "\n")
    print(report)
    return bool(stages.failures)


if __name__ == "__main__":
    raise SystemExit(main())
