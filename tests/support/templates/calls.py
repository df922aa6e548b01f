"""Whether the grammar admits the calls that a template renders, and the parser returns them."""

import random
import re
from contextlib import suppress

import jinja2

from gateway.testing.scripted import ScriptedBackend
from gateway_reasoning.markers import find_markers
from gateway_tools.template import Template
from tests.support.calls import (
    ARGUMENTS,
    ESCAPED,
    QUESTION,
    Reciter,
    recite,
    rendered,
    tools_for,
    vocabulary_for,
)
from tests.support.plugins import plugin
from tests.support.server import running
from tests.support.templates.turns import check_turns


def cases():
    """Each has a name, the keys of the tool's schema, and the calls."""
    for key, (_, value) in ARGUMENTS.items():
        yield key, [key], [("read_file", {key: value})]
    yield "escapes", ["path"], [("read_file", {"path": ESCAPED})]
    yield "no arguments", ["path"], [("read", {})]
    yield "two calls", ["path"], [("read_file", {"path": "a"}), ("read", {})]
    keys = ["path", "offset", "force", "mode", "tags", "ratio"]
    for seed in range(5):
        chance = random.Random(seed)
        order = chance.sample(["path", *chance.sample(keys[1:], 3)], 4)
        yield f"order {seed}", keys, [("read_file", {key: ARGUMENTS[key][1] for key in order})]


def own_calls(text, format, name):
    """The part of a rendered turn from its first call to the end of its last."""
    start = min(at for each in format.starts(name) if (at := text.find(each)) >= 0)
    tails = (format.regex(it.partition("{arguments}")[2] + format.closing) for it in format.calls)
    ending = "|".join(tail or "}" for tail in tails)
    return re.match(f"(?s).*(?:{ending})", text[start:])[0]


def check(source):
    """How the template's calls are made, and each case's name and verdict."""
    runner, models, verdicts = Reciter(vocabulary_for(source)), [], []
    config = {"models": {"m": {"source": "runner", "backend": "scripted", "chat_template": source}}}
    spy = plugin(gateway_model_lifespan=lambda model: models.append(model))
    with running(config, {"scripted": ScriptedBackend(runner=runner), "spy": spy}) as client:
        template, markers = Template.of(models[0]), find_markers(models[0])
        format = template.format
        shown = format if template.shows_calls else None
        verdicts += check_turns(client, runner, source, shown, own_calls)
        if not format:
            return "fallback", verdicts
        if not template.shows_calls:
            return "native, with no past calls to check against", verdicts
        for name, keys, calls in cases():
            request, text = {"model": "m", "tools": tools_for(keys)}, None
            calls = calls if format.separator is not None else calls[:1]
            with suppress(jinja2.TemplateError, TypeError, ValueError, RecursionError):
                text = own_calls(rendered(source, calls, request["tools"]), format, calls[0][0])
            if not text:
                verdicts.append((name, "transformers cannot render it"))
                continue
            chat = {"messages": [{"role": "user", "content": QUESTION}], **request}
            prompt = runner.tokenizer.decode(
                client.http.post("/tokenize", json=chat).json()["tokens"]
            )
            if markers and prompt.rstrip().endswith(markers.opening):
                text = markers.closing + text
            found = recite(client, runner, text, **request)
            is_right = found == ("", "", calls, "tool_calls")
            verdicts.append(
                (
                    name if is_right else f"{name}: {text!r} {found}",
                    "equal" if is_right else "WRONG",
                )
            )
    return "native", verdicts
