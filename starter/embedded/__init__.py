"""The embedded server: a project's own Temporal dev server and worker, which run in the background."""

from .control import EmbeddedEndpoint, EmbeddedServer, EmbeddedStatus

__all__ = ["EmbeddedEndpoint", "EmbeddedServer", "EmbeddedStatus"]
