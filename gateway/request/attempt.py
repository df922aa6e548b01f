"""One generation on one model: through the hooks and the backend, to events."""

import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import (
    AsyncExitStack,
    aclosing,
    asynccontextmanager,
    suppress,
)
from dataclasses import replace

from gateway.context import current_request
from gateway.errors import GatewayError, RequestError, UnsupportedError
from gateway.events import Delta, Event, Usage
from gateway.generation import Generation
from gateway.models.defaults import Defaults
from gateway.models.lease import Lease
from gateway.models.model import Running
from gateway.models.pool import Pool
from gateway.models.registry import may_use
from gateway.plugins.manager import ask_one
from gateway.request.hooks import HookCaller
from gateway.request.limits import check_generation
from gateway.request.log_fields import log_outcome
from gateway.request.plan import executor_for
from gateway.server import Outcome, Reply
from gateway.settings.schema import ApiKey


class Attempt:
    def __init__(
        self, generation: Generation, hooks: HookCaller, pool: Pool, defaults: Defaults
    ) -> None:
        self._generation = generation
        self._hooks = hooks
        self._model = hooks.model
        self._pool = pool
        self._defaults = defaults
        self._outcome = Outcome()
        self._began = time.monotonic()
        self._loading_seconds = 0.0
        self._prompt_tokens = 0
        self._has_started = False
        self._running = Running(current_request())

    @asynccontextmanager
    async def run(self, *, hold: bool = False, observed: bool = True) -> AsyncIterator[Reply]:
        """With `hold`, entering waits until the client would be sent something."""
        async with AsyncExitStack() as stack:
            if observed:
                stack.push_async_callback(self._report)
                self._model.running.append(self._running)
            # Once the events end, it is closed before any wait for the client.
            running = await stack.enter_async_context(AsyncExitStack())
            try:
                with (lease := await self._admit(running)):
                    reply = await self._start(running)
            except GatewayError as error:
                self._note_failure(error)
                raise
            self._has_started = True
            current_request().log_fields["path"] = f"{self._model.backend}/{reply.way}"
            events = await stack.enter_async_context(
                aclosing(self._watch(reply.events, lease, running))
            )
            if hold:
                held = await _hold(events, whole=not self._generation.stream)
                events = await stack.enter_async_context(aclosing(_after(held, events)))
            yield replace(reply, events=events)

    @asynccontextmanager
    async def prepare(self) -> AsyncIterator[Generation]:
        """The generation as the model would be given it, with no part left to the backend."""
        async with AsyncExitStack() as stack:
            await self._admit(stack)
            self._model.require_tokenizer("model")
            yield await executor_for(self._hooks).prepare(self._generation)

    async def _admit(self, stack: AsyncExitStack) -> Lease:
        current_request().log_fields["model"] = self._model.name
        if adapter := self._generation.adapter:
            current_request().log_fields["adapter"] = adapter
        self._generation = self._defaults.apply(self._generation)
        check_generation(self._generation, self._hooks.limits)
        self._check_auxiliary(key := current_request().key)
        stack.enter_context(
            self._model.admitting(self._generation.request_id, key.name if key else None)
        )
        using = self._pool.using(self._model, self._generation.request_id)
        lease = await stack.enter_async_context(using)
        self._loading_seconds = time.monotonic() - self._began
        self._generation = self._defaults.apply_publishers(self._generation)
        return lease

    async def _start(self, stack: AsyncExitStack) -> Reply:
        starting = executor_for(self._hooks).start(self._generation)
        self._generation, way, events = await stack.enter_async_context(starting)
        return Reply(self._generation, self._model, way, events)

    def _check_auxiliary(self, key: ApiKey | None) -> None:
        """A key needs no right to a second model in the `defaults`."""
        fields, usual = self._hooks.fields, self._model.settings.defaults
        for field, name in (
            fields.auxiliary_names(self._generation.fields).items() if fields else ()
        ):
            if name != usual.get(field) and not may_use(key, name):
                message = f"{field}: this key may not use '{name}'."
                raise RequestError(message, param=field, code="model_not_allowed", status=403)

    async def _watch(
        self, events: AsyncIterator[Event], lease: Lease, running: AsyncExitStack
    ) -> AsyncGenerator[Event, None]:
        outcome = self._outcome
        try:
            while True:
                with lease:
                    if (event := await anext(events, None)) is None:
                        break
                if isinstance(event, Delta):
                    if outcome.first_token_seconds is None:
                        outcome.first_token_seconds = time.monotonic() - self._began
                    # An echoed prompt's tokens come before the first delta that has its length.
                    self._prompt_tokens = self._prompt_tokens or event.prompt_tokens
                    if self._prompt_tokens or not self._generation.report_prompt:
                        self._running.tokens += len(event.tokens)
                    if event.finish_reason:
                        outcome.finish_reasons.append(event.finish_reason)
                elif isinstance(event, Usage):
                    outcome.usage, outcome.seconds = event, time.monotonic() - self._began
                    outcome.is_complete = True
                yield event
        except GatewayError as error:
            self._note_failure(error)
            raise
        current_request().finished.append(running)

    def _note_failure(self, error: GatewayError) -> None:
        if isinstance(error, UnsupportedError):
            error._locate(self._model.name, self._model.backend)
        self._outcome.error = error

    def _usage_so_far(self) -> Usage | None:
        context = self._running.context
        progress = context.progress if len(context.prefills) == 1 and self._has_started else None
        prompt = self._prompt_tokens or (progress.processed if progress else 0)
        if not (prompt or self._running.tokens):
            return None
        return Usage(prompt, self._running.tokens, progress.cache if progress else 0)

    async def _report(self) -> None:
        outcome = self._outcome
        self._model.running.remove(self._running)
        if not outcome.is_complete:
            outcome.usage, outcome.seconds = self._usage_so_far(), time.monotonic() - self._began
        log_outcome(outcome, self._loading_seconds)
        if usage := outcome.usage:
            self._model.prompt_tokens += usage.prompt_tokens
            self._model.cached_tokens += max(usage.cached_tokens, 0)
        for observer in self._hooks.plugins.implementations("gateway_finished"):
            # The failure is in the log, and the reply is complete without this plugin.
            with suppress(GatewayError):
                await ask_one(
                    observer, generation=self._generation, model=self._model, outcome=outcome
                )


async def _hold(events: AsyncIterator[Event], *, whole: bool) -> list[Event]:
    held = []
    async for event in events:
        held.append(event)
        if isinstance(event, Delta) and not whole:
            break
    return held


async def _after(held: list[Event], rest: AsyncIterator[Event]) -> AsyncGenerator[Event, None]:
    for event in held:
        yield event
    async for event in rest:
        yield event
