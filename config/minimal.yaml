# scripts/serve --config config/minimal.yaml
models:
  smol:
    source: HuggingFaceTB/SmolLM2-135M-Instruct
