"""The library's parameters and results."""

import asyncio
from dataclasses import astuple, dataclass, field


class RequestError(RuntimeError):
    pass


@dataclass(kw_only=True, slots=True)
class KvCacheConfig:
    enable_block_reuse: bool = True
    free_gpu_memory_fraction: float = 0.9
    max_tokens: int | None = None
    host_cache_size: int | None = None
    dtype: str = "auto"
    tokens_per_block: int = 32


@dataclass(kw_only=True, slots=True)
class CudaGraphConfig:
    enable_padding: bool = False
    max_batch_size: int = 0  # Which means 128.


@dataclass(kw_only=True, slots=True)
class TorchLlmArgs:
    revision: str | None = None
    tokenizer_revision: str | None = None
    trust_remote_code: bool = False
    dtype: str = "auto"
    tensor_parallel_size: int = 1
    pipeline_parallel_size: int = 1
    max_seq_len: int | None = None
    max_batch_size: int = 8
    max_num_tokens: int = 8192
    max_beam_width: int = 1
    enable_chunked_prefill: bool = False
    disable_overlap_scheduler: bool = False
    guided_decoding_backend: str | None = None
    sampler_type: str = "auto"
    lora_config: object = None
    cuda_graph_config: CudaGraphConfig | None = field(default_factory=CudaGraphConfig)
    kv_cache_config: KvCacheConfig = field(default_factory=KvCacheConfig)


@dataclass(kw_only=True, slots=True)
class GuidedDecodingParams:
    json: dict | str | None = None
    regex: str | None = None
    grammar: str | None = None

    def __post_init__(self):
        if sum(each is not None for each in astuple(self)) > 1:
            raise ValueError("Only one guide can be used for a request.")


@dataclass(kw_only=True, slots=True)
class SamplingParams:
    max_tokens: int = 32
    end_id: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    n: int = 1
    best_of: int | None = None
    use_beam_search: bool = False
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    min_tokens: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    prompt_ignore_length: int | None = None
    length_penalty: float | None = None
    early_stopping: int | None = None
    embedding_bias: list[float] | None = None
    logits_processor: object = None
    logprobs: int | None = None
    return_context_logits: bool = False
    return_generation_logits: bool = False
    guided_decoding: GuidedDecodingParams | None = None
    detokenize: bool = True

    def __post_init__(self):
        self.best_of = self.best_of or self.n
        if self.best_of < self.n or (self.top_k or 0) < 0 or (self.temperature or 0) < 0:
            raise ValueError("A sampling parameter is out of range.")
        if self.greedy and self.best_of > 1 and not self.use_beam_search:
            raise ValueError("Greedy decoding does not allow multiple returns.")

    @property
    def greedy(self):
        unset = self.temperature is self.top_p is self.top_k is None
        return unset or self.top_k == 1 or self.top_p == 0 or self.temperature == 0


@dataclass
class Logprob:
    logprob: float
    rank: int


@dataclass
class CompletionOutput:
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[dict[int, Logprob]] = field(default_factory=list)
    finish_reason: str | None = None
    generation_logits: object = None


class RequestOutput:
    """Every iteration yields this same object, changed."""

    def __init__(self, params):
        self.outputs = [CompletionOutput() for _ in range(params.n)]
        self._has_logprobs = bool(params.logprobs)
        self.finished = self.was_aborted = self.has_failed = False
        self.context_logits, self.cached_tokens = None, 0
        self._loop, self._responses = asyncio.get_running_loop(), asyncio.Queue()

    def abort(self):
        assert not self.has_failed, "An abort after an error hangs the executor."
        self.was_aborted = True

    def respond(self, response):
        """From the worker's thread."""
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._responses.put_nowait, response)

    def __aiter__(self):
        return self

    async def __anext__(self):
        if self.finished:
            raise StopAsyncIteration
        response = await self._responses.get()
        if isinstance(response, Exception):
            self.has_failed = True  # It stays unfinished, and a further wait would never end.
            raise response
        for output, news in zip(self.outputs, response, strict=True):
            output.token_ids[:], output.logprobs[:] = news.token_ids, news.logprobs
            output.finish_reason = news.finish_reason
            output.generation_logits = news.generation_logits
            if self._has_logprobs and output.finish_reason != "cancelled":
                assert len(output.logprobs) == len(output.token_ids), "A logprob for each token."
        self.finished = all(output.finish_reason for output in self.outputs)
        return self
