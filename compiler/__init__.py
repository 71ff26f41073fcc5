"""Reads, checks, lowers and draws definitions. No Temporal and no network."""
