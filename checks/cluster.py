"""A batch on two Ray replicas on three hosts, of which one is cut off: scripts/cluster-check."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from tests.support.batches import jsonl, results, submit, waited
from tests.support.checkpoints import byte_tokenizer, save_checkpoint
from tests.support.process import serving_process

HEAD, PORT, LINES = "10.77.0.1", 6379, 1500
# Ray's own command would also start a process that asks the clouds' metadata addresses.
RAY = """from unittest.mock import patch
from ray.scripts.scripts import main
with patch("ray._private.node.Node.start_api_server"):
    main()"""


def ip(command):
    subprocess.run(["ip", *command.split()], check=True)


def connect_hosts():
    """This namespace is the first host."""
    ip("link set lo up")
    ip("link add hub type bridge")
    ip(f"address add {HEAD}/24 dev hub")
    ip("link set hub up")
    for n in (2, 3):
        ip(f"netns add host{n}")
        ip(f"link add cable{n} type veth peer name eth0 netns host{n}")
        ip(f"link set cable{n} master hub up")
        for command in (
            "link set lo up",
            f"address add 10.77.0.{n}/24 dev eth0",
            "link set eth0 up",
        ):
            ip(f"-n host{n} {command}")


def start_node(folder, n):
    own = [
        "--head",
        f"--port={PORT}",
        "--num-cpus=0",
        "--include-dashboard=false",
        f"--temp-dir={folder}",
    ]
    own = own if n == 1 else [f"--address={HEAD}:{PORT}", "--num-cpus=1"]
    inside = [] if n == 1 else ["ip", "netns", "exec", f"host{n}"]
    options = [f"--node-ip-address=10.77.0.{n}", "--object-store-memory=100000000", "--block"]
    log = Path(folder, f"host{n}.log")
    command = [*inside, sys.executable, "-c", RAY, "start", *own, *options]
    with log.open("w") as file:
        node = subprocess.Popen(command, stdout=file, stderr=file)
    while "Ray runtime started" not in log.read_text():
        assert node.poll() is None, log.read_text()
        time.sleep(0.2)


def sent_by(n):
    for line in Path("/proc/net/dev").read_text().splitlines():
        if line.strip().startswith(f"cable{n}:"):
            return int(line.partition(":")[2].split()[0])


def main():
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", HF_HUB_OFFLINE="1", PYTHONUNBUFFERED="1")
    connect_hosts()
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        os.environ.update(XDG_STATE_HOME=folder, XDG_CACHE_HOME=folder)
        for n in (1, 2, 3):
            start_node(folder, n)
        source = save_checkpoint(Path(folder, "model"), byte_tokenizer())
        model = {"source": str(source), "options": {"threads": 1}, "replicas": {"min": 2, "max": 2}}
        config = {"models": {"tiny": model}, "server": {"ray": f"{HEAD}:{PORT}"}}
        client = stack.enter_context(serving_process(config))
        # Each line can have only its own number as its answer.
        bodies = [{"prompt": f"{at} is", "guided_choice": [str(at)]} for at in range(LINES)]
        before, batch = [sent_by(n) for n in (2, 3)], submit(client.sdk, jsonl(bodies))
        while (done := client.sdk.batches.retrieve(batch.id).request_counts.completed) < LINES // 3:
            time.sleep(0.2)
        traffic = [sent_by(n) - start for n, start in zip((2, 3), before, strict=True)]
        assert min(traffic) > max(traffic) / 4, f"One replica had most of the work: {traffic}"
        ip("link set cable3 down")
        print(f"The third host is cut off, after {done} of {LINES} lines.", flush=True)
        start = time.monotonic()
        try:
            found = results(client.sdk, waited(client.sdk, batch, 300))
        except AssertionError:
            print(client.sdk.batches.retrieve(batch.id), client.process.log.read_text()[-4000:])
            raise
        texts = {
            name: it["error"] or it["response"]["body"]["choices"][0]["text"]
            for name, it in found.items()
        }
        assert texts == {str(at): str(at) for at in range(LINES)}
        print(f"Each line was answered once, and rightly, {time.monotonic() - start:.0f} s later.")


if __name__ == "__main__":
    main()
