"""A generation as one server's request, or a refusal of what that server would ignore."""

import base64
import re
from collections.abc import Mapping
from itertools import takewhile
from typing import Any

from gateway import (
    PART_FIELDS,
    Chat,
    Embeddings,
    Generation,
    Image,
    RequestError,
    Sampling,
    UnsupportedError,
)
from gateway_remote import token_events
from gateway_remote.detection import Peer
from gateway_remote.formats import translate_format
from gateway_remote.profiles import DECODING, FILTERS, TOOLS, Profile
from gateway_remote.quirks import QUIRKS

INSTRUCTING = ("system", "developer")
NEUTRAL = Sampling().model_dump(exclude={"max_tokens"})
SPELT_OUT = FILTERS | {"n", "temperature", "top_p", "presence_penalty", "frequency_penalty"}
NEED_IDS = ("return_token_ids", "prompt_logprobs", *sorted(DECODING))


def write_body(generation: Generation, peer: Peer) -> dict[str, Any]:
    profile, sampling = peer.profile, generation.sampling
    asked = {**_sampling(sampling), **_template_fields(generation)}
    if isinstance(generation.prompt, Embeddings):
        asked["prompt_embeds"] = _rows(generation.prompt)
    for name in asked:
        if name not in profile.honours:
            raise UnsupportedError(
                name, f"a server of the profile {profile.name} would not apply it"
            )
    if profile.has_defaults:
        neutral = NEUTRAL | {"top_k": profile.no_top_k}
        names = (SPELT_OUT | sampling.model_fields_set) & profile.honours & neutral.keys()
        asked = {name: neutral[name] for name in names if neutral[name] is not None} | asked
    body = {**profile.always, **{profile.renames.get(name, name): asked[name] for name in asked}}
    body |= {"model": peer.model, **_prompt(generation), **generation.native}
    if not body.get("tools"):
        if body.get("tool_choice", "auto") not in ("auto", "none"):  # llama-server would ignore it.
            message = "tool_choice: it asks for a call, and there are no tools."
            raise RequestError(message, param="tool_choice")
        body = {name: body[name] for name in body if name not in TOOLS}  # OpenAI would refuse them.
    if not profile.has_plugins:
        body |= {"tools": list(map(_shown, body["tools"]))} if "tools" in body else {}
        if "messages" in body and profile.name != "openai":
            body["messages"] = _with_one_instruction(body["messages"])
    body |= _limit(generation, profile) | _reporting(generation, profile)
    body |= profile.salted(generation.cache_scope)
    if generation.cache_isolation and not profile.takes_salt:
        body |= profile.uncached
    if profile.takes_retention and not generation.cache_on_disk:
        body["prompt_cache_retention"] = "in_memory"
    translate_format(body, profile.name, profile.translates)
    if adapt := QUIRKS.get(profile.name):
        adapt(body)
    if generation.stream or (profile.counts_each_choice and sampling.n > 1):
        body |= {"stream": True, "stream_options": {"include_usage": True}}
    return body


def _shown(tool: dict[str, Any]) -> dict[str, Any]:
    """Only a gateway can keep a tool out of its prompt."""
    function = {key: value for key, value in tool["function"].items() if key != "defer_loading"}
    return tool | {"function": function}


def _with_one_instruction(messages: list[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    """Many templates refuse or drop any other. Later ones become the user's, where they stand."""
    first = list(takewhile(lambda it: it["role"] in INSTRUCTING, messages))
    rest = [
        {**it, "role": "user"} if it["role"] in INSTRUCTING else it for it in messages[len(first) :]
    ]
    if first and all(isinstance(it["content"], str) for it in first):
        content = "\n\n".join(it["content"] for it in first)
        first = [{**first[0], "role": "system", "content": content}]
    return [*first, *rest]


def _rows(prompt: Embeddings) -> Any:
    rows, count = prompt.rows, len(prompt.ids or prompt.rows)
    if rows.ndim != 2 or len(rows) != count:
        raise UnsupportedError("prompt_embeds", "it needs a list of rows, one for each position")
    return rows.tolist()


def _sampling(sampling: Sampling) -> dict[str, Any]:
    """The fields that ask for something."""
    asked = {
        name: value for name, idle in NEUTRAL.items() if (value := getattr(sampling, name)) != idle
    }
    if sampling.best_of == sampling.n:
        del asked["best_of"]
    if sampling.top_k < 0:
        del asked["top_k"]
    if sampling.temperature == 0:  # Nothing is drawn.
        asked = {name: asked[name] for name in asked if name not in ("seed", "top_k", "min_p")}
    return asked


def _template_fields(generation: Generation) -> dict[str, Any]:
    if not isinstance(chat := generation.prompt, Chat):
        return {}
    fields: dict[str, Any] = {}
    if chat.continue_final_message:
        fields["continue_final_message"] = True
    elif not chat.add_generation_prompt:
        fields["add_generation_prompt"] = False
    return fields | ({"chat_template_kwargs": chat.template_kwargs} if chat.template_kwargs else {})


def _prompt(generation: Generation) -> dict[str, Any]:
    prompt = generation.prompt
    if isinstance(prompt, Chat):
        closed = {"add_generation_prompt": False} if prompt.continue_final_message else {}
        return {
            "messages": [_with_parts(it, generation.images) for it in prompt.messages],
            **closed,
        }
    return {} if isinstance(prompt, Embeddings) else {"prompt": prompt}


def _with_parts(message: Mapping[str, Any], images: Mapping[str, Image]) -> Mapping[str, Any]:
    own = dict(message)
    fields = given if isinstance(given := own.pop(PART_FIELDS, None), dict) else {}

    def part(piece: str) -> dict[str, Any]:
        if not (image := images.get(piece)):
            return {**fields, "type": "text", "text": piece}
        url = {"url": image.url + base64.b64encode(image.data).decode()}
        return {
            "type": "image_url",
            "image_url": url | ({} if image.detail == "auto" else {"detail": image.detail}),
        }

    if images and len(pieces := re.split(f"({'|'.join(images)})", message["content"])) > 1:
        return own | {"content": list(map(part, filter(None, pieces)))}
    return own | {"content": [part(message["content"])]} if fields else own


def _limit(generation: Generation, profile: Profile) -> dict[str, Any]:
    limit = generation.sampling.max_tokens
    if limit == 0 and not profile.scores_prompts:
        raise UnsupportedError("max_tokens", "the server generates at least one token")
    name = profile.chat_limit if isinstance(generation.prompt, Chat) else "max_tokens"
    if limit is not None:
        return {name: min(limit, 2**31 - 1)}
    if isinstance(generation.prompt, Chat):
        return {}
    if not profile.no_limit and "max_tokens" in generation.sampling.model_fields_set:
        raise UnsupportedError("max_tokens", "the server's completions need a limit")
    return dict(profile.no_limit)


def _reporting(generation: Generation, profile: Profile) -> dict[str, Any]:
    count, exact_at = generation.logprobs, profile.exact_logprobs_at
    scored = count is not None or generation.native.get("logprobs") is not None
    if scored and exact_at and generation.sampling.temperature not in exact_at:
        temperatures = " or ".join(map(str, sorted(exact_at)))
        raise UnsupportedError("logprobs", f"they are exact only at temperature {temperatures}")
    if count is None and not generation.report_prompt and not generation.report_ids:
        return {}
    if token_events.FIELD in profile.honours:
        wanted = {"prompt": generation.report_prompt, "ids": generation.report_ids}
        return {token_events.FIELD: {"logprobs": count, **wanted}}
    if generation.report_ids:
        param = next((it for it in NEED_IDS if it in generation.fields), "prompt_token_ids")
        raise UnsupportedError(param, "the server does not report the ids of a reply")
    if generation.report_prompt and (count is not None or not isinstance(generation.prompt, str)):
        raise UnsupportedError("echo", "the server does not report the tokens of a prompt")
    if count is None:
        return {}
    count = max(count, 1)  # Some servers take 0 for none.
    is_chat = isinstance(generation.prompt, Chat)
    return {"logprobs": True, "top_logprobs": count} if is_chat else {"logprobs": count}
