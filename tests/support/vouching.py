"""Answering as the HTTP API does once it has checked a token."""

from chainwright.starter.runs import asks


async def vouch(project, ask, by, action="approve", **fields):
    return await asks.answer(
        project.client._lookout, ask.id, {"action": action, "by": by, **fields}, authenticated=True
    )
