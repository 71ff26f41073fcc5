"""Creates asks, and announces them to the webhook. `activities/answer.py` checks the answers."""
