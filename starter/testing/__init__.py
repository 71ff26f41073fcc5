"""Chain tests: runs of the real engine on a server of their own, with models, tools and people played by a script."""
