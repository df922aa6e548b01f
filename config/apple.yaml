# Apple silicon, where llama.cpp is built with Metal. It has not been run on a Mac.
# scripts/serve --config config/apple.yaml
models:
  smol:
    source: HuggingFaceTB/SmolLM2-1.7B-Instruct
    backend: llama_cpp
    options:
      quantization: q8_0
      gpu_layers: auto            # as many as fit
      cache_tokens: 32768         # room for four full contexts
