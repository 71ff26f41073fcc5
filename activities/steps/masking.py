"""Masking the secrets in a tool's result, except for text that the run or the call was given."""

import asyncio
from typing import Any

from ...runtime.secrets import mask_data
from .scene import Scene

_SMALL_RESULT_CHARS = 64 * 1024


async def masked_result(scene: Scene, result: Any, given: Any) -> tuple[Any, bool]:
    """Return the result with `***` for each secret, and whether that changed it. `given` is what the call was given."""
    small = isinstance(result, str) and len(result) <= _SMALL_RESULT_CHARS
    if (mask_data(result) if small else await asyncio.to_thread(mask_data, result)) == result:
        return result, False
    # The run's input may be large, so it is loaded only now that it can matter.
    run_input = await scene.values.load(scene.state.variables["input"])
    masked = await asyncio.to_thread(mask_data, result, [given, run_input.as_json(), scene.pinned.pin.vars])
    return masked, masked != result
