# A whole cluster on one machine. See docs/guides/cluster.md.
# Temporal and Jaeger ask for no password, and nothing here has TLS, so every port stays on loopback.
name: chainwright

x-service: &service
  init: true
  restart: unless-stopped

x-checked: &checked
  interval: 5s
  timeout: 10s
  retries: 36

x-admin-tools: &admin-tools
  image: temporalio/admin-tools:1.31.0
  init: true
  volumes:
    - ./deploy:/deploy:ro

x-storage-keys: &storage-keys
  AWS_ACCESS_KEY_ID: admin
  AWS_SECRET_ACCESS_KEY: ${STORAGE_SECRET:-local-storage-secret}

x-chainwright: &chainwright
  <<: *service
  build: .
  depends_on:
    temporal-namespace:
      condition: service_completed_successfully
    storage:
      condition: service_healthy
  # So that tools can write to the project, and the API can read its tokens.
  user: ${HOST_UID:-1000}:${HOST_GID:-1000}
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  volumes:
    - type: bind
      source: ${PROJECT_DIR:-./examples}
      target: /project
  extra_hosts:
    - host.docker.internal:host-gateway

# A variable with no value is passed on if it is set.
x-cluster: &cluster
  <<: *storage-keys
  TEMPORAL_ADDRESS: temporal:7233
  CHAINWRIGHT_UI_URL: http://127.0.0.1:8233
  CHAINWRIGHT_STORE: s3://chainwright/store
  AWS_ENDPOINT_URL: http://storage:8333
  CHAINWRIGHT_ENCRYPTION_KEYS:
  OTEL_EXPORTER_OTLP_ENDPOINT: ${COLLECTOR_URL:-http://jaeger:4318}
  # Jaeger takes only traces.
  OTEL_METRICS_EXPORTER: ${COLLECTOR_METRICS:-none}
  OTEL_EXPORTER_OTLP_HEADERS:
  OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT:

services:
  postgres:
    <<: *service
    image: postgres:16.15
    # Each of Temporal's four parts may open 30.
    command: [postgres, -c, max_connections=200]
    environment:
      POSTGRES_USER: temporal
      POSTGRES_PASSWORD: &database-password ${DATABASE_PASSWORD:-temporal}
    shm_size: 256m
    volumes:
      - postgres:/var/lib/postgresql/data
    healthcheck:
      <<: *checked
      # Over TCP, since the server that fills a new volume listens only on its socket.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=temporal]

  temporal-schema:
    <<: *admin-tools
    depends_on:
      postgres:
        condition: service_healthy
    command: [sh, /deploy/schema.sh]
    environment:
      SQL_PASSWORD: *database-password

  temporal:
    <<: *service
    image: temporalio/server:1.31.0
    depends_on:
      temporal-schema:
        condition: service_completed_successfully
    environment:
      DB: postgres12
      DB_PORT: "5432"
      POSTGRES_SEEDS: postgres
      POSTGRES_USER: temporal
      POSTGRES_PWD: *database-password
      # Fixed for the life of the database.
      NUM_HISTORY_SHARDS: "32"
      BIND_ON_IP: 0.0.0.0
      DYNAMIC_CONFIG_FILE_PATH: /deploy/dynamic-config.yaml
      LOG_LEVEL: warn
    volumes:
      - ./deploy:/deploy:ro
    ports:
      - 127.0.0.1:7233:7233
    healthcheck:
      <<: *checked
      test: [CMD, nc, -z, 127.0.0.1, "7233"]

  temporal-namespace:
    <<: *admin-tools
    depends_on:
      temporal:
        condition: service_healthy
    command: [sh, /deploy/namespace.sh]
    environment:
      TEMPORAL_ADDRESS: temporal:7233

  temporal-ui:
    <<: *service
    image: temporalio/ui:2.49.1
    depends_on:
      temporal-namespace:
        condition: service_completed_successfully
    environment:
      TEMPORAL_ADDRESS: temporal:7233
      # The browser makes these requests, so this is the address on the host.
      TEMPORAL_CODEC_ENDPOINT: http://127.0.0.1:8234
    ports:
      - 127.0.0.1:8233:8080
    healthcheck:
      <<: *checked
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8080/"]

  storage:
    <<: *service
    image: chrislusf/seaweedfs:4.18
    command:
      - server
      - -dir=/data
      # Only S3 checks credentials, so the other parts stay inside the container.
      - -ip=127.0.0.1
      - -ip.bind=127.0.0.1
      - -s3
      - -s3.ip.bind=0.0.0.0
      - -s3.port=8333
      - -s3.port.iceberg=0
      - -master.peers=none
      - -master.telemetry=false
      - -master.volumeSizeLimitMB=1024
      # The image would reserve several gigabytes at the first write.
      - -master.volumePreallocate=false
      - -volume.max=0
    environment: *storage-keys
    volumes:
      - storage:/data
    ports:
      - 127.0.0.1:8333:8333
    healthcheck:
      <<: *checked
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8333/healthz"]
    stop_grace_period: 30s

  jaeger:
    <<: *service
    # It keeps traces in memory.
    image: jaegertracing/jaeger:2.10.0
    ports:
      - 127.0.0.1:16686:16686
      - 127.0.0.1:4318:4318
    healthcheck:
      <<: *checked
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:13133/status"]

  worker:
    <<: *chainwright
    deploy:
      replicas: ${WORKERS:-2}
    environment:
      <<: *cluster
      # It is there while the worker polls.
      CHAINWRIGHT_READY_FILE: /run/worker/ready
      CHAINWRIGHT_MODEL:
      # Add a line such as `CHAINWRIGHT_NOTIFY_ANA:` for each person who has an address of their own.
      CHAINWRIGHT_NOTIFY:
      CHAINWRIGHT_SERVE_URL:
      CHAINWRIGHT_WEBHOOK_SECRET:
      OPENAI_API_KEY:
      OPENAI_BASE_URL:
      ANTHROPIC_API_KEY:
      ANTHROPIC_BASE_URL:
      GEMINI_API_KEY:
      GOOGLE_API_KEY:
      GOOGLE_GEMINI_BASE_URL:
      OPENROUTER_API_KEY:
      AZURE_OPENAI_API_KEY:
      AZURE_OPENAI_ENDPOINT:
      OLLAMA_HOST:
      VLLM_API_KEY:
      VLLM_BASE_URL:
    # Emptied by a restart, so a killed worker's file does not vouch for the next.
    tmpfs:
      - /run/worker:mode=1777
    healthcheck:
      <<: *checked
      test: [CMD, test, -e, /run/worker/ready]
    # Time for the calls in flight to finish.
    stop_grace_period: 60s

  codec:
    <<: *chainwright
    command: [chainwright, codec, --host=0.0.0.0, --port=8234]
    environment:
      <<: *cluster
      # It answers every account of this machine, so it decrypts only if you say so.
      CHAINWRIGHT_ENCRYPTION_KEYS: ${CODEC_ENCRYPTION_KEYS:-}
    ports:
      - 127.0.0.1:8234:8234
    healthcheck:
      <<: *checked
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8234/decode', b'{}', 5)"]

  api:
    <<: *chainwright
    # It does not start until the project has a token, so it is started only on request.
    profiles: [api]
    command: [chainwright, serve, --host=0.0.0.0, --port=8000]
    # It calls no model, so it gets no provider's key.
    environment: *cluster
    ports:
      - 127.0.0.1:8000:8000
    healthcheck:
      <<: *checked
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/health', timeout=5)"]
    stop_grace_period: 20s

volumes:
  postgres:
  storage:
