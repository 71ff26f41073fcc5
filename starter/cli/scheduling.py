"""The commands for recurring runs."""

COMMANDS = ()
