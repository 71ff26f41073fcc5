"""The Temporal activities, and everything they use: handlers, models, tools and simulations. Start at `step.py`."""
