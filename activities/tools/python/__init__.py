"""Tools that a project writes in Python, in `tools/*.py`."""
