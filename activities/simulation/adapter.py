"""The base class of adapters. It is public, so whatever is added here stays."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from ...schemas.simulation import Experiment, Loop, Mode, Proposal, Result, Verification


class Adapter:
    """A simulation and its check. Subclass it in a file in the project's `adapters/` folder.

    Each method is called on a new instance, perhaps on another machine, so nothing kept on `self` reaches the next.
    """

    domain: ClassVar[str]
    version: ClassVar[str] = "1"
    """Change it when the results change: a record is only reproduced by the version that made it."""
    capabilities: ClassVar[Sequence[str]] = ()
    modes: ClassVar[Sequence[Mode]] = ("SIMULATION",)
    Inputs: ClassVar[Any]
    """A pydantic model. Unknown keys, NaN and infinity are refused whatever its configuration says."""
    outputs: ClassVar[Sequence[str]] = ()
    """The names that `run` and `verify` must give between them."""
    loop: ClassVar[Loop | None] = None
    max_runtime_ms: ClassVar[int | None] = None
    """The budget of a request that names none."""
    step_input: ClassVar[str | None] = None
    """In place of `verify`: the input to halve, to see what the outputs converge to."""
    step_tolerance: ClassVar[float] = 1e-3
    """The error that step halving may find in an output, as a fraction of its size."""

    def run(self, inputs: Any) -> Experiment | Mapping[str, Any]:
        """Compute the outputs. The same inputs must give the same outputs."""
        raise NotImplementedError

    def verify(self, inputs: Any, experiment: Experiment) -> Verification:
        """Check the experiment by other means than those of `run`."""
        raise NotImplementedError

    def feedback(self, rounds: Sequence[Result], tolerance: float) -> Proposal | None:
        """The inputs to change after the last of `rounds`, or None if nothing would help.

        A single run calls it too, to choose the inputs that its request left open. Those in `rounds[-1].fixed` stay.
        """
        raise NotImplementedError
