# Points this shell's `chainwright` commands at the cluster of docker-compose.yml: `. deploy/host.sh`
export TEMPORAL_ADDRESS=127.0.0.1:7233
export CHAINWRIGHT_UI_URL=http://127.0.0.1:8233
export CHAINWRIGHT_STORE=s3://chainwright/store
export AWS_ENDPOINT_URL=http://127.0.0.1:8333
export AWS_ACCESS_KEY_ID=admin
export AWS_SECRET_ACCESS_KEY="${STORAGE_SECRET:-local-storage-secret}"
unset AWS_SESSION_TOKEN
export OTEL_EXPORTER_OTLP_ENDPOINT=http://127.0.0.1:4318
export OTEL_METRICS_EXPORTER=none
