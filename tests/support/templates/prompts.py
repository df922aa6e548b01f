"""Our prompts, against those of transformers."""

import json

import jinja2

from gateway.testing.scripted import TOKENIZER
from gateway_tools.history import INSTRUCTIONS
from tests.support.lazy import chat_templates
from tests.support.schemas import record

CITY = record(city={"type": "string", "description": "Its name, as in <Zürich> & 'Bern'."})
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Look.", "parameters": CITY}}
    for name in ("get_weather", "get_time")
]
WORDS = ("Be brief.", "21°", "get_weather", "It is June.")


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
        return chat_templates.render_jinja_template([messages], chat_template=source, **options)[0][
            0
        ]
    except (jinja2.TemplateError, TypeError, ValueError):
        return None


def ours(client, model, body):
    reply = client.http.post("/tokenize", json={"model": model, **body})
    assert reply.status_code in (200, 400), reply.text
    return TOKENIZER.decode(reply.json()["tokens"]) if reply.is_success else None


def verdict(found, expected):
    if found == expected:
        return "equal" if found else "both refuse"
    if found and INSTRUCTIONS.partition("{")[0] in found:
        return "tools described by us"
    if found and expected and any(found.count(it) > expected.count(it) for it in WORDS):
        return "transformers drops words"
    return "only transformers refuses" if expected is None else "DIFFERENT"


def compare(client, name, source):
    """Yields each conversation's name and verdict."""
    pairs = zip(conversations(json.dumps).items(), conversations(dict).values(), strict=True)
    for (kind, body), plain in pairs:
        found = ours(client, name, body)
        result = verdict(found, theirs(source, **plain))
        thinking = {"chat_template_kwargs": {"enable_thinking": True}, **plain}
        is_on = result == "DIFFERENT" and found == theirs(source, **thinking)
        yield kind, "equal with thinking on" if is_on else result
