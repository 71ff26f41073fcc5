"""Answering as the HTTP API does once it has checked a token."""

from chainwright.starter import inbox


async def vouch(project, ask, by, action="approve", **fields):
    return await inbox.answer(
        project.client._lookout, ask.id, {"action": action, "by": by, **fields}, authenticated=True
    )
