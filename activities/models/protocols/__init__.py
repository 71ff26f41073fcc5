"""The formats that a model server may speak, each by the name that `protocol` has in the settings."""

from collections.abc import Callable
from dataclasses import dataclass
from urllib.parse import quote

from ..capabilities import ANTHROPIC_MODELS, GEMINI_MODELS, OLLAMA_MODELS, OPENAI_MODELS, Dialect
from ..types import ModelRequest
from . import anthropic, gemini, ollama, openai_chat, openai_responses
from .base import Decoder


@dataclass(frozen=True)
class Protocol:
    name: str
    path: str
    """After the base URL, with any query."""
    encode: Callable[[ModelRequest, Dialect], bytes]
    decoder: type[Decoder]
    dialect: Dialect
    """Unless the provider or the host has its own."""
    version: str = ""
    """What a base URL is given that does not end in a version."""
    key_header: str = "Authorization"
    fit: Callable[[ModelRequest, Dialect], ModelRequest] = lambda request, dialect: dialect.fit(request)
    headers: Callable[[ModelRequest, Dialect], dict[str, str]] = lambda request, dialect: {}

    def path_for(self, model: str) -> str:
        return self.path.format(model=quote(model.removeprefix("models/"), safe="", errors="replace"))


CHAT = Protocol("chat", "/chat/completions", openai_chat.encode_request, openai_chat.ChatDecoder, Dialect())
RESPONSES = Protocol(
    "responses",
    "/responses",
    openai_responses.encode_request,
    openai_responses.ReplyDecoder,
    Dialect(OPENAI_MODELS, strict_schemas=True, parses_arguments=True),
)
ANTHROPIC = Protocol(
    "anthropic",
    "/messages",
    anthropic.encode_request,
    anthropic.ReplyDecoder,
    Dialect(ANTHROPIC_MODELS),
    version="/v1",
    key_header="x-api-key",
    fit=anthropic.fit,
    headers=anthropic.headers,
)
GEMINI = Protocol(
    "gemini",
    "/models/{model}:streamGenerateContent?alt=sse",
    gemini.encode_request,
    gemini.ReplyDecoder,
    Dialect(GEMINI_MODELS),
    version="/v1beta",
    key_header="x-goog-api-key",
)
OLLAMA = Protocol("ollama", "/api/chat", ollama.encode_request, ollama.ReplyDecoder, Dialect(OLLAMA_MODELS))
PROTOCOLS = {protocol.name: protocol for protocol in (CHAT, RESPONSES, ANTHROPIC, GEMINI, OLLAMA)}
