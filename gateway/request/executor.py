"""Takes a generation through the plugins to a model in this process: natively, or stepped."""

from collections.abc import AsyncIterator, Callable, Set
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from dataclasses import dataclass, replace
from typing import Any

from pydantic import TypeAdapter

from gateway.backend import Capabilities
from gateway.errors import RequestError
from gateway.generation import Chat, Generation, Texts
from gateway.media import Speech
from gateway.model import Model
from gateway.models.loaded import Started
from gateway.plugins.attribution import attribute_errors, attributed_events
from gateway.plugins.manager import plugin_label
from gateway.request.hooks import HookCaller
from gateway.request.images import without_results_images

ANY: TypeAdapter[Any] = TypeAdapter(Any)


@dataclass(frozen=True)
class LocalExecutor:
    hooks_for: Callable[[Generation], HookCaller]

    async def prepare(self, generation: Generation) -> Generation:
        hooks = self.hooks_for(generation)
        return hooks.model.with_turn_end(await hooks.prepare(generation, hooks.preparers()))

    @asynccontextmanager
    async def start(self, generation: Generation) -> AsyncIterator[Started]:
        hooks = self.hooks_for(generation)
        model, backend = hooks.model, f"The backend '{hooks.model.backend}'"
        if not model.capabilities.sees_images:
            generation = without_results_images(generation)
        _check_kind(generation, model)
        async with AsyncExitStack() as stack:
            with attribute_errors(backend):
                claimed = await model.generator.claims(generation)
            generation = model.with_turn_end(await _prepare(generation, claimed, hooks, stack))
            decoding = await hooks.decoding(generation, stack)
            transforms = await hooks.ask("gateway_transform", generation)
            with attribute_errors(backend):
                is_stepped = model.generator.steps(generation, decoding)
                started = model.generator.generate(generation, decoding)
                events = await stack.enter_async_context(started)
            stages = [(plugin_label(plugin), transform) for plugin, transform in transforms]
            for name, transform in [(backend, None), *stages]:
                staged = aclosing(attributed_events(name, events, transform))
                events = await stack.enter_async_context(staged)
            yield Started(generation, "stepped" if is_stepped else "native", events)


async def _prepare(
    asked: Generation, claimed: Set[str], hooks: HookCaller, stack: AsyncExitStack
) -> Generation:
    """The backend does what it can by itself, unless the plugins must choose the tokens.

    A plugin does not see the fields that the backend has claimed, and so stands down. Where the
    claim may yet be withdrawn, the plugins that it affects wait until that is known.
    """
    own = {name: it for name, it in asked.fields.items() if name in claimed}
    generation = replace(
        asked,
        fields={name: it for name, it in asked.fields.items() if name not in claimed},
        native=ANY.dump_python(own, mode="json", by_alias=True, exclude_unset=True),
        renders_here=not (
            hooks.model.capabilities.renders_chats and isinstance(asked.prompt, Chat)
        ),
    )
    waiting = hooks.preparers()
    if hooks.model.tokenizer and (claimed or not generation.renders_here):
        first = [each for each in waiting if not hooks.depends_on_backend(each, claimed)]
        waiting = [each for each in waiting if each not in first]
        generation = await hooks.prepare(generation, first)
        if await hooks.choose_tokens(generation, stack):
            fields = {**own, **generation.fields}
            generation = replace(generation, fields=fields, native={}, renders_here=True)
    return await hooks.prepare(generation, waiting)


def _check_kind(generation: Generation, model: Model) -> None:
    able, prompt, name = model.capabilities, generation.prompt, model.name
    if isinstance(prompt, Speech):
        is_able, lack = able.hears, "hears no sound. Ask a Whisper model"
    elif not isinstance(prompt, Texts):
        route = "embeddings" if able.embeds else "audio/transcriptions" if able.hears else "rerank"
        is_able, lack = able.generates, f"generates no text. Use /v1/{route}"
        lack = f"takes no prompt of text. Use /v1/{route}" if able.hears else lack
    elif prompt.query is None:
        is_able, lack = able.embeds, "has no embeddings. Ask an embedding model"
    else:
        is_able, lack = able.reranks, "does not rerank. Ask a cross-encoder"
    if not is_able:
        raise RequestError(f"The model '{name}' {_kind_of(able)}, and {lack}.", param="model")
    for image in () if able.sees_images else generation.images.values():
        raise image.refusal(f"the model '{name}' cannot see images on {model.backend}")


def _kind_of(able: Capabilities) -> str:
    if able.hears:
        return "transcribes speech"
    if able.renders_chats:
        return "is on another server"
    if able.embeds:
        return "is an embedding model"
    return "is a reranker" if able.reranks else "generates text"
