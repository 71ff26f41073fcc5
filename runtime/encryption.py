"""The keys in the environment, and the one form in which payloads and stored files are encrypted.

    00 "cwe1" | key id, 8 hex digits | length of the rest, 4 bytes | nonce, 12 bytes | AES-256-GCM text and tag

No JSON begins with a zero byte, so plain data is told from encrypted by its start. The length lets a reader find
encrypted parts inside a message whose layout it does not know.
"""

import base64
import hashlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache

from ..schemas.errors import RefusedError
from .errors import DamagedValueError, MissingKeyError
from .secrets import declare_secret

KEYS_VARIABLE = "CHAINWRIGHT_ENCRYPTION_KEYS"

_MAGIC = b"\0cwe1"
_HEADER = re.compile(re.escape(_MAGIC) + rb"([0-9a-f]{8})(.{4})", re.DOTALL)
_NONCE_BYTES = 12
_TAG_BYTES = 16


class Keyring:
    """The first key encrypts, and any of them decrypts. With none, data is left as it is."""

    def __init__(self, keys: Sequence[bytes] = ()) -> None:
        self._ciphers = {}
        if keys:
            from cryptography.hazmat.primitives.ciphers.aead import AESGCM

            # An id that is derived from its key cannot be given to another by mistake.
            self._ciphers = {hashlib.sha256(b"chainwright key id" + key).hexdigest()[:8]: AESGCM(key) for key in keys}
        self.ids = tuple(self._ciphers)
        self.current = self.ids[0] if self.ids else None

    def encrypt(self, data: bytes, name: str = "") -> bytes:
        """The result opens only under the same `name`, so that one file cannot stand in for another."""
        if self.current is None:
            return data
        header = _MAGIC + self.current.encode() + (_NONCE_BYTES + len(data) + _TAG_BYTES).to_bytes(4)
        nonce = os.urandom(_NONCE_BYTES)
        return header + nonce + self._ciphers[self.current].encrypt(nonce, data, header + name.encode())

    def decrypt(self, data: bytes, name: str = "") -> bytes:
        if (header := _HEADER.match(data)) is None:
            return data
        if (cipher := self._ciphers.get(header[1].decode())) is None:
            raise self.lacks(name or "the run's data", [header[1].decode()])
        from cryptography.exceptions import InvalidTag

        text = header.end() + _NONCE_BYTES
        try:
            return cipher.decrypt(data[header.end() : text], data[text:], header[0] + name.encode())
        except (InvalidTag, ValueError):
            raise DamagedValueError(f"{name or 'an encrypted payload'} is damaged") from None

    def lacks(self, what: str, ids: Sequence[str]) -> MissingKeyError:
        has = f"has only {', '.join(self.ids)}" if self.ids else "is not set"
        return MissingKeyError(
            f"{what} is encrypted with the key {' and '.join(ids)}, and {KEYS_VARIABLE} {has}; "
            "give every worker and client that key"
        )


def keyring() -> Keyring:
    return _parse(os.environ.get(KEYS_VARIABLE, ""))


def key_id_of(data: bytes) -> str | None:
    """The id of the key that the data is encrypted with."""
    return header[1].decode() if (header := _HEADER.match(data)) else None


def encrypted_parts(message: bytes) -> Iterator[bytes]:
    for header in _HEADER.finditer(message):
        yield message[header.start() : header.end() + int.from_bytes(header[2])]


def without_keys(environ: Mapping[str, str]) -> dict[str, str]:
    """The environment for a child process."""
    return {name: value for name, value in environ.items() if name != KEYS_VARIABLE}


@lru_cache(maxsize=4)
def _parse(text: str) -> Keyring:
    keys = []
    for number, written in enumerate(text.replace(",", " ").split(), 1):
        declare_secret(written)
        if re.fullmatch(r"[0-9a-fA-F]{64}", written):
            keys.append(bytes.fromhex(written))
        elif re.fullmatch(r"[\w+/-]{43}=?", written, re.ASCII):
            keys.append(base64.urlsafe_b64decode(written.rstrip("=") + "="))
        else:
            raise RefusedError(
                f"{KEYS_VARIABLE}: key {number} is not 32 bytes in base64 or hex; "
                "make one with `openssl rand -base64 32`, and put commas between several"
            )
    return Keyring(keys)
