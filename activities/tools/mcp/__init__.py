"""MCP servers as tool providers. Only `connection` and `transports` import the MCP SDK, which is slow to load."""
