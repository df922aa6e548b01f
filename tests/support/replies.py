"""Checks a reply against the OpenAI SDK's own types, strictly. The SDK itself validates nothing."""

import copy
import json
from typing import Literal

from openai import types
from openai.types import chat, responses
from pydantic import BaseModel

# OpenAI always sends these keys, even as nulls. The SDK's types would let them be left out.
ALWAYS_SENT = {
    types.ErrorObject: {"param", "code"},
    types.CompletionChoice: {"logprobs"},
    chat.chat_completion.Choice: {"logprobs"},
    chat.chat_completion.ChoiceLogprobs: {"content", "refusal"},
    chat.chat_completion_chunk.Choice: {"finish_reason"},
    chat.chat_completion_chunk.ChoiceLogprobs: {"content", "refusal"},
    chat.ChatCompletionMessage: {"content", "refusal"},
    chat.ChatCompletionTokenLogprob: {"bytes"},
    chat.chat_completion_token_logprob.TopLogprob: {"bytes"},
    responses.Response: {"error", "incomplete_details", "instructions", "metadata"},
}


class CompletionChunk(types.Completion):
    """The SDK types a chunk as a whole reply, though OpenAI streams a null `finish_reason`."""

    class Choice(types.CompletionChoice):
        finish_reason: Literal["stop", "length", "content_filter"] | None

    choices: list[Choice]


class ErrorReply(BaseModel):
    error: types.ErrorObject


class ModelList(BaseModel):
    object: Literal["list"]
    data: list[types.Model]


def parse(text, kind):
    data = json.loads(text, parse_constant=_refuse)
    kind = ErrorReply if data.keys() == {"error"} else kind
    checked = _without_first_scores(data) if issubclass(kind, types.Completion) else data
    _require_keys(kind.model_validate(checked, strict=True))
    return data


def _refuse(constant):
    raise AssertionError(f"{constant} is not JSON")


def _without_first_scores(completion):
    """OpenAI sends nulls for an echoed prompt's first token, which its types forbid."""
    completion = copy.deepcopy(completion)
    for logprobs in filter(None, (choice["logprobs"] for choice in completion["choices"])):
        for column in (logprobs["token_logprobs"], logprobs["top_logprobs"]):
            del column[: column[:1] == [None]]
    return completion


def _require_keys(value):
    if isinstance(value, BaseModel):
        for kind in type(value).__mro__:
            assert ALWAYS_SENT.get(kind, set()) <= value.model_fields_set, value
        value = list(vars(value).values())
    for each in value if isinstance(value, list) else ():
        _require_keys(each)
