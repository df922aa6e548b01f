"""`Pipeline`: one model, called like a function."""

import json
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from functools import cached_property, partial
from itertools import cycle
from typing import Any, Literal, Self, TypeAlias, overload

from gateway.api.body import BodyReader, without_nulls
from gateway.api.openai.chat import ChatRequest
from gateway.api.openai.completions import CompletionRequest
from gateway.api.openai.request import GenerationRequest
from gateway.core import Core
from gateway.errors import RequestError, SettingError
from gateway.generation import Chat, Embeddings, Generation, Texts
from gateway.media import Speech
from gateway.pipeline.config import GenerationConfig, room_after, sampling_fields, too_long
from gateway.pipeline.loop_thread import LoopThread, naming_prompt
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
Result: TypeAlias = Output | Iterator[Output] | list[Output]


class Pipeline:
    """Loads a model, and frees it when it is closed, dropped, or Python exits. Thread-safe.

    `settings` are a model's keys in the YAML file, but `plugins` and `prompt_cache` are sections.
    """

    def __init__(
        self,
        source: str | os.PathLike[str],
        *,
        plugins: Mapping[str, Any] | None = None,
        **settings: Any,
    ) -> None:
        source, prompt_cache = os.fspath(source), settings.pop("prompt_cache", None)
        config = {"models": {name_of(source): {"source": source, **settings}}}
        for name in settings.keys() & {"lazy", "idle_seconds", "replicas"}:
            raise SettingError((name,), "a pipeline holds its model until it is closed.")
        sections = {"plugins": plugins or {}, "prompt_cache": prompt_cache or {}}
        self._gateway = Core(validate_section(Settings, {**config, **sections}, ()))
        isolate_models(self._gateway)
        self._host = LoopThread(self._gateway)
        [self._model] = self._gateway.models
        self.model = TokenModel(self._host, self._model)
        # `model` may be kept after the pipeline is dropped.
        weakref.finalize(self.model, self._host.abandon)

    @cached_property
    def tokenizer(self) -> TextCodec:
        return TextCodec(self._model.require_tokenizer("tokenizer"))

    @overload
    def chat(self, history: list[list[Any]], config: Config = None, **_: Any) -> list[Output]: ...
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
    ) -> Result:
        """`history` is messages, the user's and the assistant's texts, or a list of such lists."""

        def body(history: History) -> dict[str, Any]:
            listed = history if isinstance(history, list | tuple) else [history]
            messages = [
                dict(turn) if isinstance(turn, Mapping) else {"role": role, "content": turn}
                for role, turn in zip(cycle(("user", "assistant")), listed)
            ]
            return {**fields, "messages": messages}

        bodies = list(map(body, history)) if _is_list_of(list, history) else body(history)
        return self._run(ChatRequest, bodies, config, stream)

    @overload
    def generate(
        self, prompt: list[str] | list[list[int]], config: Config = None, **_: Any
    ) -> list[Output]: ...
    @overload
    def generate(
        self, prompt: Text = "", config: Config = None, *, stream: Literal[False] = False, **_: Any
    ) -> Output: ...
    @overload
    def generate(
        self, prompt: Text = "", config: Config = None, *, stream: Literal[True], **_: Any
    ) -> Iterator[Output]: ...
    def generate(
        self, prompt: Any = "", config: Config = None, *, stream: bool = False, **fields: Any
    ) -> Result:
        """Continues a text, token ids, a list of either, or `prompt_embeds`."""
        if hasattr(rows := fields.get("prompt_embeds"), "tolist"):
            fields["prompt_embeds"] = rows.tolist()  # type: ignore[union-attr]

        def body(prompt: Text) -> dict[str, Any]:
            return {**fields, "prompt": prompt if isinstance(prompt, str) else list(as_ids(prompt))}

        bodies = list(map(body, prompt)) if _is_list_of(str | list, prompt) else body(prompt)
        return self._run(CompletionRequest, bodies, config, stream)

    def post(self, path: str, body: Mapping[str, Any]) -> Any:
        """What one of the server's routes answers with, through no socket.

        A body that has an open file is sent as a form.
        """
        for name, value in body.items():
            _require_unicode(value, name)
        return self._host.post(path, dict(body))

    def __getattr__(self, name: str) -> Callable[..., Any]:
        """Plugins add methods, such as `decide`."""
        tables = (
            () if name.startswith("_") else self._gateway.plugins.gather("gateway_pipeline_methods")
        )
        for _, methods in tables:
            if name in methods:
                return partial(methods[name], self)
        raise AttributeError(f"A pipeline has no '{name}', and no plugin that is on adds it.")

    def close(self) -> None:
        self._host.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(
        self,
        kind: type[GenerationRequest],
        bodies: dict[str, Any] | list[dict[str, Any]],
        config: Config,
        stream: bool,
    ) -> Result:
        def read(body: dict[str, Any]) -> Generation:
            if config is not None:
                body = sampling_fields(config, self._model) | without_nulls(body)
            generation = replace(read_generation(self._gateway, kind, body), stream=stream)
            return generation if config is None else self._fitted(generation, config)

        if isinstance(bodies, dict):
            return (
                self._stream(read(bodies)) if stream else whole_of(self._host.deltas(read(bodies)))
            )
        if stream:
            raise RequestError("stream: a list of prompts has only whole replies.", param="stream")
        generations = []
        for at, body in enumerate(bodies):
            with naming_prompt(at):
                generations.append(read(body))
        return list(map(whole_of, self._host.all_deltas(generations)))

    def _stream(self, generation: Generation) -> Iterator[Output]:
        with closing(self._host.deltas(generation)) as deltas:
            yield from map(piece_of, deltas)

    def _fitted(self, generation: Generation, config: GenerationConfig) -> Generation:
        """With its prompt within `max_context_length`, and its reply within `max_length`."""
        if not (config.max_context_length or config.max_length):
            return generation
        while (length := self._length(generation)) > (config.max_context_length or length):
            prompt = generation.prompt
            if not isinstance(prompt, Chat) or not (shorter := _without_oldest_turn(prompt)):
                raise too_long(length, config, "max_context_length")
            generation = replace(generation, prompt=shorter)
        limits = (room_after(length, config), generation.sampling.max_tokens)
        update = {"max_tokens": min((each for each in limits if each is not None), default=None)}
        return replace(generation, sampling=generation.sampling.model_copy(update=update))

    def _length(self, generation: Generation) -> int:
        """Of the prompt, with what the plugins add to it."""
        if isinstance(generation.prompt, Embeddings):
            return len(generation.prompt.rows)
        self._model.require_tokenizer("max_length")
        prompt = self._host.prepare(generation).prompt
        assert not isinstance(prompt, Embeddings | Speech | Texts)
        return len(self._model.encode(prompt))


def read_generation(
    gateway: Core, kind: type[GenerationRequest], given: dict[str, Any]
) -> Generation:
    body, fields, aliases = BodyReader(gateway, kind, kind.dialect).validate(given)
    for name in given.keys() & {"prompt", "messages"}:
        _require_unicode(given[name], name)
    generation, *others = body.generations(fields, max_tokens=None)
    if others:
        raise RequestError("prompt_embeds: a call has one prompt.", param="prompt_embeds")
    return replace(generation, params=aliases)


def _require_unicode(value: object, param: str) -> None:
    """Python reads bytes that are not UTF-8 as lone surrogates, which no tokenizer takes."""
    try:
        json.dumps(value, ensure_ascii=False, skipkeys=True, default=lambda _: None).encode()
    except UnicodeError:
        raise RequestError(f"{param}: the text is not valid UTF-8.", param=param) from None


def _is_list_of(kind: Any, given: object) -> bool:
    return isinstance(given, list) and bool(given) and all(isinstance(it, kind) for it in given)


def _without_oldest_turn(chat: Chat) -> Chat | None:
    """What comes before the user's first message, and their last message, always stay."""
    messages = chat.messages
    match [index for index, message in enumerate(messages) if message["role"] == "user"]:
        case [first, second, *_]:
            return replace(chat, messages=messages[:first] + messages[second:])
    return None
