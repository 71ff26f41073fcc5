"""Errors about stored data, divided by whether a retry can help."""

from ..schemas.errors import UnavailableError


class StoreUnavailableError(UnavailableError):
    """The store cannot be read or written now. A retry may help."""


class MissingKeyError(StoreUnavailableError):
    """The data is encrypted with a key that this process lacks. Another worker may have it."""


class OldWorkerError(StoreUnavailableError):
    """The store cannot be migrated yet, because a worker of an earlier release is making a call with it."""


class ClaimLostError(StoreUnavailableError):
    """Another worker has taken over the call. A retry finds out what became of it."""


class DamagedValueError(UnavailableError):
    """Stored data is missing or has changed. A retry cannot help."""
