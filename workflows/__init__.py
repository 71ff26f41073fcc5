"""The Temporal workflows. They import only `schemas`, and never load a value or render a template."""
