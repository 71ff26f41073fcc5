"""The HTTP API that `chainwright serve` runs. `docs/reference/http-api.md` describes it."""
