"""Whether a trained model's calls come back as calls: python -m benchmarks.tool_calls

Each turn is asked twice, greedily: as a raw prompt that transformers renders, and as a chat.
"""

import argparse
import json
import re
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from transformers import AutoTokenizer

from benchmarks.tool_tasks import TASKS
from tests.support.agents import gist, streamed
from tests.support.process import serving_process
from tests.support.server import user

CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)
USUAL = {"temperature": 0, "max_tokens": 1024}


def calls_in(text):
    found = []
    for written in CALL.findall(text):
        try:
            call = json.loads(written)
            found.append((call["name"], call["arguments"]))
        except (ValueError, KeyError):
            found.append(("malformed", written))
    return found


def run(client, tokenizer, number, thinks):
    """Counts what happened in one task. Each is streamed with one setting of `thinks`."""
    task, counts = TASKS[number], Counter()
    is_streamed, switch = (number + thinks) % 2, {"enable_thinking": thinks}
    raw, chat = user(task.question), user(task.question)
    for turn in range(2 if task.result else 1):
        ids = tokenizer.apply_chat_template(
            raw, task.tools, add_generation_prompt=True, return_dict=False, **switch
        )
        text = client.text(prompt=ids, **USUAL)
        body = {"messages": chat, "tools": task.tools, "chat_template_kwargs": switch, **USUAL}
        reply = streamed(client, **body) if is_streamed else client.reply(**body)
        thought, content, made, reason = gist(choice := reply["choices"][0])
        theirs = calls_in(text)
        ours = [(name, json.loads(it)) for name, it in made] if reason == "tool_calls" else []
        if ours != theirs or not (ours or turn):
            print(f"{task.question} {switch}\n  raw: {text[-400:]!r}")
            print(f"  chat: {content[-200:]!r} {ours}", flush=True)
        counts["calls in raw replies"] += len(theirs)
        counts["of those, returned with the same arguments"] += sum(it in ours for it in theirs)
        counts["calls returned"] += len(ours)
        counts["replies"] += 1
        counts["replies with several calls"] += len(ours) > 1
        counts["replies with thinking"] += bool(thought)
        counts["replies with a marker in their content"] += bool(
            re.search("</?(tool_c|think)", content)
        )
        if turn:
            counts["second turns"] += 1
            counts["second turns that use the result"] += task.fact in content
        if not (ours and theirs):
            break
        calls = [
            {"id": it["id"], "type": "function", "function": {"name": name, "arguments": given}}
            for it, (name, given) in zip(choice["message"]["tool_calls"], made, strict=True)
        ]
        results = [
            {"role": "tool", "tool_call_id": it["id"], "content": task.result} for it in calls
        ]
        said = text.rpartition("</think>")[2].strip()
        raw = [*raw, {"role": "assistant", "content": said}, *results]
        chat = [*chat, {"role": "assistant", "content": content, "tool_calls": calls}, *results]
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", nargs="?", default="HuggingFaceTB/SmolLM3-3B")
    parser.add_argument("--clients", type=int, default=10)
    parser.add_argument("--thinking", choices=["off", "on"], nargs="+", default=["off", "on"])
    flags = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(flags.source)
    model = {"source": flags.source, "backend": "llama_cpp"}
    missing = 0
    with (
        serving_process({"models": {"m": model}}) as client,
        ThreadPoolExecutor(flags.clients) as pool,
    ):
        client.http.timeout, client.sdk = 3600, client.sdk.with_options(timeout=3600)
        for thinks in (each == "on" for each in flags.thinking):
            task = partial(run, client, tokenizer, thinks=thinks)
            counts = Counter()
            for each in pool.map(task, range(len(TASKS))):
                counts.update(each)
            print(f"{len(TASKS)} tasks, thinking {'on' if thinks else 'off'}:")
            print("".join(f"{count:6} {name}\n" for name, count in counts.items()), flush=True)
            missing += max(counts["calls in raw replies"] - counts["calls returned"], 0)
    return bool(missing)


if __name__ == "__main__":
    sys.exit(main())
