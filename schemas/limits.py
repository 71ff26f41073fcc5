"""Every fixed limit, in one place. `docs/limits.md` states them for users."""

KIB = 1024
MIB = 1024 * KIB

DEFINITION_BYTES = 4 * MIB
TASKS = 1_000
TASK_ID_CHARS = 128
NESTING = 100
VALUE_BYTES = 64 * MIB
"""An input, a tool result, a model reply or a rendered template."""
TEMPLATE_SECONDS = 20
TEMPLATE_MEMORY_BYTES = 2048 * MIB
CALLS_PER_REPLY = 512
ERROR_CHARS = 8_000
INLINE_BYTES = 1 * KIB
"""A value up to this size travels in the workflow history; a larger one travels as a digest."""
LOSSES = 5
"""How often one call may lose its worker before the engine stops scheduling it."""
