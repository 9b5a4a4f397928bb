"""Reads the files that a reviewer is handed, however their editor or mail saved them."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from cryptography.hazmat.primitives.serialization import load_pem_public_key

_PEM = re.compile(r"-----BEGIN PUBLIC KEY-----.*?-----END PUBLIC KEY-----", re.DOTALL)


class EvidenceError(Exception):
    """The file cannot be read, or is not as it was signed. The message says why."""


def read_lines(path: Path) -> Iterator[str]:
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            yield from file
    except OSError as error:
        raise EvidenceError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise EvidenceError(f"{path} is not UTF-8 text.") from None


def read_public_keys(path: Path) -> list[Ed25519PublicKey]:
    """Read every Ed25519 public key in a PEM file. It is an error if there is none."""
    with suppress(ValueError, UnsupportedAlgorithm):
        blocks = _PEM.findall("".join(read_lines(path)))
        loaded = [load_pem_public_key(block.encode()) for block in blocks]
        if keys := [each for each in loaded if isinstance(each, Ed25519PublicKey)]:
            return keys
    raise EvidenceError(f"{path} holds no Ed25519 public key in PEM. `sordino log key` prints one.")
