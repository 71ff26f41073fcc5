"""What a run's page in the Temporal UI needs to know, and only the server and the worker can tell."""

from dataclasses import dataclass, field

from .summary import RunSummary


@dataclass
class LiveState:
    """The state of a workflow's execution at the time of a query."""

    run_id: str
    serve_url: str | None = None
    execution: str | None = None
    """Temporal's status, such as `RUNNING` or `TERMINATED`. It is `None` if the server did not answer in time."""
    children: dict[str, RunSummary] = field(default_factory=dict)
    """The open child workflows at any depth, by id."""
