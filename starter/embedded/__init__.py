"""A project's own Temporal server and worker, run in the background."""

from .control import EmbeddedEndpoint, EmbeddedServer, EmbeddedStatus

__all__ = ["EmbeddedEndpoint", "EmbeddedServer", "EmbeddedStatus"]
