"""Turns a Go template of one exchange, as older models have, into a Jinja template of a chat."""

import json
import re

ACTION = re.compile(r"(?:\s*\{\{-\s|\{\{)\s*(.*?)\s*(?:\s-\}\}\s*|\}\})", re.DOTALL)
FIELDS = {".System": "system", ".Prompt": "prompt", ".Response": "response"}
# As in Ollama, an exchange ends with the assistant's turn, and the last is cut after its response.
CHAT = """{%- macro exchange(system, prompt, response) %}WHOLE{% endmacro -%}
{%- macro last(system, prompt, response) %}CUT{% endmacro -%}
{%- set it = namespace(system="", user="", assistant="") -%}
{{- prompt_prefix -}}
{%- for message in messages -%}
{%- if message.role not in ("system", "user", "assistant") -%}
{{- raise_exception("it has no place for the role " ~ message.role) -}}
{%- endif -%}
{%- if message.role != "assistant" and (it.assistant or (message.role == "system" and it.user)) -%}
{{- exchange(it.system, it.user, it.assistant) -}}
{%- set it.system = "" -%}{%- set it.user = "" -%}{%- set it.assistant = "" -%}
{%- endif -%}
{%- set text = (it[message.role] ~ "\\n\\n" if it[message.role] else "") ~ message.content -%}
{%- if message.role == "system" -%}{%- set it.system = text -%}
{%- elif message.role == "user" -%}{%- set it.user = text -%}
{%- else -%}{%- set it.assistant = text -%}{%- endif -%}
{%- endfor -%}
{%- set form = exchange if it.assistant and not add_generation_prompt else last -%}
{{- form(it.system, it.user, it.assistant) -}}"""


def as_jinja(template: str) -> str | None:
    """None for one that has more than these fields, `if`, `else` and `end`."""
    if ".Response" not in template:
        template += "{{ .Response }}"
    parts, cut, depth = list[str](), "", 0
    for at, piece in enumerate(ACTION.split(template)):
        if at % 2 == 0:
            parts.append("{{ " + json.dumps(piece, ensure_ascii=False) + " }}")
            continue
        match piece.split():
            case [field] if field in FIELDS:
                parts.append("{{ " + FIELDS[field] + " }}")
                if field == ".Response" and not cut:
                    cut = "".join(parts) + "{% endif %}" * depth
            case ["if", ".System" | ".Prompt" as field]:
                parts.append("{% if " + FIELDS[field] + " %}")
                depth += 1
            case ["else"] if depth:
                parts.append("{% else %}")
            case ["end"] if depth:
                parts.append("{% endif %}")
                depth -= 1
            case _:
                return None
    if depth:
        return None
    bodies = {"WHOLE": "".join(parts), "CUT": cut}
    return re.sub("WHOLE|CUT", lambda found: bodies[found[0]], CHAT)
