"""The fields of OpenAI's API, and of vLLM's, that the core does not implement."""

from typing import Any

BOOKKEEPING = frozenset(
    {
        "metadata",
        "prompt_cache_key",
        "safety_identifier",
        "service_tier",
        "store",
        "user",
    }
)

# The features of OpenAI's and vLLM's APIs, each with the values that ask for nothing. Where no
# plugin claims one, those values pass and any other is refused, even with `unknown_fields: ignore`.
FEATURES: dict[str, tuple[Any, ...]] = {
    "audio": (),
    "early_stopping": (False,),
    "echo": (False,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "grammar": ("",),
    "guided_choice": (),
    "guided_grammar": (),
    "guided_json": (),
    "guided_regex": (),
    "include_stop_str_in_output": (False,),
    "json_schema": (),
    "length_penalty": (1, 1.0),
    "logprobs": (False,),
    "modalities": (["text"],),
    "moderation": (),
    "parallel_tool_calls": (False, True),
    "prediction": (),
    "prompt_embeds": (),
    "prompt_logprobs": (),
    "reasoning_effort": ("none",),
    "response_format": ({"type": "text"},),
    "return_token_ids": (False,),
    "skip_special_tokens": (True,),
    "structured_outputs": (),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "top_logprobs": (0,),
    "use_beam_search": (False,),
    "verbosity": ("medium",),
    "web_search_options": (),
}
HINTS = {"verbosity", "reasoning_effort"}
NOT_BUILT_IN = {
    "audio": "this server makes no audio",
    "modalities": "this server makes only text",
    "moderation": "this server moderates nothing",
    "verbosity": "the models here have no such setting. Ask for it in the instructions",
    "web_search_options": "this server runs no tools itself",
}


def asks_for_nothing(feature: str, value: object) -> bool:
    # The types must match too: `logprobs: 0` asks for logprobs, although 0 == False.
    return any(type(value) is type(idle) and value == idle for idle in FEATURES[feature])
