"""What a kerf `tool_chain` runs: the built-in tools and conditions, and those of the project."""
