"""The one way to ask a model: a provider's name and a request in, a reply or a `ModelError` out."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

from aiolimiter import AsyncLimiter

from ...runtime.model_settings import BackendSettings
from ...runtime.secrets import declare_password, declare_secret, mask_data
from ...runtime.settings import Settings
from ...schemas.budget import Usage
from ..network import NetworkSettingError, tls_for
from . import prices
from .claude_program import ClaudeProgram
from .errors import ModelError, presentable
from .providers import UnusableProviderError, find_endpoint, is_program, source_of, value_of
from .server import Server
from .telemetry import observed
from .types import ModelReply, ModelRequest, UsageDetails

if TYPE_CHECKING:
    from opentelemetry.trace import TracerProvider

_log = logging.getLogger(__name__)

# Each is a process of several hundred megabytes.
_PROGRAMS_AT_ONCE = 16


class ModelClient:
    """Every provider that a worker can reach. Use it from one event loop."""

    def __init__(
        self,
        settings: Settings,
        environ: Mapping[str, str],
        *,
        root: Path | None = None,
        tracer_provider: "TracerProvider | None" = None,
    ) -> None:
        self._settings = settings
        self._environ = environ
        self._program = ClaudeProgram(environ, root)
        self._servers: dict[str, Server] = {}
        self._addresses: dict[str, str] = {}
        self._paces: dict[str, Pace] = {}
        self._reported: set[str] = set()
        self._tracer_provider = tracer_provider
        for backend in settings.backends.values():
            declare_secret(value_of(backend.api_key_env, environ))
            # A model can read the settings' file.
            declare_password(backend.base_url)

    def problem(self, provider: str) -> str | None:
        """Why this provider cannot be used, with the fix. Nothing is sent."""
        if is_program(provider, self._settings):
            return self._program.problem()
        if provider in self._servers:
            return None
        try:
            find_endpoint(provider, self._settings, self._environ)
        except UnusableProviderError as error:
            return str(error)
        return None

    def variables(self, provider: str) -> tuple[str, ...]:
        """The names of the environment variables that this provider reads and that are set."""
        source = source_of(provider, self._settings)
        names = (source.url_variable, source.key_variable(self._environ)) if source else ()
        return tuple(name for name in names if name and value_of(name, self._environ))

    def cost(self, provider: str, model: str, input_tokens: int, output_tokens: int) -> float | None:
        """US dollars, or None where no price is known. The `claude` program states its cost only afterwards."""
        cost = self._cost(provider, model, UsageDetails(input_tokens=input_tokens, output_tokens=output_tokens))
        return 0.0 if cost is None and is_program(provider, self._settings) else cost

    def turn(self, provider: str) -> AbstractAsyncContextManager[None]:
        """Wait until the backend's limits allow one more request."""
        return self._pace(provider).turn()

    async def complete(
        self,
        provider: str,
        request: ModelRequest,
        on_text: Callable[[str], None] | None = None,
        metering: UsageDetails | None = None,
    ) -> ModelReply:
        """Get one reply. It has no deadline; cancelling it closes the connection or kills the program.

        The caller's `metering` shows what the request used even if it fails or is cancelled.
        """
        metering = metering or UsageDetails()
        backend = self._backend(provider)
        # Before the request: a reply that is paid for must not wait, where a cancel would lose it.
        if prices.could_be_listed(provider, self._address(provider), request.model):
            await prices.load_list()
        with observed(provider, request, backend.attributes, self._tracer_provider) as replied:
            try:
                reply = await backend.complete(request, on_text, metering)
            finally:
                metering.cost = metering.cost if backend.states_cost else None
            replied(reply, metering)
        self._report(provider, request.model, reply.dropped)
        usage = self.priced(provider, request.model, metering)
        return _without_secrets(reply, request).model_copy(update={"usage": usage})

    def priced(self, provider: str, model: str, metering: UsageDetails) -> Usage:
        """Return the usage of one request, with its cost if that is known."""
        counted = metering.usage.tokens > 0 or metering.cost is not None
        cost = self._cost(provider, model, metering) if counted else None
        return metering.usage + (Usage(unpriced_calls=1) if cost is None else Usage(cost=cost))

    async def aclose(self) -> None:
        while self._servers:
            await self._servers.popitem()[1].aclose()

    def _backend(self, provider: str) -> Server | ClaudeProgram:
        if is_program(provider, self._settings):
            return self._program
        if provider not in self._servers:
            try:
                endpoint = find_endpoint(provider, self._settings, self._environ)
                tls = tls_for(endpoint.base, self._environ)
            except UnusableProviderError as error:
                raise ModelError(str(error), "no_model") from None
            except NetworkSettingError as error:
                raise ModelError(str(error)) from None
            self._servers[provider] = Server(provider, endpoint, tls)
        return self._servers[provider]

    def _pace(self, provider: str) -> "Pace":
        if provider not in self._paces:
            limits = self._settings.backends.get(provider) or BackendSettings()
            usual = _PROGRAMS_AT_ONCE if is_program(provider, self._settings) else None
            self._paces[provider] = Pace(limits.max_concurrency or usual, limits.requests_per_minute)
        return self._paces[provider]

    def _address(self, provider: str) -> str:
        if is_program(provider, self._settings):
            return ""
        if provider not in self._addresses:
            try:
                self._addresses[provider] = find_endpoint(provider, self._settings, self._environ).address
            except UnusableProviderError:
                return ""
        return self._addresses[provider]

    def _cost(self, provider: str, model: str, metering: UsageDetails) -> float | None:
        if price := self._settings.prices.get(f"{provider}/{model}"):
            return prices.by_settings(price, metering)
        if metering.cost is not None:
            return metering.cost
        return prices.by_list(provider, self._address(provider), model, metering)

    def _report(self, provider: str, model: str, dropped: tuple[str, ...]) -> None:
        if dropped and (note := f"{provider}/{model} was asked without: {', '.join(dropped)}") not in self._reported:
            self._reported.add(note)
            _log.warning("%s", presentable(note, ()))


def _without_secrets(reply: ModelReply, request: ModelRequest) -> ModelReply:
    """A server, or a gateway before it, may echo the key that it was sent. What the messages hold is no such echo."""
    arguments = [call.function.arguments for call in reply.calls]
    signed = [block.fields for block in reply.native.blocks] if reply.native else []
    said = [reply.content, reply.thinking, reply.model, arguments, signed]
    given = [[each.content, [call.function.arguments for call in each.calls]] for each in request.messages]
    if (masked := mask_data(said, given)) == said:
        return reply
    calls = tuple(
        call.model_copy(update={"function": call.function.model_copy(update={"arguments": text})})
        for call, text in zip(reply.calls, masked[3], strict=True)
    )
    # Signed reasoning is of no use once it is changed.
    native = reply.native if masked[4] == signed else None
    texts = dict(zip(("content", "thinking", "model"), masked, strict=False))
    return reply.model_copy(update={**texts, "calls": calls, "native": native, "masked": True})


class Pace:
    def __init__(self, concurrency: int | None, per_minute: float | None) -> None:
        self._slots = asyncio.Semaphore(concurrency) if concurrency else nullcontext()
        # Evenly spaced: a full bucket would let twice the limit through in the first minute.
        self._rate = AsyncLimiter(1, 60 / per_minute) if per_minute else nullcontext()

    @asynccontextmanager
    async def turn(self) -> AsyncGenerator[None]:
        # In this order, or requests that had passed the rate limit would start together once slots came free.
        async with self._slots, self._rate:
            yield
