"""`gateway serve` as a process of its own."""

import json
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil

from tests.support.server import Client
from tests.support.upstream import answering, mock_upstream

COMMAND = [sys.executable, "-m", "gateway", "serve"]
PROMPTS_VARIABLE = "GATEWAY_PROMPT_CACHE__DIRECTORY"
PROXIES = ("http_proxy", "no_proxy")


@dataclass
class Process:
    popen: subprocess.Popen
    url: str
    log: Path

    def memory(self):
        return psutil.Process(self.popen.pid).memory_info().rss


@contextmanager
def gateway_process(*arguments, env=os.environ, **options):
    """It has an empty disk tier of its own, unless it is in a test, which has one already."""
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder) / "log"
        options["env"] = {PROMPTS_VARIABLE: folder, "XDG_STATE_HOME": folder, **env}
        with log.open("w") as file:
            popen = subprocess.Popen([*COMMAND, "--port", "0", *arguments], stderr=file, **options)
        try:
            while not (serving := re.search(r"Serving at (\S+)/v1", log.read_text())):
                assert popen.poll() is None, log.read_text()
                time.sleep(0.05)
            yield Process(popen, serving[1], log)
        finally:
            popen.terminate()
            popen.wait()


@contextmanager
def serving_process(config, **options):
    """The client has the `process`."""
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as file:
        json.dump(config, file)
        file.flush()
        with (
            gateway_process("--config", file.name, **options) as process,
            closing(Client(process.url)) as client,
        ):
            client.process = process
            yield client


def has_ended(process):
    """An orphan stays a zombie where the first process of a container does not reap."""
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@contextmanager
def on_local_ray(*arguments):
    """Left alone, Ray asks the clouds' metadata addresses. A mock proxy would get that instead."""
    asked = []
    with mock_upstream() as proxy:
        proxy.listing = lambda it: asked.append(it.path) or answering(404, {})(it)
        env = {name: value for name, value in os.environ.items() if name.lower() not in PROXIES}
        env |= dict(zip(PROXIES, (proxy.url.removesuffix("/v1"), "127.0.0.1"), strict=True))
        with gateway_process(*arguments, "--ray", "local", env=env) as process:
            yield process
    assert not asked


@contextmanager
def peak_memory(process):
    """Yields a list that ends up holding samples of the process's resident memory."""
    samples = [process.memory()]
    done = threading.Event()

    def sample():
        while not done.wait(0.05):
            samples.append(process.memory())

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        yield samples
    finally:
        done.set()
        thread.join()
