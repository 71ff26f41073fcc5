"""Whose fault a failure is: the request's or the adapter's. Both messages are fit to store and to show."""

from ..tools.errors import ToolError


class InputError(Exception):
    """The inputs do not fit the adapter's model. The message names each field, as in `inputs.mass_kg`."""

    def __init__(self, message: str) -> None:
        super().__init__(str(ToolError(message)))


class AdapterError(Exception):
    """An adapter is missing, or it raised, crashed or gave something unusable."""

    def __init__(self, message: str) -> None:
        super().__init__(str(ToolError(message)))
