"""Deterministic Temporal workflows. They see handles and counters, never the values themselves."""
