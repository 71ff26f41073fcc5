"""Reads a file of measurements: a table of times and temperatures, as a logger or a spreadsheet saves it."""
