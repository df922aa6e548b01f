"""Asks the plugins what they make of one generation on one model."""

from collections.abc import Set
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Any

from pluggy import HookImpl

from gateway.decoding.drafts import BatchDrafter
from gateway.decoding.processors import LogitsProcessor
from gateway.decoding.search import Decoding
from gateway.errors import RequestError
from gateway.generation import Chat, Generation, Texts
from gateway.models.model import HostedModel
from gateway.plugins.attribution import (
    AttributedBatchDrafter,
    AttributedDrafter,
    AttributedSearch,
    attribute_errors,
    attributed_processor,
)
from gateway.plugins.fields import PluginFields
from gateway.plugins.manager import Plugins, ask_one, plugin_label
from gateway.request.limits import check_constraint, check_generation, require_within
from gateway.settings.schema import Limits
from gateway.structure.mask import outline_processor


@dataclass(frozen=True)
class HookCaller:
    model: HostedModel
    plugins: Plugins
    fields: PluginFields | None
    limits: Limits

    def preparers(self) -> list[HookImpl]:
        return self.plugins.implementations("gateway_prepare")

    def depends_on_backend(self, preparer: HookImpl, claimed: Set[str]) -> bool:
        owns_a_claim = self.fields and self.fields.first_of(preparer.plugin_name, claimed)
        return bool(owns_a_claim) or "renders_here" in preparer.argnames

    async def prepare(self, generation: Generation, preparers: list[HookImpl]) -> Generation:
        for plugin in preparers:
            here = generation.renders_here
            changed = await ask_one(
                plugin, generation=generation, model=self.model, renders_here=here
            )
            if changed:
                generation = changed
                self._check_change(generation, plugin_label(plugin.plugin_name))
        return generation

    async def choose_tokens(self, generation: Generation, stack: AsyncExitStack) -> bool:
        """Whether any plugin has a processor or a search for it."""
        decoding = await self.decoding(generation, stack)
        return bool(decoding.processors or decoding.search)

    async def decoding(self, generation: Generation, stack: AsyncExitStack) -> Decoding:
        """`stack` keeps the auxiliary models that the generation names."""
        if isinstance(generation.prompt, Texts):
            return Decoding()
        named = self.fields.auxiliary_names(generation.fields) if self.fields else {}
        auxiliary = self.model.loaded.auxiliary
        assert auxiliary
        for field, name in named.items():
            await stack.enter_async_context(auxiliary.using(field, name))
        processors = [
            (name, attributed_processor(plugin_label(name), each))
            for name, answer in await self.ask("gateway_logits_processor", generation)
            for each in (answer if isinstance(answer, list) else [answer])
        ]
        formats = await self._outline_processors(generation)
        searches = await self.ask("gateway_search", generation)
        asking = [self._field_of(name, generation) for name, _ in searches]
        if len(searches) > 1:
            first, second = (asking[at] or plugin_label(searches[at][0]) for at in (0, 1))
            message = f"{first} and {second} each replace the search. Ask for one of them."
            raise RequestError(message, param=asking[1])
        search = AttributedSearch(*_labelled(searches[0])) if searches else None
        params = [it.request_field or self._field_of(name, generation) for name, it in processors]
        for (_, processor), param in zip(processors, params, strict=True):
            if processor.companion and isinstance(chat := processor.companion.prompt, Chat):
                require_within(self.limits, "messages", len(chat.messages), param)
            if search and not search.draws and processor.runs_at == "after_filters":
                other = asking[0] or search
                message = f"{param or processor} filters a random draw, and {other} makes none."
                raise RequestError(message, param=param)
            must_rewind = hasattr(processor, "review_tokens") and not processor.masks_instead
            if search and not search.draws and must_rewind:
                other = asking[0] or search
                message = f"{param or processor} takes tokens back, which {other} cannot do."
                raise RequestError(message, param=param)
        params += [each.param.partition(".")[0] for each in generation.outline.constraints]
        return Decoding(
            [*(processor for _, processor in processors), *formats],
            search,
            next(iter(params + asking), None),
            await self._drafter(generation),
        )

    async def ask(self, hook: str, generation: Generation, **more: object) -> list[tuple[str, Any]]:
        return await self.plugins.ask(hook, generation=generation, model=self.model, **more)

    async def _drafter(self, generation: Generation) -> BatchDrafter | None:
        if not self.model.tokenizer or not (
            answers := await self.ask("gateway_drafter", generation)
        ):
            return None
        owner, drafter = _labelled(answers[0])
        if isinstance(drafter, BatchDrafter):
            return AttributedBatchDrafter(owner, drafter)
        return AttributedDrafter(owner, drafter)

    async def _outline_processors(self, generation: Generation) -> list[LogitsProcessor]:
        """The processor that enforces the outline, if it needs one."""
        outline, grammars = generation.outline, list[LogitsProcessor]()
        for constraint in outline.constraints:
            check_constraint(constraint, self.limits)
            if not (
                answers := await self.ask("gateway_compile", generation, constraint=constraint)
            ):
                field = constraint.param.partition(".")[0]
                message = f"{field} needs a plugin that enforces formats, and none is on."
                raise RequestError(message, param=field, code="unsupported_parameter")
            grammars.append(attributed_processor(*_labelled(answers[0])))
        has_limit = outline.aside is not None and outline.aside.limit is not None
        if outline.has_parts and (grammars or has_limit):
            return [outline_processor(generation, self.model.require_tokenizer(None), grammars)]
        return grammars

    def _check_change(self, generation: Generation, plugin: str) -> None:
        try:
            with attribute_errors(plugin):
                check_generation(generation, self.limits)
        except RequestError as error:
            error.args = (f"{plugin} took the request past a limit. {error}",)
            raise

    def _field_of(self, plugin: str, generation: Generation) -> str | None:
        return self.fields.first_of(plugin, generation.fields) if self.fields else None


def _labelled(answer: tuple[str, Any]) -> tuple[str, Any]:
    plugin, result = answer
    return plugin_label(plugin), result
