# A machine with no GPU.
# scripts/serve --config config/cpu.yaml
models:
  smol:
    source: HuggingFaceTB/SmolLM2-360M-Instruct
    backend: llama_cpp
    max_requests: 32              # a short queue, since each request takes seconds
    options:
      quantization: q8_0          # half the memory of f16
      gpu_layers: 0
      batch_tokens: 128           # keeps streams moving while a long prompt is read
