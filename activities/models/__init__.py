"""Sends requests to language models. Start with `client.py`; `protocols/` has one module for each HTTP API.

Handlers import `types`, `errors` and `answers`, so those modules and this one must not load httpx or Temporal's SDK.
"""
