"""`response_format` and vLLM's guided fields: holds a reply to a schema, a regex or a grammar."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, closing, contextmanager
from dataclasses import replace

from pydantic import BaseModel, Field

from gateway import Constraint, Generation, LogitsProcessor, Model, UnsupportedError, hookimpl
from gateway_structured_output.compiler import Compiler
from gateway_structured_output.fields import Fields, find_constraint
from gateway_structured_output.guide import Guide
from gateway_structured_output.trials import Trials


class StructuredOutput:
    class Settings(BaseModel):
        item_separator: str = Field(", ", pattern=r"^[ \t\n]{0,8},[ \t\n]{0,8}$")
        key_separator: str = Field(": ", pattern=r"^[ \t\n]{0,8}:[ \t\n]{0,8}$")
        compile_seconds: float = Field(5, gt=0, le=3600)
        cache_size: int = Field(64, ge=1)

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._trials = Trials(settings.compile_seconds)
        self._compilers: dict[Model, Compiler] = {}

    @hookimpl
    def gateway_request_fields(self) -> type[BaseModel]:
        return Fields

    @hookimpl
    @asynccontextmanager
    async def gateway_lifespan(self) -> AsyncIterator[None]:
        # Not at once, when it would take a core from the first request.
        warming = asyncio.get_running_loop().call_later(1, self._trials.warm_up)
        with closing(self._trials):
            try:
                yield
            finally:
                warming.cancel()

    @hookimpl
    @contextmanager
    def gateway_model_lifespan(self, model: Model) -> Iterator[None]:
        settings = self._settings
        if model.tokenizer and model.tokenizer.end_tokens:
            separators = settings.item_separator, settings.key_separator
            compiler = Compiler(model.tokenizer, self._trials, separators, settings.cache_size)
            self._compilers[model] = compiler
        try:
            yield
        finally:
            self._compilers.pop(model, None)

    @hookimpl
    def gateway_prepare(self, generation: Generation) -> Generation | None:
        if not (answer := find_constraint(generation.fields, generation.format)):
            return None
        return replace(generation, outline=replace(generation.outline, answer=answer))

    # Last, so that a plugin with another grammar engine can take its place.
    @hookimpl(trylast=True)
    async def gateway_compile(
        self, constraint: Constraint, generation: Generation, model: Model
    ) -> LogitsProcessor:
        if not (compiler := self._compilers.get(model)):
            field = constraint.param.partition(".")[0]
            raise UnsupportedError(field, "it has no such feature, and no logits for the plugin")
        grammar = await compiler.compile(constraint)
        return Guide(grammar, constraint, generation.sampling)
