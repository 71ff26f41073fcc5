"""Chainwright inside a user's own Temporal worker.

The engine keeps its own worker, task queue and data converter, so that neither side changes how the other behaves and
commands can read a run without the user's codec. Two small workflows cross between the sides: `RunChainWorkflow` from
the user's workflow to a run, and `ActivityToolWorkflow` from a run to the user's activity. They use the user's data
converter, on a *bridge* task queue, where waiting for runs takes none of the user's activity slots.
"""
