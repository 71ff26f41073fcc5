"""A project's own Temporal server and worker, run in the background."""

from .control import Embedded, Endpoint, Status

__all__ = ["Embedded", "Endpoint", "Status"]
