"""Every call into TensorRT-LLM, by its rules: one event loop, and no wait without an end."""

import asyncio
import dataclasses
import logging
from collections.abc import AsyncGenerator, Mapping
from typing import Any

from tensorrt_llm import LLM, SamplingParams
from tensorrt_llm.llmapi import GuidedDecodingParams, KvCacheConfig, RequestError

from gateway import GatewayError, StartupError

logger = logging.getLogger("gateway.tensorrt_llm")


class Library:
    def __init__(self, source: str, arguments: Mapping[str, Any], stall_seconds: float) -> None:
        cache = KvCacheConfig(**arguments["kv_cache_config"])
        try:
            self._llm = LLM(model=source, **{**arguments, "kv_cache_config": cache})
        except Exception as error:
            raise StartupError(f"TensorRT-LLM did not start: {error!r}") from error
        self.end_id: int | None = self._llm.tokenizer.eos_token_id
        """The one that its guides end with."""
        self.fields = {field.name for field in dataclasses.fields(SamplingParams)}
        self._stall_seconds = stall_seconds
        self._closed = False
        self.responses = 0

    async def run(
        self, tokens: list[int], params: Mapping[str, Any], *, streaming: bool, salt: str = ""
    ) -> AsyncGenerator[Any, None]:
        """Yields one object again and again, changed, until it is finished. Closing aborts it."""
        if guide := params.get("guided_decoding"):
            params = {**params, "guided_decoding": GuidedDecodingParams(**guide)}
        output, failed = None, False
        try:
            output = self._llm.generate_async(
                inputs=tokens,
                sampling_params=SamplingParams(**params, detokenize=False),
                streaming=streaming,
                cache_salt=salt or None,
            )
            updates = aiter(output)
            while not output.finished:
                async with asyncio.timeout(self._stall_seconds):
                    await anext(updates)
                self.responses += 1
                yield output
        except TimeoutError:
            raise GatewayError("TensorRT-LLM has stalled.", status=504) from None
        except Exception as error:
            # It may have been another request's fault, and its text may be about that one.
            failed = True
            logger.error("TensorRT-LLM failed a request", exc_info=error)
            status = 500 if isinstance(error, RequestError) else 503
            raise GatewayError(
                "TensorRT-LLM failed. See the server's log.", status=status
            ) from None
        finally:
            # A request that is aborted in the queue gets no last reply, so none is awaited.
            if output is not None and not (output.finished or failed or self._closed):
                output.abort()

    async def finish(self, tokens: list[int], params: Mapping[str, Any], *, salt: str = "") -> Any:
        outputs = [each async for each in self.run(tokens, params, streaming=False, salt=salt)]
        return outputs[-1]

    def close(self) -> None:
        self._closed = True
        try:
            self._llm.shutdown()
        except Exception:  # It raises again whatever ended its worker.
            logger.exception("TensorRT-LLM had failed before it was shut down")
