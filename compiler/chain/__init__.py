"""Compiles a task chain to a `Plan`, and analyses plans: `read`, `validate`, `lower` and `lint`, in that order."""
