"""A model's `options`."""

from typing import Literal

from pydantic import BaseModel, Field


class KvCacheConfig(BaseModel, extra="forbid"):
    enable_block_reuse: bool = True
    free_gpu_memory_fraction: float | None = Field(None, gt=0, le=1)
    max_tokens: int | None = Field(None, ge=1)
    host_cache_size: int | None = Field(None, ge=0)
    dtype: str | None = None
    tokens_per_block: int | None = Field(None, ge=1)


class LibraryOptions(BaseModel):
    """Arguments of TensorRT-LLM's `LLM`, under its names."""

    tensor_parallel_size: int = Field(1, ge=1)
    pipeline_parallel_size: int = Field(1, ge=1)
    dtype: Literal["auto", "float32", "float16", "bfloat16"] = "auto"
    trust_remote_code: bool = False
    max_batch_size: int = Field(256, ge=1)
    max_num_tokens: int = Field(8192, ge=2)
    enable_chunked_prefill: bool = True
    kv_cache_config: KvCacheConfig = KvCacheConfig()
    max_beam_width: int = Field(1, ge=1)
    sampler_type: Literal["auto", "TorchSampler", "TRTLLMSampler"] = "auto"
    guided_decoding_backend: Literal["auto", "llguidance", "none"] = "auto"


class Options(LibraryOptions):
    overlap_scheduler: bool = False
    max_scored_tokens: int = Field(2048, ge=2)
    stall_seconds: float = Field(300, gt=0)
