"""What tools add to the time of a token: python -m benchmarks.tools [SOURCE]"""

import argparse
import json
import os

import httpx

from benchmarks.racing import print_ratios, race
from tests.support.agents import tool
from tests.support.process import gateway_process
from tests.support.reference import SMOL
from tests.support.schemas import record
from tests.support.server import user

TOKENS = 128
TEXT = {"type": "string", "minLength": 2000}
TOOLS = [tool("write", record(text=TEXT)), *(tool(f"other_{n}", record(a=TEXT)) for n in range(4))]
CHAT = {"messages": user("Tell me a long story about a ferry."), "tools": TOOLS}
USUAL = {"max_tokens": TOKENS, "min_tokens": TOKENS, "temperature": 0, "stream": True}
USUAL["prompt_lookup"] = False


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", nargs="?", default=SMOL)
    parser.add_argument("--rounds", type=int, default=15)
    flags = parser.parse_args()
    # Feeding a call's forced tokens together would hide what its masks cost.
    models = {"m": {"source": flags.source, "jump_forward": False}}
    env = os.environ | {"GATEWAY_MODELS": json.dumps(models)}
    with gateway_process(env=env) as server, httpx.Client(base_url=server.url) as http:
        # The same prompt, since a longer one makes every token slower, whatever it holds.
        prompt = http.post("/tokenize", json=CHAT).json()["tokens"]

        def ask(path, body, *, calls=False):
            reply = http.post(path, json=USUAL | body, timeout=120).text
            assert '"finish_reason":"length"' in reply
            assert ('"tool_calls"' in reply) == calls

        chat = "/v1/chat/completions"
        choice = {"tool_choice": {"type": "function", "function": {"name": "write"}}}
        workloads = {
            "no tools": (TOKENS, lambda: ask("/v1/completions", {"prompt": prompt})),
            "text beside tools": (TOKENS, lambda: ask(chat, CHAT)),
            "a call": (TOKENS, lambda: ask(chat, CHAT | choice, calls=True)),
        }
        speeds = race(workloads, flags.rounds)
    print(f"{flags.source}, a prompt of {len(prompt)} tokens, {flags.rounds} rounds:")
    print_ratios(speeds, [("text beside tools", "no tools"), ("a call", "no tools")])


if __name__ == "__main__":
    main()
