"""The commands, one module for each noun. `app.py` registers them."""
