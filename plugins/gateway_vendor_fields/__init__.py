"""The fields of OpenAI's, vLLM's and llama-server's APIs, for a route on which none is declared."""

from collections.abc import Mapping

from gateway import KnownField, hookimpl

FEATURES = {
    "audio": KnownField(reason="this server makes no audio"),
    "early_stopping": KnownField((False,)),
    "echo": KnownField((False,)),
    "function_call": KnownField(("none", "auto")),
    "functions": KnownField(([],)),
    "grammar": KnownField(("",)),
    "guided_choice": KnownField(),
    "guided_grammar": KnownField(),
    "guided_json": KnownField(),
    "guided_regex": KnownField(),
    "include_stop_str_in_output": KnownField((False,)),
    "json_schema": KnownField(),
    "length_penalty": KnownField((1, 1.0)),
    "logprobs": KnownField((False,)),
    "lora": KnownField(([],), reason="name the adapter as the `model`"),
    "modalities": KnownField((["text"],), reason="this server makes only text"),
    "moderation": KnownField(reason="this server moderates nothing"),
    "parallel_tool_calls": KnownField((False, True)),
    "prediction": KnownField(),
    "prompt_embeds": KnownField(),
    "prompt_logprobs": KnownField(),
    "reasoning_effort": KnownField(("none",), is_hint=True),
    "response_format": KnownField(({"type": "text"},)),
    "return_token_ids": KnownField((False,)),
    "skip_special_tokens": KnownField((True,)),
    "structured_outputs": KnownField(),
    "suffix": KnownField(("",)),
    "tool_choice": KnownField(("none", "auto")),
    "tools": KnownField(([],)),
    "top_logprobs": KnownField((0,)),
    "use_beam_search": KnownField((False,)),
    "verbosity": KnownField(
        ("medium",),
        reason="the models here have no such setting. Ask for it in the instructions",
        is_hint=True,
    ),
    "web_search_options": KnownField(reason="this server runs no tools itself"),
}
# llama-server's clients send these with every request. They tune its own cache and reports, or
# samplers that it has dropped too.
LLAMA_SERVER_TUNING = (
    *("cache_prompt", "id_slot", "n_keep", "n_discard", "n_cache_reuse", "sse_ping_interval"),
    *("n_probs", "post_sampling_probs", "return_tokens", "response_fields", "timings_per_token"),
    *("samplers", "min_keep", "backend_sampling", "reasoning_format", "n_indent"),
    *("t_max_predict_ms", "t_max_prompt_ms", "tfs_z", "penalize_nl"),
)


@hookimpl
def gateway_known_fields() -> Mapping[str, KnownField]:
    return FEATURES | dict.fromkeys(LLAMA_SERVER_TUNING, KnownField(is_tuning=True))
