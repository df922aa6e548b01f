"""Chat with a draft model, against llama-server: python -m benchmarks.drafts"""

import argparse
import json
import os
import re
import statistics
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

from benchmarks.draft_prompts import FILE, REPORTED, REWRITES, TUNING
from benchmarks.peers.contestants import Server, start_llama_server
from gateway import ModelSettings
from gateway_llama_cpp.options import Options
from gateway_llama_cpp.source import find_gguf
from tests.support.process import gateway_process
from tests.support.reference import SMOL
from tests.support.server import user

USUAL = {"temperature": 0.7, "top_p": 0.95, "max_tokens": 96}
PLAIN = "llama-server"


def first_turns(prompts, streams=1, **fields):
    """For each run, the bodies that are sent together."""
    bodies = [USUAL | {"messages": user(it), "seed": n, **fields} for n, it in enumerate(prompts)]
    return [bodies[at : at + streams] for at in range(0, len(bodies), streams)]


def rewrites():
    fields = {"prediction": {"type": "content", "content": FILE}, "max_tokens": 400}
    return first_turns(REWRITES, **fields)


def start_gateway(stack, flags, quantization, plugins=None):
    """As the README says to."""
    arguments = (flags.source, "--quantization", quantization, "--draft", flags.draft)
    env = os.environ | {"GATEWAY_PLUGINS": json.dumps(plugins or {})}
    return Server(stack.enter_context(gateway_process(*arguments, env=env)).url)


def start_peers(stack, flags, quantization, slots, draft_lengths):
    def gguf(source, quantization):
        return find_gguf(ModelSettings(source=source), Options(quantization=quantization))

    options = {PLAIN: []}
    for length in draft_lengths:
        drafting = ["-md", gguf(flags.draft, "q8_0"), "--spec-type", "draft-simple"]
        options[f"{PLAIN}, drafts of {length}"] = [*drafting, "--spec-draft-n-max", length]
    target = gguf(flags.source, quantization)
    return {
        name: start_llama_server(stack, flags.llama_server, target, ["-np", slots, *own])
        for name, own in options.items()
    }


def race(name, servers, runs):
    """The servers take turns on each run. Speed is tokens over the whole time, with the prefill."""
    tokens, seconds = defaultdict(list), defaultdict(list)
    for server in servers.values():
        server.ask([USUAL | {"messages": user("Say hello."), "max_tokens": 8}])
    for number, bodies in enumerate(runs):
        for each in list(servers)[:: 1 if number % 2 else -1]:
            began = time.perf_counter()
            tokens[each].append(sum(it.tokens for it in servers[each].ask(bodies)))
            seconds[each].append(time.perf_counter() - began)
    speeds = {it: [n / s for n, s in zip(tokens[it], seconds[it], strict=True)] for it in servers}
    whole = {it: sum(tokens[it]) / sum(seconds[it]) for it in servers}
    print(f"{name}: {whole['gateway']:.1f} tokens/s")
    for peer in list(servers)[1:]:
        ratios = [ours / it for ours, it in zip(speeds["gateway"], speeds[peer], strict=True)]
        print(
            f"  {whole['gateway'] / whole[peer]:.2f} x {peer}, at {whole[peer]:.1f}; by run, "
            f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", nargs="?", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft", default=SMOL)
    parser.add_argument("--llama-server", metavar="PATH", required=True)
    parser.add_argument("--only", metavar="REGEX", default="", help="of the workloads' names")
    parser.add_argument("--lengths", type=int, nargs="*", default=[1, 3], help="of its drafts")
    parser.add_argument("--tuning", action="store_true", help="use the other prompts")
    flags = parser.parse_args()
    prompts = TUNING if flags.tuning else REPORTED
    missing = {"missing": {"path": str(Path(__file__).with_name("missing_draft.py"))}}
    workloads = {
        "q8_0, one stream": ("q8_0", first_turns(prompts), flags.lengths, None),
        "q4, one stream": ("q4", first_turns(prompts), flags.lengths, None),
        "q8_0, four streams": ("q8_0", first_turns(prompts, 4), flags.lengths, None),
        "q8_0, a prediction": ("q8_0", rewrites(), flags.lengths[-1:], None),
        "q8_0, a draft that misses": ("q8_0", first_turns(prompts[:4]), [], missing),
    }
    for name, (quantization, runs, lengths, plugins) in workloads.items():
        if re.search(flags.only, name):
            with ExitStack() as stack:
                servers = {"gateway": start_gateway(stack, flags, quantization, plugins)}
                servers |= start_peers(stack, flags, quantization, len(runs[0]), lengths)
                race(name, servers, runs)


if __name__ == "__main__":
    main()
