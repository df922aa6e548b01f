"""Renders chat templates as transformers does, in a sandbox."""

import copy
import hashlib
import json
import re
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from functools import partial
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment, SandboxedEnvironment

from gateway.errors import RequestError
from gateway.generation import Chat
from gateway.text.fitting import PROBE_TOOLS, TOOL_LABEL, Change, apply, find_changes, probe_for
from gateway.text.quoted_tags import QuotedTags
from gateway.text.turns import PART_FIELDS, THOUGHTS, Turn, Turns, with_image_parts

PLAIN_TEMPLATE = (
    "{{ prompt_prefix }}"
    "{% for message in messages %}"
    "{{ message.role | capitalize }}: {{ message.content | trim + '\n\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
USER: Turn = {"role": "user", "content": "x"}
MOST_SHAPES = 1024
MUTATION = re.compile(r"\.(append|extend|insert|pop|remove|update|setdefault)\(")
NEXT_TURN = "\n\nUser:"
ROLE_AT_A_LINE = re.compile(r"\n(?=(User|Assistant|System):)")


class ChatTemplate:
    def __init__(self, source: str, variables: Mapping[str, str]) -> None:
        """Raises `jinja2.TemplateError` for a source that does not compile."""
        # Some keep lists of their own. They get a copy of the request, which others may share.
        self._mutates = MUTATION.search(source) is not None
        environment = (SandboxedEnvironment if self._mutates else ImmutableSandboxedEnvironment)(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals["raise_exception"] = _raise_exception
        environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
        self._source, self._template = source, environment.from_string(source)
        self._variables: dict[str, object] = {"tools": None, "documents": None, **variables}
        self._knows_developer = re.search(r"""['"]developer['"]""", source) is not None
        self._has_bare_turns = self._thinks_in_parts = self._shows_tools = self._shows_text = False
        self._quoted = QuotedTags()
        self._known_shapes: dict[bytes, Sequence[Change]] = {}
        try:
            self.render(Chat((USER,)))
        except RequestError:  # A template for tool use may loop over them, offered or not.
            self._variables["tools"] = []
        with suppress(RequestError):
            turns = tuple({"role": role, "content": "x"} for role in ("user", "assistant", "user"))
            self._has_bare_turns = f"Assistant: x{NEXT_TURN}" in self.render(Chat(turns))
        if not self._shows_thinking():  # Mistral's take it as a part of the content.
            self._thinks_in_parts = True
            self._thinks_in_parts = self._shows_thinking()
        self._known_shapes.clear()
        self._shows_tools = TOOL_LABEL in self._try([USER], tools=PROBE_TOOLS)
        thinking = {"role": "assistant", "content": "x", THOUGHTS[0]: "x"}
        tagged = source + self._try([USER, thinking])
        self._quoted = QuotedTags.of(tagged, lambda turns: self.render(Chat(tuple(turns))))
        self._shows_text = TOOL_LABEL in self._try([USER | {"content": TOOL_LABEL}])

    def stops(self) -> list[str]:
        """Where turns are set apart by text alone, as RWKV's are, no token ends a reply."""
        return [NEXT_TURN] if self._has_bare_turns else []

    def render(self, chat: Chat, marks: re.Pattern[str] | None = None) -> str:
        """Each of `marks` in a message is given to the template as a part of the type `image`."""
        turns = list(map(self._with_known_names, chat.messages))
        # The space after the mark shows whether the template strips the end of a message.
        mark = str(secrets.randbits(128)) if chat.continue_final_message else None
        past = len(turns) - bool(mark)
        turns[:past] = map(self._quoted.hide, turns[:past])
        if mark:
            turns[-1]["content"] += f"{mark} "
        text = self._render(apply(self._changes_for(turns, chat), turns), chat, marks)
        text = self._quoted.reveal(text)
        if not mark:
            return text
        text, found, rest = text.rpartition(mark)
        if not found:
            raise RequestError(
                "The chat template leaves out the final message, so it cannot be continued.",
                param="continue_final_message",
            )
        return text if rest.startswith(" ") else text.rstrip()

    def _with_known_names(self, message: Mapping[str, Any]) -> Turn:
        turn = dict(message)
        if turn["role"] == "developer" and not self._knows_developer:
            turn["role"] = "system"
        if PART_FIELDS in turn and not self._reads_part_fields(turn[PART_FIELDS]):
            del turn[PART_FIELDS]
        if thoughts := [turn[key] for key in THOUGHTS if turn.get(key) is not None]:
            turn = {**dict.fromkeys(THOUGHTS, thoughts[0]), **turn, THOUGHTS[0]: thoughts[0]}
        return turn

    def _reads_part_fields(self, fields: object) -> bool:
        def render(fields: dict[str, Any]) -> str:
            with suppress(RequestError):
                return self._render([USER | {PART_FIELDS: fields}], Chat(()))
            return ""

        if not isinstance(fields, dict) or not any(map(self._source.__contains__, fields)):
            return False
        # One that knows nothing of parts prints the list as it is.
        return (text := render(fields)) not in ("", render({})) and "'type': 'text'" not in text

    def _changes_for(self, turns: Turns, chat: Chat) -> Sequence[Change]:
        if (probe := probe_for(turns)) is None:
            return []
        switches = {
            name: value if isinstance(value, int | str) else bool(value)
            for name, value in chat.template_kwargs.items()
        }
        shape = hashlib.sha256(
            repr((probe, switches, chat.add_generation_prompt)).encode()
        ).digest()
        if (known := self._known_shapes.get(shape)) is None:
            if (known := find_changes(probe, partial(self._render_probe, chat=chat))) is None:
                if self._shows_text:
                    self._render(turns, chat)  # Its own refusal says more.
                    message = "The model's chat template would leave out a part of this request."
                    raise RequestError(message, param="messages")
                return []
            if len(self._known_shapes) >= MOST_SHAPES:
                self._known_shapes.clear()
            self._known_shapes[shape] = known
        return known

    def _render_probe(self, turns: Turns, chat: Chat) -> str:
        """Some templates put the tools into a turn that the chat may not have."""
        if not (self._shows_tools and chat.template_kwargs.get("tools")):
            return self._render(turns, chat)
        chat = replace(chat, template_kwargs={**chat.template_kwargs, "tools": PROBE_TOOLS})
        return text if TOOL_LABEL in (text := self._render(turns, chat)) else ""

    def _try(self, turns: Turns, **variables: object) -> str:
        with suppress(RequestError):
            return self.render(Chat(tuple(turns), template_kwargs=variables))
        return ""

    def _finished(self, turn: Turn) -> Turn:
        content, thought = turn["content"], turn.get(THOUGHTS[0])
        if isinstance(content, str):
            if PART_FIELDS in turn:
                return turn | {"content": [{**turn[PART_FIELDS], "type": "text", "text": content}]}
            if self._has_bare_turns and turn["role"] == "user":  # It must not begin a turn.
                return turn | {"content": ROLE_AT_A_LINE.sub("\n ", content)}
            if self._thinks_in_parts and thought:
                parts = [
                    {"type": "thinking", "thinking": thought},
                    {"type": "text", "text": content},
                ]
                return turn | {"content": parts}
        return turn

    def _shows_thinking(self) -> bool:
        thinking = {"role": "assistant", "content": "x", THOUGHTS[0]: "probe thought"}
        with suppress(RequestError):
            text = self.render(Chat((USER, thinking), add_generation_prompt=False))
            # One that knows nothing of parts prints the list as it is.
            return re.search(r"""(?<!['"])probe thought""", text) is not None
        return False

    def _render(self, turns: Turns, chat: Chat, marks: re.Pattern[str] | None = None) -> str:
        messages = list(map(self._finished, turns))
        if marks:
            messages = [with_image_parts(turn, marks) for turn in messages]
        own = {"messages": messages, "add_generation_prompt": chat.add_generation_prompt}
        if taken := sorted(own.keys() & chat.template_kwargs.keys()):
            raise RequestError(
                f"chat_template_kwargs: '{taken[0]}' is a field of the request itself.",
                param="chat_template_kwargs",
            )
        variables = {**self._variables, **chat.template_kwargs, **own}
        try:
            return self._template.render(copy.deepcopy(variables) if self._mutates else variables)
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
    value = list(value) if isinstance(value, Iterator) else value
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
