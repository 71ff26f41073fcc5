"""MCP servers as providers. Only `connection` and what it imports need the SDK, which is slow to load."""
