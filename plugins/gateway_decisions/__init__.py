"""OpenAI's `/v1/decisions`: questions about one input, with a probability for every option."""

import asyncio
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AsyncExitStack
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple
from uuid import uuid4

from gateway import (
    Delta,
    Endpoint,
    Exchange,
    Gateway,
    GatewayError,
    Generation,
    Message,
    Model,
    Pipeline,
    RequestError,
    Sampling,
    Thinking,
    UnsupportedError,
    Usage,
    hookimpl,
)
from gateway_decisions.questions import Scores, Wording, answer_to, wordings_of
from gateway_decisions.request import DecisionRequest, Json, parts_of
from gateway_decisions.search import LOGPROBS, LONGEST_LEAD, LabelSearch, among_alternatives

PARAMS = {"messages.*": "input", "top_logprobs": "questions"}
MOST_AT_ONCE = 32
# Remote servers give 20 alternatives, or 5.
MOST_REMOTE, FEWEST_REMOTE = 20, 5


class Labels(NamedTuple):
    options: tuple[tuple[str, ...], ...]
    """The spellings of each."""
    alternatives: int
    """How many to ask of a remote server."""


def decide(pipeline: Pipeline, input: Any, questions: Iterable[Mapping[str, Any]]) -> list[Json]:
    """The answers of `/v1/decisions`."""
    body = {"input": input, "questions": list(questions)}
    return list(pipeline.post("/v1/decisions", body)["answers"])


class Decisions:
    @hookimpl
    def gateway_routes(self, gateway: Gateway) -> None:
        self._gateway = gateway

    @hookimpl
    def gateway_endpoints(self) -> list[Endpoint[Any]]:
        return [Endpoint("/v1/decisions", DecisionRequest, self._respond, is_batchable=True)]

    @hookimpl
    def gateway_pipeline_methods(self) -> dict[str, Callable[..., Any]]:
        return {"decide": decide}

    @hookimpl
    def gateway_prepare(self, generation: Generation, renders_here: bool) -> Generation | None:
        if renders_here or not (asked := generation.attached(Labels)):
            return None
        labels, most = asked
        if len(labels) > most:
            raise RequestError(
                f"questions: this server scores {most} options at most.", param="questions"
            )
        sampling = generation.sampling.model_copy(update={"max_tokens": 1})
        return replace(generation, logprobs=most, sampling=sampling)

    @hookimpl
    def gateway_search(self, generation: Generation, model: Model) -> LabelSearch | None:
        if not (asked := generation.attached(Labels)) or not generation.renders_here:
            return None
        return LabelSearch(asked.options, model.require_tokenizer("model"))

    async def _respond(self, exchange: Exchange[DecisionRequest]) -> None:
        await exchange.send(await Decider(exchange, self._gateway).decide())


@dataclass
class Decider:
    exchange: Exchange[DecisionRequest]
    gateway: Gateway
    alternatives: int = MOST_REMOTE
    request_id: str = field(default_factory=lambda: uuid4().hex)
    """Its prompts count as one request, as a batch's do."""
    model_name: str = ""
    served_by: str | None = None
    usages: list[Usage] = field(default_factory=list)
    scores: dict[tuple[int, Wording], Scores] = field(default_factory=dict)
    refused: tuple[int, Wording] | None = None

    async def decide(self) -> Json:
        """One model answers all. If it refuses a question, the one that takes that starts again."""
        questions = self.exchange.body.questions
        wordings = await asyncio.to_thread(lambda: list(map(wordings_of, questions)))
        every = [(at, each) for at, own in enumerate(wordings) for each in own]
        first, tried = every[0], set[str | None]()
        while True:
            # The first goes alone, so that any engine has cached the input before the others come.
            async with AsyncExitStack() as holding:
                await self._ask_first(*first, holding)
                is_last_try = self.served_by in tried
                tried.add(self.served_by)
                try:
                    await self._ask_together(iter([it for it in every if it != first]))
                    break
                except GatewayError:
                    if is_last_try or not self.refused:
                        raise
                    first, self.refused = self.refused, None
        answers = [
            answer_to(question, [self.scores[at, each] for each in wordings[at]])
            for at, question in enumerate(questions)
        ]
        return {"model": self.model_name, "answers": answers, "usage": self._usage()}

    async def _ask_first(self, at: int, wording: Wording, holding: AsyncExitStack) -> None:
        self.served_by = None
        try:
            await self._ask(at, wording, holding)
        except UnsupportedError as error:
            if error.param not in ("logprobs", "questions"):
                raise
            self.alternatives = FEWEST_REMOTE
            await self._ask(at, wording, holding)

    async def _ask_together(self, waiting: Iterator[tuple[int, Wording]]) -> None:
        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(MOST_AT_ONCE):
                    group.create_task(self._ask_all(waiting))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    async def _ask_all(self, waiting: Iterator[tuple[int, Wording]]) -> None:
        for each in waiting:
            try:
                async with AsyncExitStack() as holding:
                    await self._ask(*each, holding)
            except GatewayError:
                self.refused = self.refused or each
                raise

    async def _ask(self, at: int, wording: Wording, holding: AsyncExitStack) -> None:
        """The model stays loaded until `holding` is left."""
        generating = self.gateway.generate(self._generation(at, wording))
        reply = await holding.enter_async_context(generating)
        events = [event async for event in reply.events]
        self.model_name, self.served_by = reply.model_name, reply.model.name
        self.usages += [each for each in events if isinstance(each, Usage)]
        [whole] = Delta.join(each for each in events if isinstance(each, Delta))
        if exact := whole.extra.get(LOGPROBS):
            self.scores[at, wording] = Scores(exact)
        else:
            self.scores[at, wording] = among_alternatives(wording.labels, whole.tokens)

    def _generation(self, at: int, wording: Wording) -> Generation:
        body = self.exchange.body
        *history, last = body.messages()
        given = last["content"]
        if given and isinstance(given[-1], dict):  # A hybrid model takes a checkpoint here.
            given[-1] |= {"cache_control": {"type": "ephemeral"}}
        asked = parts_of(body.questions[at].instructions, f"questions[{at}].instructions")
        gap = [{"type": "text", "text": ""}] * bool(given)
        content = [*given, *gap, *asked, {"type": "text", "text": wording.text}]
        generation = Generation.of_chat(
            [*history, Message("user", content)],
            model=body.model,
            sampling=Sampling(n=1, max_tokens=LONGEST_LEAD + 8),
            request_id=self.request_id,
            stream=False,
            cache_scope=body.cache_salt or "",
            served_by=self.served_by,
            thinking=Thinking("none", param="model"),
            params=PARAMS,
            takes_default_fields=False,  # A schema or a filter has no place here.
        )
        return generation.attach(Labels(wording.labels, self.alternatives))

    def _usage(self) -> Json:
        read = sum(each.prompt_tokens for each in self.usages)
        cached = sum(each.cached_tokens for each in self.usages)
        written = sum(each.completion_tokens for each in self.usages)
        return {
            "input_tokens": read,
            "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
            "output_tokens": written,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": read + written,
        }
