"""From a Whisper checkpoint to its runner."""

import logging
from dataclasses import replace
from typing import Any

import torch
from transformers import WhisperFeatureExtractor, WhisperForConditionalGeneration

from gateway import Capacity, SettingError, Speech, StartupError
from gateway_common.cache_memory import CacheCost, budget_on_gpu, budget_on_host, reserved_bytes
from gateway_common.cores import usable_cores
from gateway_common.sizing import BATCH_LOGITS
from gateway_common.vocabulary import read_tokenizer
from gateway_kernels.isa import PORTABLE, best_isa
from gateway_torch.checkpoint import Pretrained
from gateway_torch.kv_cache import free_bytes
from gateway_torch.quantization import quantized_bytes
from gateway_torch.whisper.encoder import WhisperHearing
from gateway_torch.whisper.runner import WhisperRunner

logger = logging.getLogger("gateway.torch")

USUAL_WINDOWS = 12


def load_whisper(checkpoint: Pretrained, config: Any) -> WhisperRunner:
    options = checkpoint.options
    for name in ("context_length", "adapters"):
        if getattr(checkpoint.settings, name):
            raise SettingError((name,), "it does not apply to a Whisper model.")
    has_kernels = checkpoint.device.type == "cpu" and best_isa() != PORTABLE
    if has_kernels and options.dtype == "auto" and not getattr(config, "quantization_config", None):
        options = options.model_copy(update={"quantization": "q8_0"})
    extractor = checkpoint.fetch(WhisperFeatureExtractor)
    if (extractor.sampling_rate, extractor.chunk_length) != (Speech.RATE, 30):
        raise StartupError("it does not take 30 seconds of sound at 16 kHz, as Whisper does.")
    model = replace(checkpoint, options=options).model(WhisperForConditionalGeneration, config)
    tokenizer = read_tokenizer(checkpoint.tokenizer(), config.vocab_size, model.generation_config)
    cache_dtype = torch.float16 if options.quantization else model.dtype
    capacity = _capacity(checkpoint, config, cache_dtype)
    threads = options.threads or usable_cores()
    runner = WhisperRunner(model, tokenizer, capacity, cache_dtype, threads)
    runner.hearing = WhisperHearing(model, extractor, cache_dtype, threads)
    size, on_gpu = model.get_memory_footprint() + quantized_bytes(model), model.device.type != "cpu"
    runner.architecture = {
        "hidden_size": config.d_model,
        "weight_bytes": size,
        "gpu_bytes": size * on_gpu,
        "reserved_bytes": 0 if on_gpu else reserved_bytes(capacity),
    }
    precision = options.quantization or str(model.dtype).removeprefix("torch.")
    windows = capacity.tokens // capacity.context_length
    message = "Whisper in %s on %s: a cache of %d windows, %d threads"
    logger.info(message, precision, model.device, windows, threads)
    return runner


def _capacity(checkpoint: Pretrained, config: Any, cache_dtype: torch.dtype) -> Capacity:
    """A row of sound takes as much of the cache as a token of text does."""
    options, context = checkpoint.options, config.max_source_positions + config.max_target_positions
    cost = CacheCost(2 * config.decoder_layers * config.d_model * cache_dtype.itemsize)
    if checkpoint.device.type == "cuda":
        # There the text's blocks take their memory at once, and the sounds come on top.
        share = options.cache_memory_fraction / 2
        budget = budget_on_gpu(cost, free_bytes(checkpoint.device), share)
    else:
        budget = budget_on_host(cost)
    for name in ("cache_tokens", "batch_tokens"):
        if (getattr(options, name) or context) < context:
            raise SettingError(("options", name), f"should be at least {context}, for one window.")
    tokens = options.cache_tokens or max(min(budget.tokens, USUAL_WINDOWS * context), context)
    return Capacity(
        context_length=context,
        tokens=tokens,
        sequences=options.max_sequences,
        batch_tokens=min(options.batch_tokens or context, tokens),
        batch_logits=max(BATCH_LOGITS, options.max_sequences),
        token_bytes=cost.per_token,
    )
