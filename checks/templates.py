"""Runs a folder of real chat templates: python -m checks.templates FOLDER [NAME...]

llama.cpp has such a folder, models/templates.
"""

import random
import sys
from collections import Counter, defaultdict
from pathlib import Path

from gateway.testing.scripted import ScriptedBackend, ScriptedRunner
from tests.support.conversations import lost_words, random_chat
from tests.support.server import running
from tests.support.templates import calls, prompts

CONVERSATIONS = 100


def check_conversations(client):
    for seed in range(CONVERSATIONS):
        chat = random_chat(random.Random(seed))
        prompt = prompts.ours(client, "m", chat)
        yield (
            f"seed {seed}",
            "REFUSED" if not prompt else "LOSES WORDS" if lost_words(chat, prompt) else "whole",
        )


def main(folder, *names):
    counts, kinds = defaultdict(Counter), defaultdict(list)
    for path in sorted(Path(folder).glob("*.jinja")):
        if names and not any(name in path.stem for name in names):
            continue
        source = path.read_text()
        models = {"m": {"source": "runner", "backend": "scripted", "chat_template": source}}
        backends = {"scripted": ScriptedBackend(runner=ScriptedRunner())}
        with running({"models": models}, backends) as client:
            if not prompts.ours(client, "m", {"messages": [{"role": "user", "content": "Hi"}]}):
                kinds["not for chat"].append(path.stem)
                continue
            results = {
                "prompts": list(prompts.compare(client, "m", source)),
                "conversations": list(check_conversations(client)),
            }
        kind, results["calls"] = calls.check(source)
        kinds[kind].append(path.stem)
        for check, verdicts in results.items():
            counts[check].update(verdict for _, verdict in verdicts)
            if faults := [f"{verdict}: {case}" for case, verdict in verdicts if verdict.isupper()]:
                print(f"{path.stem}, {len(faults)} {check}: {'; '.join(faults[:3])}", flush=True)
    for check, count in counts.items():
        print(f"{check}: {dict(count)}")
    for kind, members in kinds.items():
        print(f"{kind}: {len(members)}", *members if kind != "native" else ())
    return any(verdict.isupper() for count in counts.values() for verdict in count)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
