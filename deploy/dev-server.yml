# Temporal's dev server and a worker with a folder store, as the first release ran them. See docs/guides/upgrades.md.
name: chainwright

services:
  temporal:
    # The dev server, which serves the web UI too.
    image: temporalio/temporal:1.7.2
    init: true
    restart: unless-stopped
    command:
      - server
      - start-dev
      - --ip=0.0.0.0
      - --db-filename=/home/temporal/temporal.db
      - --sqlite-pragma=journal_mode=WAL
      - --sqlite-pragma=synchronous=FULL
      - --search-attribute=ChainwrightChain=Keyword
      - --search-attribute=ChainwrightStatus=Keyword
      - --search-attribute=ChainwrightWaitingFor=Keyword
      # The defaults allow only a few steps a second, and no retry in under a second.
      - --dynamic-config-value=history.transferProcessorMaxPollRPS=1000
      - --dynamic-config-value=history.timerProcessorMaxPollRPS=1000
      - --dynamic-config-value=history.timerProcessorMaxTimeShift="50ms"
    ports:
      # Neither asks for a password, so they stay on loopback.
      - 127.0.0.1:7233:7233
      - 127.0.0.1:8233:8233
    volumes:
      # The image's user can write only to its home.
      - temporal:/home/temporal
    healthcheck:
      test: [CMD, temporal, operator, namespace, describe, --namespace=default, --address=127.0.0.1:7233]
      interval: 2s
      retries: 30

  worker:
    build: .
    init: true
    restart: unless-stopped
    depends_on:
      temporal:
        condition: service_healthy
    # The worker and the host's commands write to one value store, in the project, so they must be one user.
    user: ${HOST_UID:-1000}:${HOST_GID:-1000}
    volumes:
      - type: bind
        source: ${PROJECT_DIR:-./examples}
        target: /project
    environment:
      TEMPORAL_ADDRESS: temporal:7233
      # These are passed on if they are set.
      CHAINWRIGHT_MODEL:
      CHAINWRIGHT_WEBHOOK_SECRET:
      OPENAI_API_KEY:
      OPENAI_BASE_URL:
      OLLAMA_HOST:
      VLLM_API_KEY:
      VLLM_BASE_URL:
      OTEL_EXPORTER_OTLP_ENDPOINT:
      OTEL_EXPORTER_OTLP_HEADERS:
    extra_hosts:
      - host.docker.internal:host-gateway
    # Time for the calls in flight to finish.
    stop_grace_period: 60s

volumes:
  temporal:
