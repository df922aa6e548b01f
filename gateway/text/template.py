"""Renders chat templates as transformers does, in a sandbox."""

import json
import re
import secrets
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from gateway.errors import RequestError
from gateway.generation import Chat

PLAIN_TEMPLATE = (
    "{{ prefix }}"
    "{% for message in messages %}"
    "{{ message.role | capitalize }}: {{ message.content | trim + '\n\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
# Clients and templates each have their own name for past thinking.
THOUGHTS = ("reasoning_content", "thinking", "reasoning")
NEXT_TURN = "\n\nUser:"
ROLE_AT_A_LINE = re.compile(r"\n(?=(User|Assistant|System):)")


class ChatTemplate:
    def __init__(self, source: str, variables: Mapping[str, str]) -> None:
        """Raises `jinja2.TemplateError` for a source that does not compile."""
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals["raise_exception"] = _raise_exception
        environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
        self._template = environment.from_string(source)
        self._variables: dict[str, object] = {"tools": None, "documents": None, **variables}
        self._knows_developer = re.search(r"""['"]developer['"]""", source) is not None
        self._has_bare_turns = False
        try:
            self.render(Chat(({"role": "user", "content": "x"},)))
        except RequestError:  # A template for tool use may loop over them, offered or not.
            self._variables["tools"] = []
        with suppress(RequestError):
            turns = tuple({"role": role, "content": "x"} for role in ("user", "assistant", "user"))
            self._has_bare_turns = f"Assistant: x{NEXT_TURN}" in self.render(Chat(turns))

    def stops(self) -> list[str]:
        """Where turns are set apart by text alone, as RWKV's are, no token ends a reply."""
        return [NEXT_TURN] if self._has_bare_turns else []

    def render(self, chat: Chat) -> str:
        messages = [dict(message) for message in chat.messages]
        for message in messages:
            if message["role"] == "developer" and not self._knows_developer:
                message["role"] = "system"
            if thoughts := [message[key] for key in THOUGHTS if message.get(key) is not None]:
                message.update({"thinking": thoughts[0], **message, THOUGHTS[0]: thoughts[0]})
            if self._has_bare_turns and message["role"] == "user":  # It must not begin a turn.
                message["content"] = ROLE_AT_A_LINE.sub("\n ", message["content"])
        if not chat.continue_final_message:
            return self._render(messages, chat)

        # The space after the mark shows whether the template strips the end of a message.
        mark = str(secrets.randbits(128))
        messages[-1]["content"] += f"{mark} "
        text, found, rest = self._render(messages, chat).rpartition(mark)
        if not found:
            raise RequestError(
                "The chat template leaves out the final message, so it cannot be continued.",
                param="continue_final_message",
            )
        return text if rest.startswith(" ") else text.rstrip()

    def _render(self, messages: list[dict[str, Any]], chat: Chat) -> str:
        own = {"messages": messages, "add_generation_prompt": chat.add_generation_prompt}
        if taken := sorted(own.keys() & chat.template_kwargs.keys()):
            raise RequestError(
                f"chat_template_kwargs: '{taken[0]}' is a field of the request itself.",
                param="chat_template_kwargs",
            )
        try:
            return self._template.render({**self._variables, **chat.template_kwargs, **own})
        except Exception as error:  # A template is a program, and can fail as one.
            raise RequestError(
                f"The model's chat template refused these messages: {error}", param="messages"
            ) from error


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes no output."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: object, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
