# An NVIDIA GPU. It has not been run on one: see docs/gpu.md.
# gateway serve --config config/nvidia.yaml
models:
  qwen:
    source: Qwen/Qwen3-8B
    backend: tensorrt_llm         # or torch, without these options
    context_length: 16384
    options:
      tensor_parallel_size: 1
      max_batch_size: 64
      kv_cache_config:
        free_gpu_memory_fraction: 0.85
