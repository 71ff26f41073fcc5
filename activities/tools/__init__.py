"""Tool providers. Start with `provider.py` for the interface and `registry.py` for the kinds that exist."""
