"""Batches: one run for each line of a JSON Lines or CSV stream."""
