"""Compares our prompts with transformers' on a folder of chat templates.

python -m tests.templates FOLDER. llama.cpp has such a folder, models/templates.
"""

import json
import sys
from collections import Counter
from pathlib import Path

import jinja2
from transformers.utils.chat_template_utils import render_jinja_template

from gateway.testing.scripted import TOKENIZER, ScriptedBackend, ScriptedRunner
from gateway_tools.formats import FALLBACK
from gateway_tools.history import EXAMPLE
from tests.support.schemas import record
from tests.support.server import running

CITY = record(city={"type": "string", "description": "Its name, as in <Zürich> & 'Bern'."})
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Look.", "parameters": CITY}}
    for name in ("get_weather", "get_time")
]


def conversations(arguments):
    """`arguments` writes those of a call: OpenAI's are text, and transformers' an object."""

    def calling(*cities):
        calls = [{"name": "get_weather", "arguments": arguments({"city": city})} for city in cities]
        made = [
            {"id": f"call0000{n}", "type": "function", "function": each}
            for n, each in enumerate(calls)
        ]
        results = [{"role": "tool", "tool_call_id": each["id"], "content": "21°"} for each in made]
        return [question, {"role": "assistant", "content": "", "tool_calls": made}, *results]

    system = {"role": "system", "content": "Be brief."}
    question = {"role": "user", "content": ' Is it "warm" in <Zürich>?\n'}
    answer = {"role": "assistant", "content": "Yes. ", "reasoning_content": "It is June."}
    return {
        "plain": {"messages": [question]},
        "system": {"messages": [system, question]},
        "turns": {"messages": [system, question, answer, question]},
        "no thinking": {"messages": [question], "chat_template_kwargs": {"enable_thinking": False}},
        "continued": {"messages": [question, answer], "continue_final_message": True},
        "tools": {"messages": [system, question], "tools": TOOLS},
        "a call": {"messages": calling("Zürich"), "tools": TOOLS},
        "two calls": {"messages": [*calling("Zürich", "Bern"), answer, question], "tools": TOOLS},
    }


def theirs(source, messages, chat_template_kwargs=None, **options):
    options["add_generation_prompt"] = not options.get("continue_final_message")
    options |= {**TOKENIZER.template_variables, **(chat_template_kwargs or {})}
    try:
        return render_jinja_template([messages], chat_template=source, **options)[0][0]
    except (jinja2.TemplateError, TypeError, ValueError):
        return None


def ours(client, model, body):
    reply = client.http.post("/tokenize", json={"model": model, **body})
    assert reply.status_code in (200, 400), reply.text
    return TOKENIZER.decode(reply.json()["tokens"]) if reply.is_success else None


def verdict(found, expected):
    if found == expected:
        return "equal" if found else "both refuse"
    if found and FALLBACK.spell([EXAMPLE]) in found:
        return "fallback"
    return "only transformers refuses" if expected is None else "DIFFERENT"


def main(folder):
    sources = {path.stem: path.read_text() for path in sorted(Path(folder).glob("*.jinja"))}
    models = {
        name: {"source": "runner", "backend": "scripted", "chat_template": source}
        for name, source in sources.items()
    }
    counts = Counter()
    with running(
        {"models": models}, {"scripted": ScriptedBackend(runner=ScriptedRunner())}
    ) as client:
        for name, source in sources.items():
            for (kind, body), plain in zip(
                conversations(json.dumps).items(), conversations(dict).values(), strict=True
            ):
                counts[result := verdict(ours(client, name, body), theirs(source, **plain))] += 1
                if result not in ("equal", "both refuse"):
                    print(f"{result}: {name}, {kind}")
    print(f"{len(sources)} templates: {dict(counts)}")
    return counts["DIFFERENT"]


if __name__ == "__main__":
    sys.exit(bool(main(sys.argv[1])))
