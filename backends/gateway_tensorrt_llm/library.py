"""Every call into TensorRT-LLM, by its rules: one event loop, and no wait without an end."""

import asyncio
import dataclasses
import logging
import os
import threading
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, contextmanager, nullcontext
from typing import Any

from tensorrt_llm import LLM, SamplingParams
from tensorrt_llm.llmapi import CudaGraphConfig, GuidedDecodingParams, KvCacheConfig, RequestError

from gateway import CacheScope, GatewayError, StartupError
from gateway_tensorrt_llm.turns import Turns

logger = logging.getLogger("gateway.tensorrt_llm")

SINGLE_PROCESS = "TLLM_WORKER_USE_SINGLE_PROCESS"
# Its sampler takes a maximum of `logprobs` over the batch, so None would fail them all. 0 is off.
SHARED = CacheScope()
USUAL = {"logprobs": 0, "detokenize": False}
_STARTING = threading.Lock()


class Library:
    def __init__(
        self, source: str, arguments: Mapping[str, Any], stall_seconds: float, *, in_process: bool
    ) -> None:
        own: dict[str, Any] = {"kv_cache_config": KvCacheConfig(**arguments["kv_cache_config"])}
        if "lora_config" in arguments:
            own["cuda_graph_config"] = None  # In 1.2, a replayed graph applies no adapter.
        elif arguments.get("max_beam_width", 1) == 1:
            # Graphs are recorded for some batch sizes only. Padding lets the others use them.
            own["cuda_graph_config"] = CudaGraphConfig(
                enable_padding=True, max_batch_size=arguments["max_batch_size"]
            )
        try:
            with _STARTING, _variable(SINGLE_PROCESS) if in_process else nullcontext():
                self._llm = LLM(model=source, **{**arguments, **own})
        except Exception as error:
            hint = ". `overlap_scheduler: true` would use a worker process." if in_process else ""
            raise StartupError(f"TensorRT-LLM did not start: {error!r}{hint}") from error
        self.end_id: int | None = self._llm.tokenizer.eos_token_id
        """The one that its guides end with."""
        self.fields = {field.name for field in dataclasses.fields(SamplingParams)}
        self._stall_seconds = stall_seconds
        self._turns = Turns()
        self._scoring = asyncio.Lock()
        self._tasks: set[asyncio.Task[None]] = set()
        self._closed = False
        self.responses = 0
        self.adapters: Mapping[str, Any] = {}
        """A request for each, by its name."""

    async def run(
        self,
        tokens: list[int],
        params: Mapping[str, Any],
        *,
        streaming: bool,
        scope: CacheScope = SHARED,
    ) -> AsyncGenerator[Any, None]:
        """Yields one object again and again, changed, until it is finished. Closing aborts it."""
        # A task reads the responses, so that a slow client never holds a turn.
        news = asyncio.Queue[Any]()
        task = asyncio.create_task(self._in_turn(tokens, params, streaming, scope, news.put_nowait))
        task.add_done_callback(news.put_nowait)
        try:
            while (output := await news.get()) is not task:
                yield output
            task.result()
        finally:
            task.cancel()
            task.add_done_callback(_forget_error)

    async def finish(
        self, tokens: list[int], params: Mapping[str, Any], *, scope: CacheScope = SHARED
    ) -> Any:
        outputs = [each async for each in self.run(tokens, params, streaming=False, scope=scope)]
        return outputs[-1]

    async def score(
        self, tokens: list[int], params: Mapping[str, Any], *, scope: CacheScope
    ) -> Any:
        """One at a time, since the logits of a whole prompt stay on the GPU.

        It is never aborted: it might then still share a batch with the next turn.
        """
        await self._scoring.acquire()
        task = asyncio.create_task(self.finish(tokens, params, scope=scope))
        self._tasks.add(task)
        for done in (self._tasks.discard, _forget_error, lambda _: self._scoring.release()):
            task.add_done_callback(done)
        return await asyncio.shield(task)

    def close(self) -> None:
        self._closed = True
        try:
            self._llm.shutdown()
        except Exception:  # It raises again whatever ended its worker.
            logger.exception("TensorRT-LLM had failed before it was shut down")

    def _turn_for(self, params: Mapping[str, Any]) -> AbstractAsyncContextManager[None]:
        """In a batch that returns a prompt's logits, processors are given the wrong rows."""
        kinds = {"logits_processor", "return_context_logits"} & params.keys()
        return self._turns.take(*kinds) if kinds else nullcontext()

    async def _in_turn(
        self,
        tokens: list[int],
        params: Mapping[str, Any],
        streaming: bool,
        scope: CacheScope,
        report: Callable[[Any], None],
    ) -> None:
        if guide := params.get("guided_decoding"):
            params = {**params, "guided_decoding": GuidedDecodingParams(**guide)}
        output, failed = None, False
        async with self._turn_for(params):
            try:
                output = self._llm.generate_async(
                    inputs=tokens,
                    sampling_params=SamplingParams(**{**USUAL, **params}),
                    lora_request=self.adapters.get(scope.adapter or ""),
                    streaming=streaming,
                    cache_salt=scope.salt or None,
                )
                updates = aiter(output)
                while not output.finished:
                    async with asyncio.timeout(self._stall_seconds):
                        await anext(updates)
                    self.responses += 1
                    report(output)
            except Exception as error:
                failed = not isinstance(error, TimeoutError)
                raise _failure(error) from None
            finally:
                # A request that is aborted in the queue gets no last reply, so none is awaited.
                if output is not None and not (output.finished or failed or self._closed):
                    output.abort()


def _failure(error: Exception) -> GatewayError:
    if isinstance(error, TimeoutError):
        return GatewayError("TensorRT-LLM has stalled.", status=504)
    # It may have been another request's fault, and its text may be about that one.
    logger.error("TensorRT-LLM failed a request", exc_info=error)
    status = 500 if isinstance(error, RequestError) else 503
    return GatewayError("TensorRT-LLM failed. See the server's log.", status=status)


def _forget_error(task: asyncio.Task[Any]) -> None:
    """Whoever waited for it may have left."""
    if not task.cancelled():
        task.exception()


@contextmanager
def _variable(name: str) -> Iterator[None]:
    """Sets it for one model alone, unless the operator has set it."""
    was_set = name in os.environ
    os.environ.setdefault(name, "1")
    try:
        yield
    finally:
        if not was_set:
            del os.environ[name]
