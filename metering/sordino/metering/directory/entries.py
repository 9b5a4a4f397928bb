"""The directory's entries, and how they are stored."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal, NamedTuple, Self

from sordino.metering.names import holder_of, new_generation

State = Literal["active", "suspended", "removed"]

_CHATS = ":chats"  # beside a tenant's adapters, so that a template that several use is stored once


@dataclass(frozen=True, slots=True)
class AdapterChat:
    """What an adapter's tokenizer files say of chats, where that differs from its model's.

    It is copied when the adapter is added, so an ingress needs no folder, and it cannot change.
    """

    templates: tuple[tuple[str, str], ...] = ()  # by name. Empty if it keeps the model's
    special_tokens: tuple[tuple[str, str], ...] = ()  # that those name, such as eos_token
    end_ids: tuple[int, ...] = ()  # that end an answer, beside the model's own

    @property
    def template_characters(self) -> int:
        return sum(len(source) for _, source in self.templates)


@dataclass(frozen=True, slots=True)
class AdapterEntry:
    name: str
    pool: str
    model: str  # the pool's, when it was added
    path: str
    digest: str = ""  # this and the rest come from its files
    rank: int = 0
    parameters: int = 0
    chat: AdapterChat | None = None


@dataclass(frozen=True, slots=True)
class TenantEntry:
    template: str | None = None  # None: the config defines the tenant
    overrides: str = "{}"  # JSON
    state: State = "active"
    generation: str = ""  # new each time the name is taken, so that no key or cache carries over
    created_s: float | None = None
    granted_microbits: int = 0
    barred: bool = False  # it was removed while suspended, so no service key may make it anew
    # Budgets that it gave up, which count against a ceiling for a while yet: pool, bits, until.
    retiring: tuple[tuple[str, float, float], ...] = ()
    adapters: tuple[AdapterEntry, ...] = ()

    @property
    def stands_on_template(self) -> bool:
        """Whether it was made at run time, and has not been removed."""
        return self.template is not None and self.state != "removed"

    def vacated(self) -> Self:
        """Return its entry once it is removed. The new generation ends its keys and its cache.

        It starts with the old one, by which lua/usage.lua still knows this holder's usage.
        """
        generation = f"{self.generation}~{new_generation(0)}"
        is_barred = self.state == "suspended"
        return replace(self, state="removed", generation=generation, barred=is_barred, adapters=())

    def succeeded(self, template: str | None, created_s: float) -> Self:
        """Return the entry of its name's next holder. Budgets that it gave up go on counting."""
        generation = new_generation(holder_of(self.generation) + 1)
        fresh = type(self)(template, generation=generation, created_s=created_s)
        return replace(fresh, retiring=self.retiring)


@dataclass(frozen=True, slots=True)
class KeyEntry:
    sha256: str
    tenant: str | None = None
    service: str | None = None
    generation: str | None = None  # of its tenant. None: the config defines the key
    created_s: float | None = None
    expires_s: float | None = None
    revoked: bool = False

    def is_live(self, now_s: float) -> bool:
        return not self.revoked and (self.expires_s is None or now_s < self.expires_s)


class Row(NamedTuple):
    """An entry as Redis gives it."""

    name: str  # with its kind
    revision: int
    value: str  # empty if there is none
    adapters: str

    def tenant(self) -> TenantEntry | None:
        if not self.value:
            return None
        fields = json.loads(self.value)
        fields["retiring"] = tuple(map(tuple, fields["retiring"]))
        if self.adapters:
            fields["adapters"] = _read_adapters(json.loads(self.adapters), fields["generation"])
        return TenantEntry(**fields)

    def key(self) -> KeyEntry | None:
        return KeyEntry(**json.loads(self.value)) if self.value else None


def row_names(tenants: Iterable[str] = (), keys: Iterable[str] = ()) -> list[str]:
    return [*(f"tenant:{name}" for name in tenants), *(f"key:{each}" for each in keys)]


def stored(entry: TenantEntry | KeyEntry) -> str:
    return json.dumps({name: value for name, value in asdict(entry).items() if name != "adapters"})


def stored_adapters(entry: TenantEntry) -> str:
    """Return a tenant's adapters as JSON, which Redis keeps beside its entry.

    They stand under its generation, so that no later holder of its name can get them.
    """
    if not entry.adapters:
        return ""
    adapters, users = [], dict[AdapterChat, list[str]]()
    for adapter in entry.adapters:
        adapters.append({name: value for name, value in asdict(adapter).items() if name != "chat"})
        if adapter.chat:
            users.setdefault(adapter.chat, []).append(adapter.name)
    content = {entry.generation: adapters}
    if users:
        content[_CHATS] = [asdict(chat) | {"adapters": names} for chat, names in users.items()]
    return json.dumps(content)


def _read_adapters(content: dict[str, Any], generation: str) -> tuple[AdapterEntry, ...]:
    chats: dict[str, AdapterChat] = {}
    for each in content.get(_CHATS, ()):
        chat = AdapterChat(
            templates=tuple(map(tuple, each["templates"])),
            special_tokens=tuple(map(tuple, each["special_tokens"])),
            end_ids=tuple(each["end_ids"]),
        )
        chats |= dict.fromkeys(each["adapters"], chat)
    own = content.get(generation, ())
    return tuple(AdapterEntry(**each, chat=chats.get(each["name"])) for each in own)
