"""The commands for the HTTP API."""

COMMANDS = ()
