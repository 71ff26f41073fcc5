"""Batches: one run for each line of a JSON Lines or CSV stream.

`rows` reads the input, `runner` runs the lines concurrently, and `runs` finds, starts and waits for one line's run.
"""
