"""Long conversations, beside llama-server: python -m benchmarks.conversations"""

import argparse
import os
import random
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import pairwise
from pathlib import Path

import httpx
import transformers

from benchmarks.peers.contestants import Server, start_llama_server
from gateway.settings.schema import DEFAULT_SOURCE
from tests.support.gguf_files import as_gguf, convert
from tests.support.long_conversations import CONVERSATIONS, Writer, prefilled
from tests.support.process import gateway_process
from tests.support.reference import SMOL
from tests.support.shapes import SHAPES, save_shape

GEMMA_3_12B_CACHE = {
    "num_hidden_layers": 48,
    "layer_types": (["sliding_attention"] * 5 + ["full_attention"]) * 8,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
}


class Servers:
    """With default settings. The gateway's disk tier starts empty, and lasts as the stack does."""

    def __init__(self, llama_server, gguf, stack):
        self._llama_server, self._gguf = llama_server, gguf
        self._prompts = stack.enter_context(tempfile.TemporaryDirectory())

    @contextmanager
    def gateway(self, context=None, *options):
        settings = [f"prompt_cache.directory={self._prompts}", *options]
        settings += [f"model.context_length={context}"] if context else []
        flags = (flag for setting in settings for flag in ("--set", setting))
        env = os.environ | {"XDG_STATE_HOME": str(self._prompts)}  # It has the prompts' secret.
        with gateway_process(self._gguf, *flags, env=env) as process:
            yield Server(process.url, process.popen.pid)

    @contextmanager
    def llama_server(self, context=None):
        with ExitStack() as stack:
            options = ["-c", context] if context else []
            yield start_llama_server(stack, self._llama_server, self._gguf, options, tuned=False)


@contextmanager
def client_of(start, context=None):
    with start(context) as server, httpx.Client(base_url=server.url, timeout=600) as http:
        yield http


def random_gguf(folder, shape, **config):
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    folder = save_shape(folder / shape, tokenizer, shape, window=1024, **config)
    return convert(folder) if shape == "plain" else as_gguf(folder), tokenizer


def prefill(flags, folder):
    print(
        "| tokens prefilled, over the least | model | gateway | llama-server |\n|---|---|---|---|"
    )
    for shape in SHAPES:
        gguf, tokenizer = random_gguf(folder, shape)
        for name, write in CONVERSATIONS.items():
            conversation = write(Writer(tokenizer, scale=1))
            with ExitStack() as stack:
                servers = Servers(flags.llama_server, gguf, stack)
                starts = (partial(client_of, it) for it in (servers.gateway, servers.llama_server))
                ours, theirs = (prefilled(conversation, start) for start in starts)
            least = conversation.least(tokenizer)
            print(f"| {name} | {shape} | {ours / least:.2f} | {theirs / least:.2f} |", flush=True)


def prompt_of(length, seed=0):
    return random.Random(seed).choices(range(100, 40000), k=length)


def seconds_for(http, prompt):
    began = time.perf_counter()
    http.post("/v1/completions", json={"prompt": prompt, "max_tokens": 1}).raise_for_status()
    return time.perf_counter() - began


def restart(flags, _):
    first = prompt_of(4000)
    for name in ("gateway", "llama_server"):
        with ExitStack() as stack:
            start = getattr(Servers(flags.llama_server, convert(flags.source), stack), name)
            with client_of(start) as http:
                seconds_for(http, first)
                began = time.perf_counter()
            leaving = time.perf_counter() - began
            with client_of(start) as http:
                seconds = seconds_for(http, first + prompt_of(20, seed=1))
        print(f"{name}: the first token takes {seconds:.2f} s, after an exit of {leaving:.2f} s")


def pause(flags, _):
    """The prompt comes from disk, and has one token left to feed."""
    prompt, body = prompt_of(4000), {"prompt": "Go", "max_tokens": 150, "min_tokens": 150}
    body |= {"stream": True, "prompt_lookup": False, "logprobs": 0}
    with ExitStack() as stack:
        start = Servers(flags.llama_server, convert(flags.source), stack).gateway
        with client_of(start) as http:
            seconds_for(http, prompt)
        http, times = stack.enter_context(client_of(start)), []
        thread = stack.enter_context(ThreadPoolExecutor())
        with http.stream("POST", "/v1/completions", json=body) as stream:
            for _ in filter(None, stream.iter_lines()):
                times.append(time.perf_counter())
                if len(times) == 50:
                    thread.submit(seconds_for, http, prompt)
    gaps = [1000 * (later - earlier) for earlier, later in pairwise(times)]
    usual = statistics.median(gaps[:49])
    print(f"A stream's usual pause is {usual:.0f} ms, and in a restore {max(gaps[49:]):.0f} ms")


def memory(flags, folder):
    gguf, _ = random_gguf(folder / "gemma", "windowed", **GEMMA_3_12B_CACHE)
    with ExitStack() as stack:
        servers = Servers(flags.llama_server, gguf, stack)
        # The weights are in float32, for which the gateway would choose such a cache too.
        ours = servers.gateway(16384, "model.options.kv_cache_type=f16")
        for name, starting in {
            "gateway": ours,
            "llama-server": servers.llama_server(16384),
        }.items():
            with starting as server:
                server.ask([{"prompt": prompt_of(20), "max_tokens": 4}])
                print(f"{name}: {server.memory() / 1e6:.0f} MB with Gemma 3 12B's KV cache")


PARTS = {each.__name__: each for each in (prefill, restart, pause, memory)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", nargs="?", default=DEFAULT_SOURCE, help="for restart and pause")
    parser.add_argument("--llama-server", metavar="PATH", required=True)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for name in flags.only:
            PARTS[name](flags, Path(folder))


if __name__ == "__main__":
    main()
