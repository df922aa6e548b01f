"""A request, normalised: plain data that is the same for every dialect and every backend."""

from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Annotated, Any, Literal, NamedTuple, Self, TypeAlias, TypeVar
from uuid import uuid4

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, field_validator

from gateway.features import ReplyFormat, Thinking, Toolset
from gateway.media import Document, Image, Speech
from gateway.messages import flatten
from gateway.outline import Outline

T = TypeVar("T")


class Markup(str):
    """A message's content in which a plugin has written markers that should become their tokens."""

    parts: tuple[str, ...] = ()

    @classmethod
    def of(cls, *parts: str) -> Self:
        """The client's text, whose markers stay text, then the plugin's, and so on in turn."""
        whole = cls("".join(parts))
        whole.parts = parts
        return whole


class Sampling(BaseModel):
    """How tokens are chosen, and when to stop."""

    model_config = ConfigDict(frozen=True, strict=True, allow_inf_nan=False)

    max_tokens: int | None = Field(None, ge=0, description="Capped at the end of the context.")
    min_tokens: int = Field(0, ge=0, description="No end token or stop applies before this many.")
    n: int = Field(1, ge=1, le=128, description="How many choices to return.")
    best_of: int | None = Field(
        None, ge=1, le=128, description="Sample this many, and return the likeliest `n`."
    )
    seed: int | None = None
    temperature: float = Field(1.0, ge=0, le=2, description="0 is greedy.")
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = Field(0, ge=-1, description="0 and -1 mean no filter.")
    min_p: float = Field(0.0, ge=0, le=1)
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    repetition_penalty: float = Field(1.0, ge=0.01, le=100, description="Counts the prompt too.")
    logit_bias: dict[
        Annotated[int, Field(strict=False)], Annotated[float, Field(ge=-100, le=100)]
    ] = {}
    stop: list[Annotated[str, Field(min_length=1)]] = []
    stop_token_ids: list[int] = []
    ignore_eos: bool = False

    @field_validator("stop", mode="before", json_schema_input_type=str | list[str])
    @classmethod
    def _one_or_many(cls, stop: object) -> object:
        return [stop] if isinstance(stop, str) else stop

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _pairs_are_llama_servers(cls, bias: object) -> object:
        """There `false` forbids a token."""
        if not isinstance(bias, list):
            return bias
        if not all(isinstance(it, list) and len(it) == 2 and type(it[0]) is int for it in bias):
            raise ValueError("should map token ids to numbers, or list such pairs")
        return {token: -100 if amount is False else amount for token, amount in bias}

    @field_validator("seed")
    @classmethod
    def _minus_one_is_random(cls, seed: int | None) -> int | None:
        return None if seed == -1 else seed

    def extract(self, **usual: Any) -> "Sampling":
        """The sampling part of a body that inherits from this, with `usual` for what it left out.

        The result knows which fields were given, so a model's `defaults` still come before `usual`.
        """
        values = {name: getattr(self, name) for name in Sampling.model_fields}
        given = self.model_fields_set & values.keys()
        values |= {name: value for name, value in usual.items() if name not in given}
        return Sampling.model_construct(given, **values)


@dataclass(frozen=True)
class Chat:
    """A conversation that has not met a chat template yet."""

    messages: tuple[Mapping[str, Any], ...]
    """Each has a `role`, a `content` that is a string, and whatever else the client sent."""
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    cache_breakpoints: tuple[str, ...] = field(default=(), kw_only=True)
    """Texts in its messages, each ending where the client expects a later prompt to diverge."""


@dataclass(frozen=True, eq=False)
class Embeddings:
    """A prompt of rows in place of tokens, as transformers' `inputs_embeds`."""

    rows: NDArray[np.float32]
    """Of the shape (positions, the model's width). Beside `ids`, it may be flat."""
    ids: tuple[int, ...] | None = None
    """The rows take the places of all of these, or of the model's `placeholder_token` in them."""


@dataclass(frozen=True)
class Texts:
    """Asks for a vector of each text, or of each list of ids, in place of a continuation."""

    inputs: tuple[str | tuple[int, ...], ...]
    query: str | None = field(default=None, kw_only=True)
    """With this, each text's vector is one value: its relevance to the query."""


AnyPrompt: TypeAlias = Chat | str | tuple[int, ...] | Embeddings | Speech | Texts
CacheIsolation: TypeAlias = Literal["salt", "key"] | None


class CacheScope(NamedTuple):
    """Cached prefixes are shared only within one."""

    salt: str = ""
    """Tells API keys, and their requests' salts, apart."""
    adapter: str | None = None

    @classmethod
    def of(cls, generation: "Generation") -> Self:
        return cls(generation.cache_scope, generation.adapter)


@dataclass(frozen=True)
class Generation:
    """One prompt, and all that is asked about it. Change it with `dataclasses.replace`."""

    prompt: AnyPrompt
    model: str = "default"
    sampling: Sampling = field(default_factory=Sampling)
    dialect: str = "completions"
    """The reply's form. "chat" and "completions" have plugins' fields, and others have none."""
    fields: Mapping[str, Any] = field(default_factory=dict)
    """The plugins' fields that the request, or the model's `defaults`, gave."""
    logprobs: int | None = None
    """Score every reported token, along with this many of the likeliest at its position."""
    report_prompt: bool = False
    """Begin the events with a `Prompt`."""
    report_ids: bool = False
    """Refuse a backend that would give text without its tokens."""
    request_id: str = field(default_factory=lambda: uuid4().hex)
    """Shared by the prompts of one batched request."""
    stream: bool = True
    """False if the client is sent nothing until the end."""
    native: Mapping[str, Any] = field(default_factory=dict)
    """The plugins' fields that the backend has claimed, as JSON. They are not in `fields`."""
    renders_here: bool = True
    """False if the backend applies a chat template of its own, and parses the reply."""
    outline: Outline = field(default_factory=Outline)
    cache_scope: str = ""
    """A backend must share cached prefixes only between generations that have the same.

    With an adapter, it ends with a slash and the adapter's name.
    """
    _: KW_ONLY
    adapter: str | None = None
    """The name of one of the model's `adapters`."""
    images: Mapping[str, Image] = field(default_factory=dict)
    """By the mark that stands for each in the text of a chat's messages."""
    documents: Mapping[str, Document] = field(default_factory=dict)
    """By their marks too. The core has replaced them with their contents before any hook runs."""
    cache_on_disk: bool = True
    """False if its state may be kept only in memory."""
    is_flex: bool = False
    """True for bulk work, which uses what other generations leave."""
    omits_hints: bool = False
    """True if a hint that the model cannot take, such as an effort, is left out and not refused."""
    compares_branches: bool = False
    """Set by a search that ranks continuations. A format should then have few spellings."""
    defaulted: frozenset[str] = frozenset()
    """The `fields` that came from the model's `defaults`, and not from the request."""
    served_by: str | None = None
    """The only one of a route's models that may answer."""
    cache_isolation: CacheIsolation = None
    """Why its `cache_scope` matters: the request has a salt, or there are other API keys."""
    tools: Toolset | None = None
    """A dialect sets these three. The plugin for tools sets this one for OpenAI's routes too."""
    format: ReplyFormat | None = None
    thinking: Thinking | None = None
    params: Mapping[str, str] = field(default_factory=dict)
    """The client's names for the prompt and for fields, as `GatewayError.respell` takes them."""
    takes_default_fields: bool = True
    """False leaves out the plugins' fields in the model's `defaults`, such as a schema."""
    prompt_made_by: str | None = None
    """The field for which a plugin has replaced the client's prompt. It cannot be echoed."""
    _attached: Mapping[type, Any] = field(default_factory=dict, repr=False)

    @classmethod
    def of_chat(
        cls, messages: Iterable[Mapping[str, Any]], *, continues: bool = False, **rest: Any
    ) -> Self:
        """From messages whose content may be a list of text parts and `Image`s."""
        flat, images, documents, marked = flatten(messages)
        chat = Chat(flat, not continues, continues, cache_breakpoints=marked)
        return cls(chat, dialect="chat", images=images, documents=documents, **rest)

    def attach(self, value: object) -> Self:
        """A copy that carries a plugin's private value. Only its class can find it again."""
        return replace(self, _attached={**self._attached, type(value): value})

    def attached(self, kind: type[T]) -> T | None:
        return self._attached.get(kind)
