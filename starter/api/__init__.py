"""The HTTP API that `chainwright serve` runs. `docs/http-api.md` describes it."""
