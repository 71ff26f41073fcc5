"""The commands that list a project's workflows and past runs."""

COMMANDS = ()
