"""Temporal: the connection to the server, and the conversion of payloads."""
