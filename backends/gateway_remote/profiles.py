"""What each kind of server really honours. Most accept more, and ignore it."""

from collections.abc import Mapping, Set
from dataclasses import dataclass, field, replace
from typing import Any

from gateway import Sampling
from gateway_remote import formats

TOOLS = frozenset({"tools", "tool_choice", "parallel_tool_calls"})
OPENAI = frozenset(
    {"n", "temperature", "top_p", "stop", "seed", "logit_bias"}
    | {"presence_penalty", "frequency_penalty", "response_format", "reasoning_effort"}
    | TOOLS
)
FILTERS = frozenset({"top_k", "min_p", "repetition_penalty"})
ENDINGS = frozenset({"min_tokens", "stop_token_ids", "ignore_eos"})
# llama-server's further samplers, by the field that turns each on, and their settings.
SAMPLERS = {
    "dry_multiplier": "dry",
    "top_n_sigma": "top_n_sigma",
    "typical_p": "typ_p",
    "xtc_probability": "xtc",
}
SAMPLER_SETTINGS = {
    *("dry_base", "dry_allowed_length", "dry_sequence_breakers", "dry_penalty_last_n"),
    "xtc_threshold",
}
DECODING = frozenset({"skip_special_tokens", "include_stop_str_in_output"})
TEMPLATES = frozenset({"add_generation_prompt", "continue_final_message", "chat_template_kwargs"})


@dataclass(frozen=True)
class Profile:
    name: str
    honours: Set[str]
    """Fields of the core's and of plugins'."""
    translates: frozenset[str] = frozenset()
    """Fields for a format that it honours under other names."""
    top_logprobs: int = 20
    """The most alternatives that it reports in completions."""
    has_defaults: bool = True
    """Whether it has sampling defaults of its own, so that OpenAI's must be spelt out."""
    scores_prompts: bool = False
    takes_ids: bool = True
    """Whether a prompt may be token ids, as a search needs."""
    has_plugins: bool = False
    """Whether it lists its own fields, and may add to a choice, or return fewer than `n`."""
    formats_completions: bool = True
    """False if it applies `response_format` only in chats."""
    hides_partial_tokens: bool = False
    """Whether it reports no logprobs where it has chosen part of a character."""
    exact_logprobs_at: Set[float] | None = None
    """The temperatures at which its logprobs are the model's own. None for all."""
    counts_each_choice: bool = False
    """Whether each choice ends with its own usage, which only a stream then shows in full."""
    chat_limit: str = "max_tokens"
    no_limit: Mapping[str, Any] = field(default_factory=dict)
    """What lets a completion run to the end of the context."""
    renames: Mapping[str, str] = field(default_factory=dict)
    always: Mapping[str, Any] = field(default_factory=dict)
    when_stepping: Mapping[str, Any] = field(default_factory=dict)
    no_top_k: int = 0
    takes_salt: bool = False
    """Whether `cache_salt` keeps its cached prefixes apart."""
    uncached: Mapping[str, Any] = field(default_factory=dict)
    """Without a salt: what keeps a request from reusing any other's prefix."""
    takes_retention: bool = False
    """Whether it keeps prompts on disk, unless `prompt_cache_retention` says otherwise."""

    def salted(self, scope: str) -> dict[str, str]:
        return {"cache_salt": scope} if scope and self.takes_salt else {}

    def adding(self, fields: Set[str]) -> "Profile":
        return replace(
            self,
            honours=self.honours | fields,
            translates=self.translates - fields,
            takes_salt=self.takes_salt or "cache_salt" in fields,
        )


PROFILES = {
    profile.name: profile
    for profile in (
        Profile(
            "gateway",
            Sampling.model_fields.keys() | TEMPLATES | {"prompt_embeds"},
            has_plugins=True,
            no_limit={"max_tokens": 2**31 - 1},
            takes_salt=True,
            takes_retention=True,
            scores_prompts=True,
        ),
        Profile(
            "vllm",
            OPENAI
            | FILTERS
            | ENDINGS
            | TEMPLATES
            | DECODING
            | {"bad_words", "allowed_token_ids", "truncate_prompt_tokens"},
            formats.FIELDS,
            no_limit={"max_tokens": None},
            takes_salt=True,
            scores_prompts=True,
            when_stepping={"return_tokens_as_token_ids": True},
            no_top_k=-1,
        ),
        Profile(
            "sglang",
            # Its repetition penalty skips the prompt.
            (OPENAI | FILTERS | ENDINGS | TEMPLATES)
            - {"seed", "add_generation_prompt", "repetition_penalty"},
            formats.FIELDS,
            takes_salt=True,
            scores_prompts=True,
            exact_logprobs_at={0, 1},
            no_top_k=-1,
        ),
        Profile(
            "llama_server",
            # These two penalties of its count the prompt.
            OPENAI - {"presence_penalty", "frequency_penalty"}
            | FILTERS
            | {"ignore_eos", "chat_template_kwargs", *SAMPLERS, *SAMPLER_SETTINGS},
            top_logprobs=128,
            no_limit={"max_tokens": -1},
            counts_each_choice=True,
            formats_completions=False,
            hides_partial_tokens=True,
            uncached={"cache_prompt": False},
            renames={"repetition_penalty": "repeat_penalty"},
            # Its own order has the temperature last, and its penalties see only 64 tokens.
            always={
                "samplers": ["penalties", "temperature", "top_k", "top_p", "min_p"],
                "repeat_last_n": 2**20,  # Newer releases refuse -1.
                "presence_penalty": 0,
                "frequency_penalty": 0,
            },
        ),
        # Its default sampler drops seeds and penalties, and without a guided backend, formats.
        Profile(
            "trtllm_serve",
            {"n", "temperature", "top_p", "top_k", "stop", "stop_token_ids", "ignore_eos"}
            | (TEMPLATES - {"continue_final_message"}),
            exact_logprobs_at={0},
        ),
        Profile(
            "ollama",
            # Its penalties count the last 64 tokens, of the prompt too.
            OPENAI - {"n", "logit_bias", "presence_penalty", "frequency_penalty"} | {"suffix"},
            takes_ids=False,
            formats_completions=False,
        ),
        Profile(
            "openai",
            OPENAI | {"suffix"},
            top_logprobs=5,
            formats_completions=False,
            has_defaults=False,
            takes_retention=True,
            chat_limit="max_completion_tokens",
        ),
        Profile("generic", OPENAI, top_logprobs=5, formats_completions=False),
    )
}
# By `owned_by` in the list of models.
OWNERS = {
    "vllm": "vllm",
    "sglang": "sglang",
    "llamacpp": "llama_server",
    "tensorrt_llm": "trtllm_serve",
    "library": "ollama",
    "openai": "openai",
    "openai-internal": "openai",
}
