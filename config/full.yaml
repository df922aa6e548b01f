# The settings for local models. Each value is the default, unless its comment gives another.
# See docs/configuration.md.
# TEAM_KEY=some-secret scripts/serve --config config/full.yaml

server:
  host: 127.0.0.1
  port: 8000
  api_keys: ["${TEAM_KEY}"]       # default: none; team.yaml gives keys their limits
  share_cache: false
  allowed_hosts: []
  image_hosts: []                 # those that images may be fetched from
  cors_origins: []
  unknown_fields: refuse          # or ignore
  keep_alive_seconds: 10
  drain_seconds: 25
  max_lazy_models: 1              # default: no limit
  log_format: text                # or json
  log_prompts: false
  ray:                            # or local, auto, or a cluster's address

limits:
  body_bytes: 16777216
  prompt_embeds_bytes: 268435456
  json_depth: 64
  json_values: 2097152
  batch_size: 2048
  messages: 4096
  images: 64
  image_bytes: 33554432
  image_pixels: 67108864
  documents: 64
  document_bytes: 67108864
  n: 128
  stop_strings: 64
  stop_length: 256
  stop_token_ids: 300000
  logit_bias: 300000
  schema_bytes: 262144
  header_bytes: 65536
  header_seconds: 20
  request_seconds: 3600

prompt_cache:
  memory_bytes: 4294967296        # default: a quarter of the memory
  disk: true
  directory:                      # default: ~/.cache/gateway
  disk_bytes: 34359738368
  max_age_seconds: 86400

models:
  smol:                           # the first model also answers to "default"
    source: HuggingFaceTB/SmolLM2-360M-Instruct
    revision: main
    backend: llama_cpp            # default: auto
    aliases: [gpt-4o-mini]        # default: none; "*" answers to any name
    adapters: {}                  # name: a PEFT folder, a hub id, or a GGUF LoRA or control vector
    context_length: 4096          # default: the model's own, if it fits
    max_requests: 256
    isolate: false                # true runs it in a process of its own
    watchdog_seconds: 300
    check_memory: true            # false loads it even if it does not fit
    jump_forward: true
    replicas: {min: 1, max: 1, target_requests: 8, cpus: 1, gpus: 0}   # on Ray
    placeholder_token: <empty_output>   # default: none
    model_defaults: false         # true applies the publisher's sampling settings
    defaults:                     # default: OpenAI's values
      temperature: 0.7
    options:
      quantization: f16
      threads: 2                  # default: the cores that the process may use
      cpu_kernels: true           # false leaves every operation to llama.cpp
      gpu_layers: auto            # as many as fit, where the build has Metal or CUDA; -1 is all
      tensor_split: []            # each GPU's share, such as [3, 1]
      expert_cache_bytes: 0       # on the GPU, for experts that stay on the host
      kv_cache_type: f16
      mmproj:                     # the encoder for images; by default it is found
      adapter:                    # a GGUF LoRA that applies to every request
      mtp: true                   # loads the multi-token-prediction head, if the GGUF has one
      flash_attention:            # true or false; by default llama.cpp decides
      cache_tokens: 8192
      max_sequences: 64
      batch_tokens: 256           # default on a GPU: 2048

  repeatable:                     # for evaluations: a request always gets the same bits
    source: HuggingFaceTB/SmolLM2-135M-Instruct
    backend: torch
    deterministic: true           # default: false
    options:
      device: auto                # or cpu, cuda, cuda:1, mps
      cache_memory_fraction: 0.5  # on CUDA, the KV cache's share of free memory
      cuda_graphs: true
      dtype: auto                 # float32 on a CPU, the checkpoint's own on a GPU
      quantization:               # q8_0, on a CPU
      trust_remote_code: false
    chat_template: >-             # default: the model's own
      {% for message in messages %}<|im_start|>{{ message.role + '\n' + message.content
      }}<|im_end|>{{ '\n' }}{% endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt }}

  vectors:
    source: sentence-transformers/all-MiniLM-L6-v2
    lazy: true                    # default: false
    idle_seconds: 600             # default: never
    options:
      pooling: mean               # default: the checkpoint's own

plugins:                          # every installed plugin is on unless it is false here
  echo: true
  logprobs: true
  batches:
    # path: files.db              # default: ~/.local/state/gateway/files.db
    max_age_seconds: 2592000
    file_bytes: 536870912
    bytes_per_key: 4294967296
    lines_at_once: 64
  beam_search:
    max_width: 32
  documents:
    max_pages: 1000
    max_scanned_pages: 64
    max_seconds: 30
  metrics:
    admin_only: false
  reasoning:
    budgets: {minimal: 128, low: 1024, medium: 4096}
  responses:
    # path: responses.db          # default: ~/.local/state/gateway/responses.db
    max_age_seconds: 2592000
    max_bytes: 268435456
  speech:
    max_bytes: 4294967296
    max_seconds: 43200
  structured_output:
    item_separator: ", "
    key_separator: ": "
    compile_seconds: 5
    cache_size: 64
  watermark:
    secret:                       # at least 16 characters; without it, a watermark is refused
