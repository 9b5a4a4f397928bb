"""The keys that a config names, by their hashes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from sordino.app.config.schema import Config
from sordino.app.protocol.errors import SetupError
from sordino.metering.directory.keys import hash_key

Role = Literal["tenant", "service", "admin"]

_ROLES: dict[str, Role] = {"tenants": "tenant", "service_keys": "service", "admin": "admin"}


@dataclass(frozen=True)
class Holder:
    role: Role
    name: str


def configured_keys(
    config: Config, environ: Mapping[str, str], required: bool = True
) -> dict[str, Holder]:
    """Return each key's holder, by its hash.

    Unless keys are `required`, one whose variable is not set is left out.
    """
    holders: dict[str, Holder] = {}
    places: dict[str, str] = {}
    for where, credential in config.credentials.items():
        if credential.key_env is None:
            sha256 = (credential.key_sha256 or "").lower()
        elif required or environ.get(credential.key_env):
            sha256 = hash_key(key_from_env(credential.key_env, f"{where}.key_env", environ))
        else:
            continue
        if (other := places.setdefault(sha256, where)) != where:
            raise SetupError(f"{other} and {where} have the same key. Give each its own.")
        section, _, name = where.partition(".")
        holders[sha256] = Holder(_ROLES[section], name)
    return holders


def key_from_env(variable: str, setting: str, environ: Mapping[str, str]) -> str:
    key = environ.get(variable, "").strip()
    # Anything that does not look like a name may be the key itself.
    is_name = variable.isidentifier() and variable.isupper()
    where = f"{setting}: the environment variable {variable if is_name else 'of that name'}"
    if not key:
        raise SetupError(f"{where} is not set.")
    if not (key.isascii() and key.isprintable()):
        raise SetupError(f"{where} must be printable ASCII, since it travels in a header.")
    return key
