"""A chat with `functions` runs as one with `tools`. This gives its messages and reply each form."""

from dataclasses import replace

from gateway.api.openai.request import Json
from gateway.context import current_request
from gateway.generation import Chat, Generation
from gateway.text.turns import modern_calls


def is_in_use() -> bool:
    return any(each.startswith("functions") for each in current_request().spellings.values())


def with_tool_calls(generation: Generation) -> Generation:
    if not isinstance(chat := generation.prompt, Chat):
        return generation
    messages = tuple(modern_calls(list(map(dict, chat.messages))))
    return replace(generation, prompt=replace(chat, messages=messages))


def with_function_call(choice: Json) -> Json:
    for call in choice["delta"].pop("tool_calls", ()):
        if call["index"] == 0:
            choice["delta"]["function_call"] = call["function"]
    if choice["finish_reason"] == "tool_calls":
        choice["finish_reason"] = "function_call"
    return choice
