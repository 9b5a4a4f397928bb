"""The directory's entries that a process follows, each for as long as somebody holds its cell.

Whether an entry is here tells of whoever else holds it. So it must never decide whether a caller
reads Redis: each caller goes by the cells that it holds itself.
"""

from collections.abc import Callable
from weakref import WeakValueDictionary

from sordino.metering.directory.entries import KeyEntry, Row, TenantEntry


class Cell:
    __slots__ = ("__weakref__", "key", "revision", "tenant")

    def __init__(self) -> None:
        self.revision = -1  # until it has been read
        self.tenant: TenantEntry | None = None
        self.key: KeyEntry | None = None


class NotFollowedError(LookupError):
    """An entry was never read. It must not pass for an absent one: it may be a revocation."""


class WorkingSet:
    def __init__(self) -> None:
        self.on_tenant_change: Callable[[str, TenantEntry, TenantEntry], None] = lambda *_: None
        self._cells: WeakValueDictionary[str, Cell] = WeakValueDictionary()
        self.newest: tuple[int, str] | None = None  # revision and name. A failover loses it first

    def __len__(self) -> int:
        return len(self._cells)

    def names(self) -> list[str]:
        return list(self._cells)

    def tenant(self, name: str) -> TenantEntry | None:
        return self._read(f"tenant:{name}").tenant

    def key(self, key_id: str) -> KeyEntry | None:
        return self._read(f"key:{key_id}").key

    def cell(self, row_name: str) -> Cell:
        return self._cells.setdefault(row_name, Cell())

    def apply(self, row: Row) -> None:
        """Take a row if it is newer. A read and the feed of changes may overtake each other."""
        if (cell := self._cells.get(row.name)) and row.revision > cell.revision:
            self._set(cell, row)

    def take_back(self, row: Row) -> None:
        """Forget what Redis has lost, or it could be neither counted nor revoked. A ban stays."""
        if cell := self._cells.get(row.name):
            is_ban = (cell.key and cell.key.revoked) or (
                cell.tenant and cell.tenant.state != "active"
            )
            if row.revision >= cell.revision or not is_ban:
                self._set(cell, row)

    def _set(self, cell: Cell, row: Row) -> None:
        self.newest = max(self.newest or (0, ""), (row.revision, row.name))
        kind, _, name = row.name.partition(":")
        was_read, cell.revision = cell.revision >= 0, row.revision
        if kind == "key":
            cell.key = row.key()
            return
        old, cell.tenant = cell.tenant, row.tenant()
        if was_read and cell.tenant != old:
            self.on_tenant_change(name, old or TenantEntry(), cell.tenant or TenantEntry())

    def _read(self, row_name: str) -> Cell:
        if (cell := self._cells.get(row_name)) is None or cell.revision < 0:
            raise NotFollowedError
        return cell
