"""Readers of the files that users write: JSON, YAML, JSON Schemas and tables."""
