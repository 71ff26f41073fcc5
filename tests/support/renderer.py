"""One template renderer for all the workers in a test process, since starting its child costs more than most tests."""

import asyncio
import threading

from chainwright.activities.renderer import Renderer


class SharedRenderer:
    """A real `Renderer` on a thread of its own, because it belongs to one event loop and each test has a new loop."""

    def __init__(self):
        self._renderer = Renderer()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def __getattr__(self, name):
        method = getattr(self._renderer, name)

        async def call(*arguments, **options):
            return await asyncio.wrap_future(
                asyncio.run_coroutine_threadsafe(method(*arguments, **options), self._loop)
            )

        return call

    async def aclose(self):
        """Do nothing when a worker stops, since the next one needs the renderer."""

    def close(self):
        asyncio.run_coroutine_threadsafe(self._renderer.aclose(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
