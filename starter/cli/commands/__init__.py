"""The commands, one module for each noun. `app.py` registers them, and their docstrings are their help texts.

Every command's module is loaded at start-up. To keep `--help` and `validate` quick, a command imports anything heavy
(Temporal, httpx, the compiler) inside its function.
"""
