"""A project's bearer tokens. The file holds only their hashes, and is read for each request."""

import hashlib
import os
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from typing import Literal

from filelock import FileLock

from ...runtime.project import Project
from ...schemas import limits
from ...schemas.base import Frozen
from ...schemas.errors import RefusedError, UnavailableError
from ...schemas.text import approver_key, decode_text

Role = Literal["submit", "approve", "event"]
ROLES: tuple[Role, ...] = ("submit", "approve", "event")

_SCOPE_CHARS = 200


class Token(Frozen):
    """A token's entry in the file."""

    id: str
    """Also part of the token's text, so that a leaked token can be matched to its entry."""
    principal: str
    scope: str
    roles: tuple[Role, ...]
    created_at: datetime
    sha256: str
    expires_at: datetime | None = None
    link: bool = False
    """The token of a personal link opens only the inbox, so its `submit` role reads runs and starts none."""

    @property
    def expired(self) -> bool:
        return self.expires_at is not None and self.expires_at <= datetime.now(UTC)


class _Contents(Frozen):
    version: Literal[1]
    tokens: tuple[Token, ...]


class TokenFile:
    """The project's `.chainwright/tokens.json`."""

    def __init__(self, project: Project) -> None:
        self._project = project
        self.file = project.state / "tokens.json"

    def read(self) -> tuple[Token, ...] | None:
        """Return the tokens. None means that there has never been one, which differs from having none left."""
        try:
            return _parse(self.file.read_bytes())
        except FileNotFoundError:
            return None
        except OSError as error:
            raise UnavailableError(f"cannot read {self.file}: {error.strerror}") from None
        except ValueError:
            raise UnavailableError(
                f"{self.file} is damaged, or from a newer release; restore it, or delete it and add the tokens again"
            ) from None

    def add(
        self,
        principal: str,
        scope: str,
        roles: Sequence[Role],
        lifetime: timedelta | None = None,
        *,
        link: bool = False,
    ) -> tuple[Token, str]:
        """Add a token. Return its entry and its text, which is not stored anywhere."""
        token_id, now = secrets.token_hex(4), datetime.now(UTC)
        text = f"cw_{token_id}_{secrets.token_hex(24)}"
        token = Token(
            id=token_id,
            principal=_checked("a principal", principal, limits.NAME_CHARS),
            scope=_checked("a scope", scope, _SCOPE_CHARS),
            roles=tuple(role for role in ROLES if role in roles),
            created_at=now.replace(microsecond=0),
            sha256=_hash(text),
            expires_at=None if lifetime is None else now + lifetime,
            link=link,
        )
        with self._edit() as tokens:
            tokens.append(token)
        return token, text

    def remove(self, token_id: str) -> Token:
        if (token := next((each for each in self.read() or () if each.id == token_id), None)) is None:
            # The argument is not echoed, because it may be a whole token.
            raise RefusedError("there is no token with that id; `chainwright token list` shows them")
        with self._edit() as tokens:
            tokens[:] = [each for each in tokens if each.id != token_id]
        return token

    @contextmanager
    def _edit(self) -> Iterator[list[Token]]:
        """Yield the tokens as a list under a lock, and write the list back."""
        try:
            with FileLock(self._project.create_state_folder() / "tokens.lock"):
                tokens = list(self.read() or ())
                yield tokens
                self._write(_Contents(version=1, tokens=tuple(tokens)).model_dump_json(indent=2) + "\n")
        except OSError as error:
            raise UnavailableError(f"cannot write {self.file}: {error.strerror}") from None

    def _write(self, text: str) -> None:
        temporary = self.file.with_suffix(".draft")
        with os.fdopen(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
            file.write(text.encode())
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(self.file)
        # Sync the folder too, or a power cut could bring back a removed token.
        folder = os.open(self.file.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def find_token(tokens: Sequence[Token], text: str) -> Token | None:
    """Return the entry for a token's text, comparing in constant time."""
    wanted = _hash(text).encode()
    return next((token for token in tokens if secrets.compare_digest(token.sha256.encode(), wanted)), None)


def _hash(text: str) -> str:
    # A token has 192 random bits, so a slow or salted hash would add nothing.
    return hashlib.sha256(text.encode()).hexdigest()


@lru_cache(maxsize=1)
def _parse(raw: bytes) -> tuple[Token, ...]:
    return _Contents.model_validate_json(decode_text(raw)).tokens


def _checked(what: str, name: str, chars: int) -> str:
    if not approver_key(name) or not name.isprintable() or len(name) > chars:
        raise RefusedError(f"{what} is printable text of 1 to {chars} characters")
    return name.strip()
