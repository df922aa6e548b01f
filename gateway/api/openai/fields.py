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

# llama-server's clients send these with every request. They tune its own cache and reports, or
# samplers that it has dropped too. Each is left out and named.
LLAMA_SERVER_HINTS = frozenset(
    {
        *("cache_prompt", "id_slot", "n_keep", "n_discard", "n_cache_reuse", "sse_ping_interval"),
        *(
            "n_probs",
            "post_sampling_probs",
            "return_tokens",
            "response_fields",
            "timings_per_token",
        ),
        *("samplers", "min_keep", "backend_sampling", "reasoning_format", "n_indent"),
        *("t_max_predict_ms", "t_max_prompt_ms", "tfs_z", "penalize_nl"),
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
    "lora": ([],),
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
    "lora": "name the adapter as the `model`",
    "modalities": "this server makes only text",
    "moderation": "this server moderates nothing",
    "verbosity": "the models here have no such setting. Ask for it in the instructions",
    "web_search_options": "this server runs no tools itself",
}


def asks_for_nothing(feature: str, value: object) -> bool:
    # The types must match too: `logprobs: 0` asks for logprobs, although 0 == False.
    return any(type(value) is type(idle) and value == idle for idle in FEATURES[feature])
