"""Creates asks, and announces them to people and the webhook. `activities/answer.py` checks the answers."""
