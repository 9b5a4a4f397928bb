"""Tenants, keys and grants made at run time: Redis holds them, and each reader keeps a whole copy.

A copy, not a cache, so that a look-up's time never depends on which other tenants are active.
"""

import asyncio
import json
import math
import secrets
import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from sordino.metering.budget import Account, LedgerUnavailableError
from sordino.metering.ledger import account_policy
from sordino.metering.store import Scripts, redis_key

State = Literal["active", "suspended", "removed"]

_BATCH = 200
_TIMEOUT_S = 1.8


@dataclass(frozen=True, slots=True)
class AdapterEntry:
    name: str
    pool: str
    model: str  # the pool's, when it was added
    path: str
    digest: str = ""  # this and the rest come from its files
    rank: int = 0
    parameters: int = 0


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
        """It was made at run time, and has not been removed."""
        return self.template is not None and self.state != "removed"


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


@dataclass(frozen=True)
class Change:
    record: Mapping[str, Any]  # for the log
    tenant: str | None = None
    tenants: Mapping[str, TenantEntry] = field(default_factory=dict)
    keys: Mapping[str, KeyEntry] = field(default_factory=dict)
    depends_on_all: bool = False  # it was checked against a sum over every tenant
    grant: tuple[Account, Account | None, int] | None = None  # tenant, group, micro-bits
    forget_history: tuple[str, ...] | None = None  # in these pools


class Directory:
    def __init__(self, scripts: Scripts) -> None:
        self.tenants: dict[str, TenantEntry] = {}
        self.keys: dict[str, KeyEntry] = {}
        self.granted_microbits = 0
        # Tenants that have not been removed, counted by template and overrides.
        self.shapes: Counter[tuple[str, str]] = Counter()
        self.retiring: dict[str, tuple[tuple[str, float, float], ...]] = {}
        self.on_tenant_change: Callable[[str, TenantEntry, TenantEntry], None] = lambda *_: None
        self.read_at_s = -math.inf  # the copy has every change made before this
        self._scripts = scripts
        self.revision = 0
        self._reading = asyncio.Lock()
        self._reads_begun = self._last_whole_read = 0

    async def refresh(self) -> None:
        """Callers that come together share one read."""
        now = asyncio.get_running_loop().time
        begun_before = self._reads_begun
        try:
            async with asyncio.timeout(_TIMEOUT_S) as patience, self._reading:
                while self._last_whole_read <= begun_before:
                    self._reads_begun += 1
                    started_s, args = now(), {"after": self.revision, "batch": _BATCH}
                    changes = await self._scripts.run("changes", args)
                    for name, revision, value, adapters in changes:
                        self._apply(name, json.loads(value), adapters)
                        self.revision = revision
                    if len(changes) < _BATCH:
                        self.read_at_s, self._last_whole_read = started_s, self._reads_begun
                    patience.reschedule(now() + _TIMEOUT_S)
        except TimeoutError:
            raise LedgerUnavailableError("the directory did not answer") from None

    async def commit(self, decide: Callable[[], Change | None]) -> None:
        """`decide` works from the copy, and runs again if another writer got in between."""
        while True:
            await self.refresh()
            if (change := decide()) is None:
                return
            if await self._scripts.run("change", self._arguments(change)):
                await self.refresh()
                return

    async def has_records(self, tenant: str) -> bool:
        return bool(await self._scripts.run("has_records", {"tenant": redis_key("tenant", tenant)}))

    def _arguments(self, change: Change) -> dict[str, Any]:
        kinds: dict[str, Mapping[str, Any]] = {"tenant": change.tenants, "key": change.keys}
        tenant, group, microbits = change.grant or (None, None, 0)
        return {
            "id": secrets.token_hex(16),
            "read_revision": self.revision,
            "revision": self.revision if change.depends_on_all else None,
            "entries": {
                f"{kind}:{name}": _stored(entry)
                for kind, entries in kinds.items()
                for name, entry in entries.items()
            },
            "adapters": {f"tenant:{n}": _stored_adapters(e) for n, e in change.tenants.items()},
            "granted_to": ([account_policy("tenant", tenant)] if tenant else [])
            + ([account_policy("group", group)] if group else []),
            "granted_microbits": microbits,
            "tenant": redis_key("tenant", change.tenant) if change.tenant else None,
            "forget_history": change.forget_history is not None
            and ["", *(f"@{pool}" for pool in change.forget_history)],
            "record": json.dumps({"event": "admin", "tenant": change.tenant, **change.record}),
        }

    def _apply(self, entry_name: str, fields: dict[str, Any], adapters: str) -> None:
        kind, _, name = entry_name.partition(":")
        if kind == "key":
            self.keys[name] = KeyEntry(**fields)
        else:
            fields["retiring"] = tuple(map(tuple, fields["retiring"]))
            if adapters:
                own = json.loads(adapters).get(fields["generation"], ())
                fields["adapters"] = tuple(AdapterEntry(**each) for each in own)
            self._apply_tenant(name, TenantEntry(**fields))

    def _apply_tenant(self, name: str, new: TenantEntry) -> None:
        old, self.tenants[name] = self.tenants.get(name, TenantEntry()), new
        for entry, count in ((old, -1), (new, 1)):
            if entry.stands_on_template:
                self.shapes[shape := (entry.template or "", entry.overrides)] += count
                if not self.shapes[shape]:
                    del self.shapes[shape]
        self.granted_microbits += new.granted_microbits - old.granted_microbits
        if any(until_s > time.time() for *_, until_s in new.retiring):
            self.retiring[name] = new.retiring
        else:
            self.retiring.pop(name, None)
        self.on_tenant_change(name, old, new)


def _stored(entry: TenantEntry | KeyEntry) -> str:
    return json.dumps({name: value for name, value in asdict(entry).items() if name != "adapters"})


def _stored_adapters(entry: TenantEntry) -> str:
    """Apart, where version 0.1 never looks. It may have given the name to another meanwhile."""
    adapters = list(map(asdict, entry.adapters))
    return json.dumps({entry.generation: adapters}) if adapters else ""
