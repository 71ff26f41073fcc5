"""Parsers of the files that users write: JSON, YAML and tables."""
