# Standalone deployment of a target site. See docs/target-runbook.md.
name: segbridge-target

x-node: &node
  extends: {file: hardened.yml, service: hardened}
  image: segbridge
  build: ..
  working_dir: /target
  volumes:
    - target:/target
    - ${INBOX:-./inbox}:/inbox:ro
    - ${OUTBOX:-./outbox}:/outbox
    - ${EXCHANGE:-./exchange}:/exchange

x-serve: &serve
  <<: *node
  command: [target, serve, /target/site, --from, "${SOURCE:-}", --inbox, /inbox, --outbox, /outbox]
  restart: unless-stopped
  stop_grace_period: 1m
  healthcheck:
    test: [CMD, segbridge, target, health, /target/site]
    interval: 30s
    timeout: 30s

services:
  serve:
    <<: *serve
    profiles: [cpu]

  serve-gpu:
    <<: *serve
    profiles: [gpu]
    image: segbridge-gpu
    build: {context: .., args: {TORCH_INDEX: "https://pypi.org/simple"}}
    gpus: all

  # For `docker compose run`.
  tools:
    <<: *node
    profiles: [tools]
    network_mode: none

volumes:
  target:
