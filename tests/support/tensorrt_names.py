"""The names in TensorRT-LLM 1.2.1 that the stand-in has. The backend can use no others."""

NAMES = {
    "LLM": """cuda_graph_config disable_overlap_scheduler dtype enable_chunked_prefill
        guided_decoding_backend
        kv_cache_config lora_config max_batch_size max_beam_width max_num_tokens max_seq_len
        pipeline_parallel_size revision sampler_type tensor_parallel_size tokenizer_revision
        trust_remote_code""",
    "generate_async": "cache_salt inputs lora_request sampling_params streaming",
    "KvCacheConfig": """dtype enable_block_reuse free_gpu_memory_fraction host_cache_size
        max_tokens tokens_per_block""",
    "CudaGraphConfig": "enable_padding max_batch_size",
    "GuidedDecodingParams": "grammar json regex",
    "SamplingParams": """best_of detokenize early_stopping embedding_bias end_id frequency_penalty
        guided_decoding ignore_eos include_stop_str_in_output length_penalty logits_processor
        logprobs max_tokens min_p min_tokens n presence_penalty prompt_ignore_length
        repetition_penalty return_context_logits return_generation_logits seed stop stop_token_ids
        temperature top_k top_p use_beam_search""",
    "CompletionOutput": "finish_reason generation_logits logprobs token_ids",
}


def names_in_the_package():
    """Of whichever package `tensorrt_llm` is."""
    from inspect import signature

    from tensorrt_llm import LLM, SamplingParams, llmapi

    def of(kind):
        return set(getattr(kind, "model_fields", None) or signature(kind).parameters)

    classes = ("KvCacheConfig", "CudaGraphConfig", "GuidedDecodingParams", "CompletionOutput")
    return {name: of(getattr(llmapi, name)) for name in classes} | {
        "LLM": of(llmapi.TorchLlmArgs),
        "generate_async": of(LLM.generate_async) - {"self"},
        "SamplingParams": of(SamplingParams),
    }
