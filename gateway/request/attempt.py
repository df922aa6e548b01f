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
from gateway.models.lease import Lease
from gateway.models.pool import Pool
from gateway.models.registry import may_use
from gateway.plugins.manager import ask_one
from gateway.request.hooks import HookCaller
from gateway.request.limits import check_generation
from gateway.request.log_fields import log_outcome
from gateway.server import Outcome, Reply
from gateway.settings.schema import ApiKey
from gateway.usage import Ledger


class Attempt:
    def __init__(
        self,
        generation: Generation,
        hooks: HookCaller,
        pool: Pool,
        key: ApiKey | None,
        ledger: Ledger,
    ) -> None:
        self._key, self._ledger = key, ledger
        self._generation = generation
        self._hooks = hooks
        self._model = hooks.model
        self._pool = pool
        self._defaults = hooks.model.plan.defaults
        self._lease = Lease(generation)
        self._outcome = Outcome()
        self._loading_seconds = 0.0
        self._prompt_tokens = 0
        self._has_started = False

    @asynccontextmanager
    async def run(self, *, hold: bool = False, observed: bool = True) -> AsyncIterator[Reply]:
        """With `hold`, entering waits until the client would be sent something."""
        async with AsyncExitStack() as stack:
            if observed:
                stack.push_async_callback(self._report)
            # Once the events end, it is closed before any wait for the client.
            running = await stack.enter_async_context(AsyncExitStack())
            try:
                await self._admit(running)
                with self._lease:
                    reply = await self._start(running)
            except GatewayError as error:
                self._note_failure(error)
                raise
            self._has_started = True
            current_request().log_fields["path"] = f"{self._model.backend}/{reply.way}"
            events = await stack.enter_async_context(aclosing(self._watch(reply.events, running)))
            if hold:
                held = await _hold(events, whole=not self._generation.stream)
                events = await stack.enter_async_context(aclosing(_after(held, events)))
            yield replace(reply, events=events)

    @asynccontextmanager
    async def prepare(self) -> AsyncIterator[Generation]:
        """The generation as the model would be given it, with no part left to the backend."""
        async with AsyncExitStack() as stack:
            try:
                await self._admit(stack)
                self._model.require_tokenizer("model")
                yield await self._model.loaded.executor.prepare(self._generation)
            except GatewayError as error:
                self._note_failure(error)
                raise

    async def _admit(self, stack: AsyncExitStack) -> None:
        context = current_request()
        context.names = {**context.names, **self._generation.params}
        context.log_fields["model"] = self._model.name
        if adapter := self._generation.adapter:
            context.log_fields["adapter"] = adapter
        self._generation = self._defaults.apply(self._generation)
        check_generation(self._generation, self._hooks.limits)
        self._check_auxiliary(self._key)
        await stack.enter_async_context(self._pool.using(self._model, self._lease))
        self._loading_seconds = time.monotonic() - self._lease.began
        self._generation = self._defaults.apply_publishers(self._generation)

    async def _start(self, stack: AsyncExitStack) -> Reply:
        starting = self._model.loaded.executor.start(self._generation)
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
        self, events: AsyncIterator[Event], running: AsyncExitStack
    ) -> AsyncGenerator[Event, None]:
        outcome = self._outcome
        try:
            while True:
                with self._lease:
                    if (event := await anext(events, None)) is None:
                        break
                if isinstance(event, Delta):
                    if outcome.first_token_seconds is None:
                        outcome.first_token_seconds = time.monotonic() - self._lease.began
                    # An echoed prompt's tokens come before the first delta that has its length.
                    self._prompt_tokens = self._prompt_tokens or event.prompt_tokens
                    if self._prompt_tokens or not self._generation.report_prompt:
                        self._lease.tokens += len(event.tokens)
                    if event.finish_reason:
                        outcome.finish_reasons.append(event.finish_reason)
                elif isinstance(event, Usage):
                    outcome.usage, outcome.seconds = event, time.monotonic() - self._lease.began
                    outcome.is_complete = True
                yield event
        except GatewayError as error:
            self._note_failure(error)
            raise
        current_request().finished.append(running)

    def _note_failure(self, error: GatewayError) -> None:
        if isinstance(error, UnsupportedError):
            error._locate(self._model.name, self._model.backend)
        if error is not self._outcome.error:
            error.respell(self._generation.params)
        self._outcome.error = error

    def _usage_so_far(self) -> Usage | None:
        context = self._lease.context
        progress = context.progress if len(context.prefills) == 1 and self._has_started else None
        prompt = self._prompt_tokens or (progress.processed if progress else 0)
        if not (prompt or self._lease.tokens):
            return None
        return Usage(prompt, self._lease.tokens, progress.cache if progress else 0)

    async def _report(self) -> None:
        outcome = self._outcome
        if not outcome.is_complete:
            outcome.usage, outcome.seconds = (
                self._usage_so_far(),
                time.monotonic() - self._lease.began,
            )
        log_outcome(outcome, self._loading_seconds)
        if usage := outcome.usage:
            name = self._generation.adapter or self._model.name
            self._ledger.add(self._lease.context.caller, name, usage)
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
