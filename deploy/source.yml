# Standalone deployment of a source site. See docs/source-runbook.md.
name: segbridge-source

x-node: &node
  extends: {file: hardened.yml, service: hardened}
  image: segbridge
  build: ..
  working_dir: /source

x-tools: &tools
  <<: *node
  network_mode: none
  volumes:
    - source:/source
    - ${DATA:-./data}:/data:ro
    - ${EXCHANGE:-./exchange}:/exchange

services:
  serve:
    <<: *node
    command: [source, serve, /source/site, --listen, "0.0.0.0:50051"]
    ports: ["${PORT:-50051}:50051"]
    volumes: ["source:/source"]
    restart: unless-stopped
    healthcheck:
      test: [CMD, segbridge, source, health, /source/site, "${HEALTH_HOST:-localhost}:50051"]
      interval: 30s
      timeout: 30s

  # For `docker compose run`. These services mount the scans, so they have no network.
  tools:
    <<: *tools
    profiles: [tools]

  tools-gpu:
    <<: *tools
    profiles: [gpu]
    image: segbridge-gpu
    build: {context: .., args: {TORCH_INDEX: "https://pypi.org/simple"}}
    gpus: all

volumes:
  source:
