# A server for a team: keys with limits, and models that load when they are asked for.
# Each model has a process of its own, so that a crash in one leaves the others running.
# ADMIN_KEY=one-secret TEAM_KEY=another scripts/serve --config config/team.yaml

server:
  api_keys:
    - {name: admin, key: "${ADMIN_KEY}", admin: true}
    - name: team
      key: ${TEAM_KEY}
      models: [chat, small, vectors]
      requests_per_minute: 600
      concurrent_requests: 16
  max_lazy_models: 2
  log_format: json

limits:
  request_seconds: 600

models:
  chat:
    source: HuggingFaceTB/SmolLM2-360M-Instruct
    isolate: true
  small:
    source: HuggingFaceTB/SmolLM2-135M-Instruct
    isolate: true
    lazy: true
  large:
    source: HuggingFaceTB/SmolLM2-1.7B-Instruct
    isolate: true
    lazy: true
    idle_seconds: 600
  vectors:
    source: sentence-transformers/all-MiniLM-L6-v2
    isolate: true
    lazy: true
