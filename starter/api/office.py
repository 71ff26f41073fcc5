"""What all requests share, and who each one is from."""

import asyncio
import logging
from dataclasses import dataclass

from fastapi import HTTPException

from ...runtime.project import Project
from ...runtime.settings import Settings, load_settings
from ...schemas.errors import RefusedError, UnavailableError
from ...schemas.stored import Caller
from ..connection import Connection
from ..runs.checks import os_user_name
from .redaction import Redactor
from .tokens import ROLES, Role, Token, Tokens, find_token

_TASKS_AT_ONCE = 4

_log = logging.getLogger("chainwright")


@dataclass(frozen=True)
class Identity:
    caller: Caller
    roles: tuple[Role, ...]
    authenticated: bool
    """False for the machine's own user, in a project with no tokens."""


class Office:
    def __init__(self, project: Project, *, public: bool) -> None:
        self.project = project
        settings = load_settings(project)
        self.link = Connection(project, settings, _log.info)
        self.redact = Redactor(project, settings)
        self.closing = asyncio.Event()
        self.task_turns = asyncio.Semaphore(_TASKS_AT_ONCE)
        """Checking a simulation task's inputs takes a process."""
        self._tokens = Tokens(project)
        self._locked = public or self._tokens.read() is not None

    def settings(self) -> Settings:
        """As they are now, so that an edit needs no restart."""
        try:
            return load_settings(self.project)
        except RefusedError as error:
            raise _misconfigured("settings", error) from None

    def tokens(self) -> tuple[Token, ...] | None:
        """`None` while callers need none. Once they do, not even the loss of the file lets them in without."""
        try:
            tokens = self._tokens.read()
        except UnavailableError as error:
            raise _misconfigured("tokens", error) from None
        self._locked |= tokens is not None
        return (tokens or ()) if self._locked else None

    def identify(self, authorization: str | None) -> Identity:
        tokens = self.tokens()
        if tokens is None and authorization is None:
            return Identity(Caller(principal=os_user_name(), scope=self.settings().network_scope), ROLES, False)
        scheme, _, text = (authorization or "").partition(" ")
        if scheme.lower() != "bearer":
            raise _unauthorized('this needs a token, sent as "Authorization: Bearer TOKEN"')
        if (token := find_token(tokens or (), text.strip())) is None:
            raise _unauthorized("the token is unknown, or was removed")
        return Identity(Caller(principal=token.principal, scope=token.scope), token.roles, True)


def _unauthorized(detail: str) -> HTTPException:
    return HTTPException(401, detail, {"WWW-Authenticate": "Bearer"})


def _misconfigured(what: str, error: Exception) -> HTTPException:
    _log.error("%s", error)
    return HTTPException(503, f"the server cannot read its {what}, and its log says why")
