"""Runs the steps of a kerf `tool_chain`, and offers kerf's built-in tools to chains as the provider `text`."""
