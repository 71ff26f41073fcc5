"""Approval policies: compiling `policy.json`, and deciding whether a tool call may run."""
