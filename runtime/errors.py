"""What can be wrong with stored data, split by whether waiting helps."""

from ..schemas.errors import UnavailableError


class StoreUnavailableError(UnavailableError):
    """The store cannot be read or written now. Trying again may help."""


class MissingKeyError(StoreUnavailableError):
    """The data is encrypted with a key that this process lacks. Another may have it."""


class ClaimLostError(StoreUnavailableError):
    """Another worker has taken the call over. The next try finds out what became of it."""


class DamagedValueError(UnavailableError):
    """Something that was stored is missing or has changed. Trying again cannot help."""
