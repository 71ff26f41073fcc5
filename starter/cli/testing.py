"""The command that runs chain tests."""

COMMANDS = ()
