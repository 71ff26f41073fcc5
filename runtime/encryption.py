"""Encryption keys from the environment, and the one format in which payloads and stored files are encrypted.

    00 "cwe1" | key id, 8 hex digits | length of the rest, 4 bytes | nonce, 12 bytes | AES-256-GCM ciphertext and tag

JSON never starts with a zero byte, so the first bytes tell plain data from encrypted. The length lets a reader find
the encrypted parts of a message whose layout it does not know.

`cryptography` is imported only when there is a key, to keep start-up quick.
"""

import base64
import hashlib
import hmac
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
    """Encrypts with its first key, and decrypts with any. Without keys it leaves plain data as it is."""

    def __init__(self, keys: Sequence[bytes] = ()) -> None:
        self._keys = tuple(keys)
        self._ciphers = {}
        if keys:
            from cryptography.hazmat.primitives.ciphers.aead import AESGCM

            # An id is derived from its key, so it cannot be given to another key by mistake.
            self._ciphers = {hashlib.sha256(b"chainwright key id" + key).hexdigest()[:8]: AESGCM(key) for key in keys}
        self._digest_keys = [hashlib.sha256(b"chainwright digest" + key).digest() for key in keys]
        self.ids = tuple(self._ciphers)
        self.current = self.ids[0] if self.ids else None
        self._ids_in_variable = self.ids

    def plus(self, key: bytes) -> "Keyring":
        """Return a keyring that also has this key, which is not from the environment, as its last."""
        extended = Keyring([*self._keys, key])
        extended._ids_in_variable = self.ids
        return extended

    def encrypt(self, data: bytes, name: str = "") -> bytes:
        """Return data that decrypts only under the same `name`, so that one file cannot be swapped for another."""
        if self.current is None:
            return data
        header = _MAGIC + self.current.encode() + (_NONCE_BYTES + len(data) + _TAG_BYTES).to_bytes(4)
        nonce = os.urandom(_NONCE_BYTES)
        return header + nonce + self._ciphers[self.current].encrypt(nonce, data, header + name.encode())

    def decrypt(self, data: bytes, name: str = "") -> bytes:
        """Return the plain data, or raise `MissingKeyError` or `DamagedValueError`."""
        if (header := _HEADER.match(data)) is None:
            return data
        if (cipher := self._ciphers.get(key_id := header[1].decode())) is None:
            raise self.missing_key_error(name or "the run's data", key_id)
        from cryptography.exceptions import InvalidTag

        nonce_end = header.end() + _NONCE_BYTES
        try:
            return cipher.decrypt(data[header.end() : nonce_end], data[nonce_end:], header[0] + name.encode())
        except (InvalidTag, ValueError):
            raise DamagedValueError(f"{name or 'an encrypted payload'} is damaged") from None

    def digests(self, data: bytes) -> list[str]:
        """Return the data's digest under each key, the current one first. Nobody without a key can test a guess."""
        return [hmac.digest(key, data, "sha256").hex()[:32] for key in self._digest_keys]

    def missing_key_error(self, subject: str, key_id: str) -> MissingKeyError:
        state = f"has only {', '.join(self._ids_in_variable)}" if self._ids_in_variable else "is not set"
        return MissingKeyError(
            f"{subject} is encrypted with the key {key_id}, and {KEYS_VARIABLE} {state}; "
            "give every worker and client that key"
        )


def keyring() -> Keyring:
    """Return the keys that the environment has now."""
    return _parse_keys(os.environ.get(KEYS_VARIABLE, ""))


def key_id_of(data: bytes) -> str | None:
    """Return the id of the key that the data is encrypted with, or `None` if it is plain."""
    return header[1].decode() if (header := _HEADER.match(data)) else None


def encrypted_parts(message: bytes) -> Iterator[bytes]:
    """Yield each piece of encrypted data in a message of any layout."""
    for header in _HEADER.finditer(message):
        yield message[header.start() : header.end() + int.from_bytes(header[2])]


def without_keys(environ: Mapping[str, str]) -> dict[str, str]:
    """Return the environment without the keys, for a child process."""
    return {name: value for name, value in environ.items() if name != KEYS_VARIABLE}


@lru_cache(maxsize=4)
def _parse_keys(text: str) -> Keyring:
    keys = []
    for number, encoded in enumerate(text.replace(",", " ").split(), 1):
        declare_secret(encoded)
        if re.fullmatch(r"[0-9a-fA-F]{64}", encoded):
            keys.append(bytes.fromhex(encoded))
        elif re.fullmatch(r"[\w+/-]{43}=?", encoded, re.ASCII):
            keys.append(base64.urlsafe_b64decode(encoded.rstrip("=") + "="))
        else:
            raise RefusedError(
                f"{KEYS_VARIABLE}: key {number} is not 32 bytes in base64 or hex; "
                "make one with `openssl rand -base64 32`, and put commas between several"
            )
    return Keyring(keys)
