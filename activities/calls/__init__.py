"""The calls that a step can make. Each is claimed and stored, so that a crash never repeats a finished one."""
