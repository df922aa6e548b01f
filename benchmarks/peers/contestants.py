"""The gateway and its peers. Each starts when it is first needed, and answers as `Answer`s."""

import json
import os
import re
import socket
import subprocess
import time
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import httpx
import psutil
import torch

from benchmarks.racing import Answer, stream_all
from gateway import ModelSettings
from gateway_common.cores import usable_cores
from gateway_llama_cpp.options import Options
from gateway_llama_cpp.source import find_gguf
from tests.support.process import gateway_process
from tests.support.reference import Reference

CONTEXT = 8192
# It is fastest with just the slots that a workload needs, and with no copies of them in RAM.
LLAMA_SERVERS = {
    "llama-server": ["-np", "1"],
    "llama-server, 2 slots": ["-np", "2"],
    "llama-server, 8 slots": ["-np", "8"],
    "llama-server, speculating": ["-np", "1", "--spec-type", "ngram-simple"],
}


class Server:
    def __init__(self, url, pid=None, **usual):
        self.url, self._usual = url, usual
        self._http = httpx.Client(base_url=url, timeout=600)
        self._process = pid and psutil.Process(pid)

    def ask(self, bodies, stagger=0):
        return stream_all(self.url, [self._usual | self._spelt(it) for it in bodies], stagger)

    def score(self, prompts, texts):
        """One request for each, as llama-cpp-python's server needs, and that takes only text."""
        fields = {"echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0}
        replies = (self._http.post("/v1/completions", json=fields | {"prompt": it}) for it in texts)
        scores = (each.json()["choices"][0]["logprobs"]["token_logprobs"] for each in replies)
        return [sum(each[-4:-1]) for each in scores]

    def memory(self):
        if not self._process:
            return 0
        with suppress(OSError):  # Linux keeps the true peak.
            status = Path(f"/proc/{self._process.pid}/status").read_text()
            return 1024 * int(re.search(r"VmHWM:\s*(\d+)", status)[1])
        return self._process.memory_info().rss

    def seconds_in_passes(self):
        """Since it was last asked."""
        return self._http.post("/stopwatch").json()

    def _spelt(self, body):
        return body


class LlamaServer(Server):
    def __init__(self, url, pid=None):
        super().__init__(url, pid, top_k=0, min_p=0)

    def _spelt(self, body):
        """Its `ignore_eos` forbids the end token, as `min_tokens` does."""
        return body | {"ignore_eos": "min_tokens" in body}


class Transformers:
    def __init__(self, reference):
        self._reference = reference

    def ask(self, bodies):
        model, prompts = self._reference.model, [each["prompt"] for each in bodies]
        longest = max(map(len, prompts))
        ids = torch.tensor([[0] * (longest - len(it)) + it for it in prompts], device=model.device)
        options = {
            "max_new_tokens": bodies[0]["max_tokens"],
            "min_new_tokens": bodies[0].get("min_tokens"),
            "num_beams": bodies[0].get("best_of", 1),
        }
        options |= {"do_sample": False, "pad_token_id": 0}
        rows = model.generate(ids, attention_mask=(ids != 0).long(), **options)[:, longest:]
        return [Answer(self._reference.decode(row), len(row), None) for row in rows]

    @torch.inference_mode()
    def score(self, prompts, texts):
        model, scores = self._reference.model, []
        for ids in prompts:
            rows = model(torch.tensor([ids], device=model.device)).logits[0, :-1].log_softmax(-1)
            scores.append(float(rows[range(len(rows)), ids[1:]][-3:].sum()))
        return scores

    def memory(self):
        return 0  # It has no process of its own.


class Contestants:
    def __init__(self, flags, stack):
        torch.set_num_threads(usable_cores())
        self._flags, self._stack = flags, stack
        self.quantization = flags.quantization
        self.reference = Reference(flags.source)
        self.reference.model.to(flags.device, getattr(torch, flags.dtype))
        self.started, self.first_token_seconds, self.peak_memory = {}, {}, {}

    def has(self, name):
        if name in LLAMA_SERVERS:
            return bool(self._flags.llama_server)
        return name != "llama-cpp-python" or bool(self._flags.python_server)

    def __getitem__(self, name):
        name = name.removesuffix(", not speculating")
        if name not in self.started:
            began, self.started[name] = time.perf_counter(), self._start(name)
            if name != "llama-cpp-python":
                self.started[name].ask([{"prompt": [100], "max_tokens": 1}])
            self.first_token_seconds[name] = time.perf_counter() - began
            if name == "gateway" and self._flags.full_cache:
                self.started[name].ask(
                    [{"prompt": [101 + n] * 256, "max_tokens": 1} for n in range(CONTEXT // 256)]
                )
        return self.started[name]

    def note_memory(self):
        for name, each in self.started.items():
            self.peak_memory[name] = max(self.peak_memory.get(name, 0), each.memory())

    @cached_property
    def _gguf(self):
        options = Options(quantization=self.quantization)
        return find_gguf(ModelSettings(source=self._flags.source), options)

    def _start(self, name):
        flags = self._flags
        if name == "transformers":
            return Transformers(self.reference)
        if name == "llama-cpp-python":
            return Server(flags.python_server)
        if name in LLAMA_SERVERS:
            return start_llama_server(
                self._stack, flags.llama_server, self._gguf, LLAMA_SERVERS[name]
            )
        model = {"source": str(self._gguf)}
        plugins = {"stopwatch": {"path": str(Path(__file__).with_name("stopwatch.py"))}}
        if name == "gateway on torch":
            plugins = {}
            options = {"device": flags.device, "dtype": flags.dtype}
            model = {"source": flags.source, "backend": "torch", "options": options}
        env = os.environ | {"GATEWAY_MODELS": json.dumps({"m": model})}
        env |= {"GATEWAY_PLUGINS": json.dumps(plugins)}
        process = self._stack.enter_context(gateway_process(env=env))
        return Server(process.url, process.popen.pid)


def start_llama_server(stack, given, gguf, options, *, tuned=True):
    """`given` is the program's path, or the URL of one that is running."""
    if "://" in given:
        return LlamaServer(given)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [given, "-m", gguf, "--port", port, "-t", usable_cores(), *options]
    command += ["-c", CONTEXT, "-fa", "on", "--cache-ram", "0"] if tuned else []
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = stack.enter_context(subprocess.Popen(map(str, command), **quiet))
    stack.callback(process.terminate)
    url = f"http://127.0.0.1:{port}"
    with httpx.Client() as http:
        while process.poll() is None:
            with suppress(httpx.TransportError):
                if http.get(f"{url}/health").is_success:
                    return LlamaServer(url, process.pid)
            time.sleep(0.02)
    raise SystemExit(f"llama-server did not start: {command}")
