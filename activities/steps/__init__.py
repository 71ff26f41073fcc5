"""What each handler does, and how a step leads to the next."""
