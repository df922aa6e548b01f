"""Agents' work, beside llama-server: python -m benchmarks.agents --llama-server PATH"""

import argparse
import ctypes
import os
import shlex
import statistics
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from itertools import groupby
from pathlib import Path
from pydoc_data.topics import topics

import httpx
import llama_cpp as llama
import numpy as np
import transformers

from benchmarks.agents.script import session
from benchmarks.peers.contestants import start_llama_server
from tests.support.gguf_files import as_gguf, convert
from tests.support.process import gateway_process
from tests.support.reference import SMOL
from tests.support.server import user
from tests.support.shapes import head_for, make_predictable, save_shape

OURS, DEFAULTS, TUNED = "gateway", "llama-server", "llama-server, tuned"
# Qwen3.5-0.8B's layers. A wider MLP makes up for SmolLM2's smaller vocabulary.
HYBRID = {
    "hidden_size": 1024,
    "intermediate_size": 6144,
    "num_hidden_layers": 24,
    "head_dim": 256,
    "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 6,
    "num_attention_heads": 8,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "initializer_range": 0.02,
    "max_position_embeddings": 8192,
}


@contextmanager
def serving(flags, name, gguf, tuning, ours=()):
    with ExitStack() as stack:
        if name == OURS:
            folder = f"prompt_cache.directory={flags.folder}/prompts-{flags.run}"
            env = os.environ | {"XDG_STATE_HOME": flags.folder}  # It has the prompts' secret.
            url = stack.enter_context(gateway_process(gguf, "--set", folder, *ours, env=env)).url
        else:
            options = ["-np", "1", *shlex.split(flags.tuning or tuning)] if name == TUNED else []
            url = start_llama_server(stack, flags.llama_server, gguf, options, tuned=False).url
        yield partial(ask, stack.enter_context(httpx.Client(base_url=url, timeout=900)))


def ask(http, body):
    """Its text, and its counts."""
    began, path = (
        time.perf_counter(),
        "/v1/chat/completions" if "messages" in body else "/v1/completions",
    )
    reply = http.post(path, json={"temperature": 0, **body}).raise_for_status().json()
    [choice], usage = reply["choices"], reply["usage"]
    counts = Counter(seconds=time.perf_counter() - began, generated=usage["completion_tokens"])
    counts["prefilled"] = usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"]
    text = choice["text"] if "text" in choice else choice["message"]["content"]
    if timings := reply.get("timings"):
        counts.update(
            drafted=timings.get("draft_n", 0), accepted=timings.get("draft_n_accepted", 0)
        )
    return text, counts


def agents(flags):
    """From the first request to the last reply, with the restart."""
    gguf, seconds = convert(flags.source, quantization="q8_0"), {}
    for name in flags.servers:
        total, began, flags.run = Counter(), None, time.time()
        for bodies in (list(run) for is_body, run in groupby(session(), bool) if is_body):
            with serving(flags, name, gguf, "--spec-type ngram-simple,ngram-mod") as send:
                began = began or time.perf_counter()
                for body in bodies:
                    total.update(counts := send(body)[1])
                    if flags.verbose:
                        print({key: round(it, 1) for key, it in counts.items()}, flush=True)
                seconds[name] = time.perf_counter() - began
        ratio = seconds[name] / seconds.get(OURS, seconds[name])
        print(
            f"{name}: {seconds[name]:.0f} s, {ratio:.2f} x the gateway's; prefilled "
            f"{total['prefilled']}, generated {total['generated']}",
            flush=True,
        )


def race(flags, gguf, tuning, bodies, ours=()):
    """`bodies(send, round)` may prepare the server, and gives the body to time."""
    with ExitStack() as stack:
        start = (serving(flags, name, gguf, tuning, ours) for name in flags.servers)
        servers = dict(zip(flags.servers, map(stack.enter_context, start), strict=True))
        results = {name: [] for name in servers}
        for number in range(flags.rounds):
            for name in list(servers)[:: 1 if number % 2 else -1]:
                results[name].append(servers[name](bodies(servers[name], number)))
    speeds = {
        name: [it["generated"] / it["seconds"] for _, it in results[name]] for name in servers
    }
    for name, own in results.items():
        ratios = np.divide(speeds[flags.servers[0]], speeds[name])
        same = sum(a[0] == b[0] for a, b in zip(own, results[flags.servers[0]], strict=True))
        total = sum((counts for _, counts in own), Counter())
        drafts = f"; accepted {total['accepted']} of {total['drafted']}" * bool(total["drafted"])
        print(
            f"{name}: {statistics.median(speeds[name]):.1f} tokens/s; the gateway runs at "
            f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}) x; "
            f"{same} of {len(own)} replies are the same{drafts}",
            flush=True,
        )


@cache
def hybrid(folder):
    """Its next token follows from its last, so it can quote. Its head is right 7 times in 10."""
    if not (path := Path(folder) / "hybrid-q8_0.gguf").exists():
        tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
        saved = save_shape(Path(folder) / "hybrid", tokenizer, "hybrid", window=None, **HYBRID)
        whole = as_gguf(make_predictable(saved, 50_000, 12), head_for(1024, 0.15))
        settings = llama.llama_model_quantize_default_params()
        settings.ftype = llama.LLAMA_FTYPE_MOSTLY_Q8_0
        assert not llama.llama_model_quantize(bytes(whole), bytes(path), ctypes.byref(settings))
    return path


def quoting(flags):
    """The prompt has the reply in it, and is cached."""

    @cache
    def quoted(number):
        with serving(flags, OURS, gguf, "") as send:
            body = {"prompt": [1000 + number], "max_tokens": 200, "ignore_eos": True}
            return (
                send.args[0]
                .post("/v1/completions", json=body | {"temperature": 0, "return_token_ids": True})
                .json()["choices"][0]["token_ids"]
            )

    def bodies(send, number):
        prompt = [1000 + number, *quoted(number), 1000 + number]
        send({"prompt": prompt, "max_tokens": 1})
        return {"prompt": prompt, "max_tokens": 200}

    gguf = hybrid(flags.folder)
    race(flags, gguf, "--spec-type ngram-simple", bodies, ["--set", "model.options.mtp=false"])


def head(flags):
    def bodies(_, number):
        return {"prompt": [2000 + number] * 4, "max_tokens": 128}

    race(flags, hybrid(flags.folder), "--spec-type draft-mtp", bodies)


def repeating(flags):
    things = ["a refrigerator", "a bicycle's gears", "a lighthouse", "a wind turbine", "a piano"]

    def bodies(send, number):
        question = f"Explain at length, step by step, how {things[number % 5]} works."
        send(body := {"messages": user(question), "max_tokens": 300})
        return body

    race(flags, convert(flags.source, quantization="q8_0"), "--spec-type ngram-mod", bodies)


def plain(flags):
    """At this temperature, no draft is right."""

    def bodies(_, number):
        sampling = {"temperature": 2, "top_k": 40, "top_p": 1, "min_p": 0, "seed": number}
        return {"prompt": f"{number}. Once upon", "max_tokens": 128, "ignore_eos": True, **sampling}

    race(flags, convert(SMOL), "", bodies)


def questions(flags):
    """Twenty about 1,000 fresh tokens: as one decision, or as chats of one token, one by one."""
    gguf, manual = (
        convert(flags.source, quantization="q8_0"),
        " ".join(topics["specialnames"].split()),
    )
    asked = [f"Does the text mention the number {n}?" for n in range(20)]
    with serving(flags, OURS, gguf, "") as ours, serving(flags, TUNED, gguf, "") as theirs:

        def decide(text):
            each = [{"type": "predicate", "instructions": it} for it in asked]
            ours.args[0].post(
                "/v1/decisions", json={"input": text, "questions": each}
            ).raise_for_status()

        def chat(text):
            for each in asked:
                theirs({"messages": user(f"{text}\n{each}\nAnswer Yes or No."), "max_tokens": 1})

        for number in range(flags.rounds):
            text, seconds = manual[4200 * number :][:4200], []
            prefill = {"messages": user(text), "max_tokens": 1}
            for run in (
                partial(ours, prefill),
                partial(decide, text),
                partial(theirs, prefill),
                partial(chat, text),
            ):
                began = time.perf_counter()
                run()
                seconds.append(round(time.perf_counter() - began, 1))
            print("Prefill + questions: gateway {} + {} s, llama-server {} + {} s".format(*seconds))


PARTS = {each.__name__: each for each in (agents, quoting, head, repeating, plain, questions)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", nargs="?", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--llama-server", metavar="PATH", required=True)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=["agents"])
    parser.add_argument(
        "--servers", nargs="+", choices=[OURS, DEFAULTS, TUNED], default=[OURS, DEFAULTS, TUNED]
    )
    parser.add_argument("--tuning", metavar="FLAGS", help="other flags for the tuned llama-server")
    parser.add_argument("--rounds", type=int, default=3, help="of all but the session")
    parser.add_argument("--folder", help="to keep the random model in")
    parser.add_argument("--verbose", action="store_true", help="print each request of the session")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        flags.folder = flags.folder or folder
        for name in flags.only:
            print(f"# {name}")
            flags.run = time.time()
            PARTS[name](flags)


if __name__ == "__main__":
    main()
