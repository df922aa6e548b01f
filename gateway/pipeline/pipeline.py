"""`Pipeline`: one model, called like a function."""

import os
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from itertools import cycle
from typing import Any, Literal, Self, TypeAlias, overload

from gateway.api.body import BodyReader, without_nulls
from gateway.api.openai.chat import ChatRequest
from gateway.api.openai.completions import CompletionRequest
from gateway.api.openai.request import GenerationRequest
from gateway.core import Core
from gateway.errors import RequestError, SettingError
from gateway.generation import Chat, Embeddings, Generation, Texts
from gateway.pipeline.config import GenerationConfig, room_after, sampling_fields, too_long
from gateway.pipeline.host import Host
from gateway.pipeline.output import Output, piece_of, whole_of
from gateway.pipeline.tokens import TextCodec, TokenModel, as_ids
from gateway.settings.schema import Settings
from gateway.settings.section import validate_section
from gateway.settings.sources import name_of
from gateway.workers.isolated import isolate_models

Turn: TypeAlias = str | Mapping[str, Any]
History: TypeAlias = Turn | list[Any] | tuple[Turn, ...]
Text: TypeAlias = str | Iterable[int]
Config: TypeAlias = GenerationConfig | None


class Pipeline:
    """Loads a model, and frees it when it is closed, dropped, or Python exits. Thread-safe.

    `settings` are a model's keys in the YAML file, and `plugins` is the file's section.
    """

    def __init__(
        self,
        source: str | os.PathLike[str],
        *,
        plugins: Mapping[str, Any] | None = None,
        **settings: Any,
    ) -> None:
        source = os.fspath(source)
        config = {"models": {name_of(source): {"source": source, **settings}}}
        for name in settings.keys() & {"lazy", "idle_seconds", "replicas"}:
            raise SettingError((name,), "a pipeline holds its model until it is closed.")
        self._gateway = Core(validate_section(Settings, config | {"plugins": plugins or {}}, ()))
        isolate_models(self._gateway)
        self._host = Host(self._gateway)
        [self._model] = self._gateway.models
        self.model = TokenModel(self._host, self._model)
        # `model` may be kept after the pipeline is dropped.
        weakref.finalize(self.model, self._host.abandon)

    @cached_property
    def tokenizer(self) -> TextCodec:
        return TextCodec(self._model.require_tokenizer("tokenizer"))

    @overload
    def chat(
        self, history: History, config: Config = None, *, stream: Literal[False] = False, **_: Any
    ) -> Output: ...
    @overload
    def chat(
        self, history: History, config: Config = None, *, stream: Literal[True], **_: Any
    ) -> Iterator[Output]: ...
    def chat(
        self, history: History, config: Config = None, *, stream: bool = False, **fields: Any
    ) -> Output | Iterator[Output]:
        """`history` is messages, or the user's and the assistant's texts in turn."""
        listed = history if isinstance(history, list | tuple) else [history]
        turns = zip(cycle(("user", "assistant")), listed)
        messages = [
            dict(turn) if isinstance(turn, Mapping) else {"role": role, "content": turn}
            for role, turn in turns
        ]
        return self._run(ChatRequest, {**fields, "messages": messages}, config, stream)

    @overload
    def generate(
        self, prompt: Text = "", config: Config = None, *, stream: Literal[False] = False, **_: Any
    ) -> Output: ...
    @overload
    def generate(
        self, prompt: Text = "", config: Config = None, *, stream: Literal[True], **_: Any
    ) -> Iterator[Output]: ...
    def generate(
        self, prompt: Text = "", config: Config = None, *, stream: bool = False, **fields: Any
    ) -> Output | Iterator[Output]:
        """Continues a text, token ids, or `prompt_embeds`."""
        body = {**fields, "prompt": prompt if isinstance(prompt, str) else list(as_ids(prompt))}
        if hasattr(rows := body.get("prompt_embeds"), "tolist"):
            body["prompt_embeds"] = rows.tolist()  # type: ignore[union-attr]
        return self._run(CompletionRequest, body, config, stream)

    def close(self) -> None:
        self._host.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(
        self, kind: type[GenerationRequest], given: dict[str, Any], config: Config, stream: bool
    ) -> Output | Iterator[Output]:
        if config is not None:
            given = sampling_fields(config, self._model) | without_nulls(given)
        declared, limits = self._gateway.fields[kind.dialect], self._gateway.settings.limits
        reader = BodyReader(kind, declared, limits, ignore_unknown=False)
        body, fields = reader.validate(given)
        generation, *others = body.generations(fields, max_tokens=None)
        if others:
            raise RequestError("prompt_embeds: a call has one prompt.", param="prompt_embeds")
        generation = replace(generation, stream=stream)
        if config is not None:
            generation = self._fitted(generation, config)
        return self._stream(generation) if stream else whole_of(self._host.deltas(generation))

    def _stream(self, generation: Generation) -> Iterator[Output]:
        with closing(self._host.deltas(generation)) as deltas:
            yield from map(piece_of, deltas)

    def _fitted(self, generation: Generation, config: GenerationConfig) -> Generation:
        """With its prompt within `max_context_length`, and its reply within `max_length`."""
        while (length := self._length(generation)) > config.max_context_length:
            prompt = generation.prompt
            if not isinstance(prompt, Chat) or not (shorter := _without_oldest_turn(prompt)):
                raise too_long(length, config, "max_context_length")
            generation = replace(generation, prompt=shorter)
        limits = (room_after(length, config), generation.sampling.max_tokens)
        update = {"max_tokens": min(each for each in limits if each is not None)}
        return replace(generation, sampling=generation.sampling.model_copy(update=update))

    def _length(self, generation: Generation) -> int:
        """Of the prompt, with what the plugins add to it."""
        if isinstance(generation.prompt, Embeddings):
            return len(generation.prompt.rows)
        self._model.require_tokenizer("max_length")
        prompt = self._host.prepare(generation).prompt
        assert not isinstance(prompt, Embeddings | Texts)
        return len(self._model.encode(prompt))


def _without_oldest_turn(chat: Chat) -> Chat | None:
    """What comes before the user's first message, and their last message, always stay."""
    messages = chat.messages
    match [index for index, message in enumerate(messages) if message["role"] == "user"]:
        case [first, second, *_]:
            return replace(chat, messages=messages[:first] + messages[second:])
    return None
