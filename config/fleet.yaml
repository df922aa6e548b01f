# Two GPU servers and this machine's CPU, under the name "chat". See docs/scaling.md.
# GPU_A=http://gpu-a:8000/v1 GPU_B=http://gpu-b:8000/v1 GPU_KEY=secret \
#   scripts/serve --config config/fleet.yaml
models:
  gpu-a:
    source: ${GPU_A}              # vLLM, SGLang, llama-server, trtllm-serve or another gateway
    options:
      api_key: ${GPU_KEY}
      retries: 0                  # the route tries the next model instead
  gpu-b:
    source: ${GPU_B}
    options:
      api_key: ${GPU_KEY}
      retries: 0
  cpu:
    source: HuggingFaceTB/SmolLM2-360M-Instruct
    backend: llama_cpp
    isolate: true                 # a crash in it leaves the GPU servers reachable

plugins:
  routing:
    routes:
      chat: [[gpu-a, gpu-b], cpu]
    health_seconds: 5
    cooldown_seconds: 10
