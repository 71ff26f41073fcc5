"""Waiting for the moment at which a cancelled run lets its side effect finish."""

from .project import until


async def child_of(project, run_id, containing=""):
    description = await (await project.temporal()).get_workflow_handle(run_id).describe()
    return next(
        each.workflow_id for each in description.raw_description.pending_children if containing in each.workflow_id
    )


async def until_settling(project, run_id):
    """Wait until the run has seen its cancel, and has scheduled the step that waits for its side effect."""

    async def is_settling():
        events = (await project.histories(run_id))[-1].events
        inputs = (
            payload for event in events for payload in event.activity_task_scheduled_event_attributes.input.payloads
        )
        return any(b'"settling":true' in payload.data for payload in inputs)

    await until(is_settling, "the step that settles")
