"""A file of measurements, and how to read it."""

import os
from dataclasses import KW_ONLY, dataclass


@dataclass(frozen=True)
class MeasurementFile:
    """A table of times and temperatures. What is left as `None` must be plain from the file itself."""

    path: str | os.PathLike[str]
    _: KW_ONLY
    time: str | int | None = None
    """The column's name, or its number from 1. Likewise `temperature`."""
    temperature: str | int | None = None
    time_unit: str | None = None
    """Such as `s`, `min` or `h`; for clock times, `hh:mm`, `mm:ss`, `dd/mm/yyyy` or `mm/dd/yyyy`."""
    temperature_unit: str | None = None
    """`C`, `F` or `K`."""
    start: str | float | None = None
    """Earlier readings are left out, and time counts from here. A time as the file has them, or a duration."""
    end: str | float | None = None
    """Later readings are left out."""


Measured = MeasurementFile | str | os.PathLike[str]
"""A path alone stands for a file that needs no options."""
