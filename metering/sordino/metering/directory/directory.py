"""Tenants, keys and grants made at run time. Redis holds them, and no reader loads them all."""

import asyncio
import hashlib
import json
import math
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

from sordino.metering.bound.budget import Account, LedgerUnavailableError
from sordino.metering.bound.ledger import account_args
from sordino.metering.directory.entries import (
    KeyEntry,
    Row,
    TenantEntry,
    row_names,
    stored,
    stored_adapters,
)
from sordino.metering.directory.totals import Room, Totals
from sordino.metering.directory.working_set import Cell, WorkingSet
from sordino.metering.names import former_name, holder_of
from sordino.metering.replication import wait_for_replicas
from sordino.metering.store import KEY_PREFIX, Scripts, redis_key, unavailable_on_error

PAGE = 100  # names at a time, so that neither Redis nor the gate's loop is held up

_TIMEOUT_S = 1.8
_ROSTER = f"{KEY_PREFIX}directory:roster"
_ONLY_GIVING = ("tenant_add", "tenant_resume", "grant", "key_create", "adapter_add")


@dataclass(frozen=True)
class Change:
    record: Mapping[str, Any]  # for the log
    tenant: str | None = None
    tenants: Mapping[str, TenantEntry] = field(default_factory=dict)
    keys: Mapping[str, KeyEntry] = field(default_factory=dict)
    added_bits: Mapping[str, float] = field(default_factory=dict)  # to each pool's sum
    rooms: Sequence[Room] = ()  # under the ceilings that it was checked against
    grant: tuple[Account, Account | None, int] | None = None  # tenant, group, micro-bits
    forget_history: tuple[str, ...] | None = None  # in these pools
    generation: str | None = None  # of the holder that its record is for, if not the latest
    former_name: str | None = None  # of the last holder, if the change gives its name to another
    left_template: str | None = None
    is_on_roster: bool | None = None  # from now on, if it is the config that makes the change

    def succeeding(self, last: TenantEntry, pools: Iterable[str]) -> Self:
        """Make it a change of hands. The last holder keeps its entry, under its former name.

        The history goes again, since a request of the last holder's may have ended after it left.
        """
        former = former_name(self.tenant or "", holder_of(last.generation))
        kept = replace(last, state="removed", retiring=(), adapters=())
        tenants = {**self.tenants, former: kept}
        return replace(self, tenants=tenants, former_name=former, forget_history=tuple(pools))

    @property
    def must_be_replicated(self) -> bool:
        """Whether it may take rights away, and would not be made again after a failover.

        The config's own changes are made again.
        """
        return self.record["action"] not in _ONLY_GIVING and self.is_on_roster is None


class Directory:
    def __init__(self, scripts: Scripts) -> None:
        self.followed = WorkingSet()
        # Any tenant that was removed or moved, followed or not, with the template that it left.
        self.on_departure: Callable[[str, str], None] = lambda *_: None
        self.granted_microbits = 0
        # Of the service keys and cache groups that came after the first config, as `KIND:NAME`.
        self.generations: dict[str, str] = {}
        self.losses = 0  # how often a failover has been seen to lose changes
        self.read_at_s = -math.inf  # what is followed has every change made before this
        self.revision: int | None = None
        self._scripts = scripts
        self._reading = asyncio.Lock()
        self._in_doubt: list[str] = []  # since a failover
        self._reads_begun = self._last_whole_read = 0

    async def refresh(self) -> None:
        """Bring what is followed up to date, after any migration. Callers share one read."""
        now = asyncio.get_running_loop().time
        begun_before = self._reads_begun
        try:
            async with asyncio.timeout(_TIMEOUT_S) as patience, self._reading:
                while self._last_whole_read <= begun_before:
                    self._reads_begun += 1
                    started_s = now()
                    if await self._read_changes():
                        self.read_at_s, self._last_whole_read = started_s, self._reads_begun
                    patience.reschedule(now() + _TIMEOUT_S)
        except TimeoutError:
            raise LedgerUnavailableError("the directory did not answer") from None

    async def follow(self, names: Sequence[str]) -> dict[str, Cell]:
        """Read these rows, even those that others follow. They stay fresh while they are held."""
        if self.revision is None:
            await self.refresh()
        cells = {name: self.followed.cell(name) for name in names}  # first, to miss no change
        for row in await self._rows(names):
            self.followed.apply(row)
        return cells

    async def tenants(self, names: Iterable[str]) -> dict[str, TenantEntry]:
        """Read the entries of these tenants now, leaving out those that have none."""
        # Lua cannot read half of a surrogate pair, and no tenant's name has one.
        whole = (name for name in names if name == name.encode(errors="replace").decode())
        rows = await self._rows(row_names(tenants=whole))
        return {row.name.partition(":")[2]: entry for row in rows if (entry := row.tenant())}

    async def tenant(self, name: str) -> TenantEntry | None:
        return (await self.tenants([name])).get(name)

    async def keys(self, ids: Iterable[str]) -> dict[str, KeyEntry]:
        rows = await self._rows(row_names(keys=ids))
        return {row.name.partition(":")[2]: entry for row in rows if (entry := row.key())}

    async def names_after(self, after: str) -> list[str]:
        """Return a page of the tenants that stand on a template."""
        return await self._page("names", after)

    async def key_ids_after(self, tenant: str, after: str) -> list[str]:
        """Return a page of one tenant's key ids, or of everyone's if `tenant` is empty."""
        return await self._page("tenant-keys" if tenant else "keys", after, tenant)

    async def aliases_after(self, name: str, after: str) -> list[str]:
        """Return a page of the names that look like this one's aliases, removed ones too."""
        return await self._page("aliases", after, name)

    async def totals(self, without: Iterable[str]) -> Totals:
        """Return the sums over all tenants, and never a partial one.

        The tenants in `without` count only with the budgets that they gave up.
        """
        args = {"without": list(without)}
        while True:
            if reply := await self._scripts.run("totals", args):
                return Totals.of(reply)
            await self._index_one_batch()

    async def build_indexes(self) -> AsyncIterator[tuple[int, int]]:
        """Migrate the entries that were stored without indexes. It is safe to stop anywhere.

        After each batch, yield how many entries the indexes cover, and how many there are.
        """
        left = 1
        while left:
            left, total = await self._index_one_batch()
            yield total - left, total

    async def commit(self, decide: Callable[[], Awaitable[Change | None]]) -> None:
        """Make a change, and return once no failover could give back rights that it takes.

        `decide` reads what it needs, and runs again if another writer has undone its grounds.
        """
        while True:
            await self.refresh()
            read_revision, change = self.revision, await decide()
            change_id = secrets.token_hex(16)
            if not change or await self._run_change(change, change_id, read_revision):
                break
        await self.refresh()
        if change and change.must_be_replicated:
            await self.wait_for_replicas(change_id)

    async def wait_for_replicas(self, change_id: str | None = None) -> None:
        await wait_for_replicas(self._scripts.redis, change_id)

    async def update_roster(
        self, members: Mapping[str, str], tenants: Iterable[str], is_whole: bool, cluster: str
    ) -> list[tuple[str, str]]:
        """Run lua/roster.lua. Return each tenant that needs a change first, after its kind."""
        args = {
            "members": members,
            "tenant_keys": {name: redis_key("tenant", name) for name in tenants},
            "is_whole": is_whole,
            "adoption": redis_key("directory:adopted", cluster) if cluster else None,
            "digest": hashlib.sha256(json.dumps(members, sort_keys=True).encode()).hexdigest(),
        }
        return [(kind, name) for kind, name in await self._scripts.run("roster", args)]

    async def has_roster(self) -> bool:
        return await self.is_on_roster("")

    async def is_on_roster(self, member: str) -> bool:
        with unavailable_on_error():
            return bool(await self._scripts.redis.hexists(_ROSTER, member))

    async def has_records(self, tenant: str) -> bool:
        return bool(await self._scripts.run("has_records", {"tenant": redis_key("tenant", tenant)}))

    async def _index_one_batch(self) -> tuple[int, int]:
        """Migrate some entries that have no indexes. Return how many are left, and of how many."""
        left, total = await self._scripts.run("index", {})
        return left, total

    async def _run_change(self, change: Change, change_id: str, read_revision: int | None) -> bool:
        grounds = {"id": change_id, "read_revision": read_revision}
        return bool(await self._scripts.run("change", _arguments(change) | grounds))

    async def _read_changes(self) -> bool:
        """Read the next batch of changes. Return whether it was the last."""
        if self._in_doubt:
            for each in await self._rows(self._in_doubt[-PAGE:]):
                self.followed.take_back(each)
            del self._in_doubt[-PAGE:]
            return False
        args = {"after": self.revision, "newest": self.followed.newest}
        reply = await self._scripts.run("changes", args)
        if not reply:
            await self._index_one_batch()
            return False
        reached, is_whole, self.granted_microbits, rows, departures, has_lost, *flat = reply
        self.generations = dict(zip(flat[::2], flat[1::2], strict=True))
        if has_lost:
            self.losses += 1
            self._in_doubt, self.followed.newest = self.followed.names(), None
        for row in rows:
            self.followed.apply(Row._make(row))
        for name, template, _ in map(json.loads, departures):
            self.on_departure(name, template)
        self.revision = reached
        return bool(is_whole) and not has_lost

    async def _rows(self, names: Sequence[str]) -> list[Row]:
        rows: list[Row] = []
        for start in range(0, len(names), PAGE):
            reply = await self._scripts.run("entries", {"names": names[start : start + PAGE]})
            rows += map(Row._make, reply)
        return rows

    async def _page(self, index: str, after: str, owner: str = "") -> list[str]:
        """Return a page of a sorted index. One that is by owner holds `OWNER\\0NAME`."""
        prefix, to = (f"{owner}\0", f"({owner}\1") if owner else ("", "+")
        args = {"index": index, "from": f"({prefix}{after}", "to": to, "most": PAGE}
        return [each.removeprefix(prefix) for each in await self._scripts.run("page", args)]


def _arguments(change: Change) -> dict[str, Any]:
    entries: list[TenantEntry | KeyEntry] = [*change.tenants.values(), *change.keys.values()]
    names = row_names(change.tenants, change.keys)
    tenant, group, microbits = change.grant or (None, None, 0)
    return {
        "rooms": list(map(asdict, change.rooms)),
        "added_bits": {pool: math.ceil(bits) for pool, bits in change.added_bits.items()},
        "entries": dict(zip(names, map(stored, entries), strict=True)),
        "adapters": {f"tenant:{n}": stored_adapters(e) for n, e in change.tenants.items()},
        "granted_to": ([account_args(redis_key("tenant", tenant.name), tenant)] if tenant else [])
        + ([account_args(redis_key("group", group.name), group)] if group else []),
        "granted_microbits": microbits,
        "tenant": redis_key("tenant", change.tenant) if change.tenant else None,
        "name": change.tenant,
        "generation": change.generation,
        "former_name": change.former_name,
        "left_template": change.left_template,
        "is_on_roster": change.is_on_roster,
        "forget_history": change.forget_history is not None
        and ["", *(f"@{pool}" for pool in change.forget_history)],
        "record": json.dumps({"event": "admin", "tenant": change.tenant, **change.record}),
    }
