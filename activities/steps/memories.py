"""Noticing that a tool's server has lost what it remembered of a run."""

from ...runtime.store import Store
from ..calls import name_of


async def has_forgotten(store: Store, run: str, provider: str, memory: str) -> bool:
    """Whether the run has used the provider before, but never with this memory. It is true once for each loss."""
    if await _seen_before(store, run, name_of("memory", provider, memory)):
        return False
    return await _seen_before(store, run, name_of("memory", provider))


def loss_of(provider: str) -> str:
    return f'the session with "{provider}" was lost and a new one begun, so it has forgotten this run\'s earlier calls'


async def _seen_before(store: Store, run: str, name: str) -> bool:
    async with store.claim(run, name) as claim:
        if await claim.result() is not None:
            return True
        await claim.finish(b"")
        return False
