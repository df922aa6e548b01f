"""What the bodies of chat and completions share."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, Literal, Self, TypeAlias

from pydantic import BaseModel, Field, field_validator, model_validator

from gateway.api.body import RequestObject
from gateway.errors import RequestError
from gateway.events import Delta
from gateway.generation import Generation, Sampling

Json: TypeAlias = dict[str, Any]
SAMPLING_FIELDS = frozenset(Sampling.model_fields)


class StreamOptions(RequestObject):
    include_usage: bool = False
    continuous_usage_stats: bool = Field(False, description="Put the counts so far in each chunk.")
    include_obfuscation: bool = Field(False, description="Only false is supported.")


class PromptCacheOptions(BaseModel, strict=True, extra="allow"):
    prewarm: bool | None = Field(None, description="Cache the prompt, and generate nothing.")


class Options(Sampling):
    """The core's fields that any dialect's body may have beside its own."""

    max_completion_tokens: int | None = Field(None, ge=0, description="Overrides `max_tokens`.")
    prompt_cache_options: PromptCacheOptions | None = None
    cache_salt: str = Field(
        "", max_length=4096, description="Shares cached prefixes only with the same salt."
    )
    prompt_cache_retention: str | None = Field(
        None, description="`in_memory` keeps the prompt's state off the disk."
    )

    @field_validator("max_tokens", mode="before")
    @classmethod
    def _minus_one_is_no_limit(cls, limit: object) -> object:
        return None if limit == -1 else limit

    def applied_to(self, generation: Generation) -> Generation:
        update = {name: getattr(self, name) for name in self.model_fields_set & SAMPLING_FIELDS}
        if self.max_completion_tokens is not None:
            update["max_tokens"] = self.max_completion_tokens
        if self.prompt_cache_options and self.prompt_cache_options.prewarm:
            update |= {"max_tokens": 0, "min_tokens": 0}
        return replace(
            generation,
            sampling=generation.sampling.model_copy(update=update),
            cache_scope=self.cache_salt or generation.cache_scope,
            cache_on_disk=generation.cache_on_disk
            and self.prompt_cache_retention not in ("in_memory", "in-memory"),
        )


class GenerationRequest(Options):
    # A body knows how it becomes generations, and how their deltas become choices.
    dialect: ClassVar[str]
    path: ClassVar[str]
    id_prefix: ClassVar[str]
    reply_object: ClassVar[str]
    chunk_object: ClassVar[str]
    whole_reply_fields: ClassVar[Json] = {}
    content: ClassVar[Literal["json", "tensors"]] = "json"

    model: str = "default"
    stream: bool = False
    stream_options: StreamOptions | None = None
    return_progress: bool = Field(False, description="Stream the prefill's `prompt_progress`.")

    @model_validator(mode="after")
    def _check_stream_options(self) -> Self:
        if self.stream_options and not self.stream:
            raise RequestError("stream_options needs `stream: true`.", param="stream_options")
        if self.stream_options and self.stream_options.include_obfuscation:
            param = "stream_options.include_obfuscation"
            raise RequestError(f"{param} is not supported.", param=param)
        return self

    @abstractmethod
    def generations(self, fields: Mapping[str, Any], **usual: Any) -> list[Generation]:
        """One for each prompt, with `usual` for the sampling fields that the body left out."""

    def _completed(
        self, generation: Generation, fields: Mapping[str, Any], usual: Json
    ) -> Generation:
        sampling = self.extract(**usual)
        own = replace(
            generation, model=self.model, sampling=sampling, fields=fields, stream=self.stream
        )
        return self.applied_to(own)

    def prompt_count(self) -> int:
        """Without making the prompts, so that too large a batch costs nothing."""
        return 1

    @abstractmethod
    def choice_content(self, delta: Delta) -> Json:
        """Where the text goes in a streamed choice."""

    def choice_opening(self) -> Json | None:
        """What each streamed choice begins with."""
        return None

    def whole_choice(self, choice: Json) -> Json:
        """A choice of a whole reply, from its chunks joined together."""
        return choice
