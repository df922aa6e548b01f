"""A generation as one server's request, or a refusal of what that server would ignore."""

from typing import Any

from gateway import Chat, Embeddings, Generation, Sampling, UnsupportedError
from gateway_remote import token_events
from gateway_remote.detection import Peer
from gateway_remote.profiles import FILTERS, Profile

NEUTRAL = Sampling().model_dump(exclude={"max_tokens"})
SPELT_OUT = FILTERS | {"temperature", "top_p"}


def write_body(generation: Generation, peer: Peer) -> dict[str, Any]:
    profile, sampling = peer.profile, generation.sampling
    asked = {**_sampling(sampling), **_template_fields(generation)}
    if isinstance(generation.prompt, Embeddings):
        asked["prompt_embeds"] = generation.prompt.rows.tolist()
    for name in asked:
        if name not in profile.honours:
            raise UnsupportedError(
                name, f"a server of the profile {profile.name} would not apply it"
            )
    if profile.has_defaults:
        neutral = NEUTRAL | {"top_k": profile.no_top_k}
        asked = {name: neutral[name] for name in SPELT_OUT & profile.honours} | asked
    body = {profile.renames.get(name, name): value for name, value in asked.items()}
    body |= {"model": peer.model, **profile.always, **_prompt(generation), **generation.native}
    body |= _limit(generation, profile) | _reporting(generation, profile)
    if profile.name == "trtllm_serve" and "json_schema" in body.get("response_format", ()):
        # It would take OpenAI's wrapper for the schema, which any JSON fits.
        schema = body["response_format"]["json_schema"].get("schema", {"type": "object"})
        body["response_format"] = {"type": "json", "schema": schema}
    if generation.stream or (profile.counts_each_choice and sampling.n > 1):
        body |= {"stream": True, "stream_options": {"include_usage": True}}
    return body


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
        return {"messages": prompt.messages, **closed}
    return {} if isinstance(prompt, Embeddings) else {"prompt": prompt}


def _limit(generation: Generation, profile: Profile) -> dict[str, Any]:
    limit = generation.sampling.max_tokens
    if limit == 0 and not profile.scores_prompts:
        raise UnsupportedError("max_tokens", "the server generates at least one token")
    name = profile.chat_limit if isinstance(generation.prompt, Chat) else "max_tokens"
    return {} if limit is None else {name: limit}


def _reporting(generation: Generation, profile: Profile) -> dict[str, Any]:
    count, exact_at = generation.logprobs, profile.exact_logprobs_at
    scored = count is not None or generation.native.get("logprobs") is not None
    if scored and exact_at and generation.sampling.temperature not in exact_at:
        temperatures = " or ".join(map(str, sorted(exact_at)))
        raise UnsupportedError("logprobs", f"they are exact only at temperature {temperatures}")
    if count is None and not generation.report_prompt:
        return {}
    if token_events.FIELD in profile.honours:
        return {token_events.FIELD: {"logprobs": count, "prompt": generation.report_prompt}}
    if generation.report_prompt and (count is not None or not isinstance(generation.prompt, str)):
        raise UnsupportedError("echo", "the server does not report the tokens of a prompt")
    if count is None:
        return {}
    count = max(count, 1)  # Some servers take 0 for none.
    is_chat = isinstance(generation.prompt, Chat)
    return {"logprobs": True, "top_logprobs": count} if is_chat else {"logprobs": count}
