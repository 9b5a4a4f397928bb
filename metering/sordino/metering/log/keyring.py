"""The server's own secrets. They are kept in a file, and never in Redis."""

import hmac
import json
import secrets
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Self

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from sordino.evidence.records import signer_id
from sordino.metering.files import write_atomically

FORMAT = 1


class KeyringError(Exception):
    pass


@dataclass(frozen=True)
class LogKey:
    public: bytes
    digesting: bytes = field(repr=False)
    signing: bytes = field(repr=False)  # empty once a newer key has taken over

    @classmethod
    def new(cls) -> Self:
        private = Ed25519PrivateKey.generate()
        public = private.public_key().public_bytes_raw()
        return cls(public, secrets.token_bytes(32), private.private_bytes_raw())

    @cached_property
    def public_key(self) -> Ed25519PublicKey:
        return Ed25519PublicKey.from_public_bytes(self.public)

    @cached_property
    def private_key(self) -> Ed25519PrivateKey:
        return Ed25519PrivateKey.from_private_bytes(self.signing)

    @cached_property
    def id(self) -> str:
        return signer_id(self.public_key)

    def digest(self, request_id: str, content: bytes) -> str:
        """Return a keyed digest. It covers the id, so no two records show that they are equal."""
        mac = hmac.digest(self.digesting, f"{request_id}\n".encode() + content, "sha256")
        return f"{self.id}:{mac.hex()}"


@dataclass(frozen=True)
class Keyring:
    cache: bytes = field(repr=False)  # keys the digests of prefixes
    log_keys: tuple[LogKey, ...]  # oldest first

    @classmethod
    def new(cls) -> Self:
        return cls(secrets.token_bytes(32), (LogKey.new(),))

    @property
    def current(self) -> LogKey:
        return self.log_keys[-1]

    def rotated(self) -> Self:
        retired = (replace(key, signing=b"") for key in self.log_keys)
        return replace(self, log_keys=(*retired, LogKey.new()))


def load_keyring(path: Path) -> Keyring:
    try:
        stored = json.loads(path.read_bytes())
        if stored["format"] != FORMAT:
            raise KeyringError(f"{path} is in format {stored['format']!r}, not {FORMAT}.")
        keys = [{name: bytes.fromhex(value) for name, value in k.items()} for k in stored["log"]]
        keyring = Keyring(bytes.fromhex(stored["cache"]), tuple(LogKey(**each) for each in keys))
        if keyring.current.private_key.public_key() != keyring.current.public_key:
            raise ValueError
    except OSError as error:
        raise KeyringError(f"Cannot read the secrets_file {path}: {error.strerror}.") from None
    except (ValueError, LookupError, TypeError, AttributeError):
        raise KeyringError(f"The secrets_file {path} is damaged.") from None
    return keyring


def save_keyring(path: Path, keyring: Keyring, *, overwrite: bool) -> None:
    """Write the secrets file whole or not at all, and readable by its owner alone."""
    keys = [
        {name: getattr(key, name).hex() for name in ("public", "digesting", "signing")}
        for key in keyring.log_keys
    ]
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        text = json.dumps({"format": FORMAT, "cache": keyring.cache.hex(), "log": keys})
        write_atomically(path, text, mode=0o600, overwrite=overwrite)
    except OSError as error:
        if overwrite or not path.exists():
            raise KeyringError(f"Cannot write the secrets_file {path}: {error.strerror}.") from None


def check_signer(path: Path, signer: str | None) -> None:
    """Raise unless the secrets file has `signer`, the key that signed the log's last record."""
    if signer and not (path.exists() and signer in (k.id for k in load_keyring(path).log_keys)):
        problem = "lacks" if path.exists() else "is missing, and with it"
        raise KeyringError(
            f"The secrets_file {path} {problem} the key {signer}, which signs the log. Put the "
            "right file back. If it is lost for good, run `sordino repair --config CONFIG`."
        )


def ensure_keyring(path: Path) -> None:
    if not path.exists():
        save_keyring(path, Keyring.new(), overwrite=False)
    load_keyring(path)
