"""Decides which adapters a replica holds, and who waits. Times are arguments.

A slot in use is never taken. So a party may hold only a share, and once a request has waited a
while, the slots that it waits for take no new requests until one has drained.
"""

from dataclasses import dataclass, field, replace

# An adapter that is idle this long is unloaded, so that a removed one does not stay for ever.
IDLE_S = 600

_HELD_FOR_FREE = 4  # a party may hold this many slots for each that is left
_PATIENCE_S = 0.5


@dataclass(frozen=True, eq=False)
class Claim:
    """One request's claim on a slot for its adapter."""

    adapter: str
    party: str
    is_flex: bool
    came_s: float


@dataclass(eq=False)
class _Slot:
    users: set[Claim] = field(default_factory=set)
    idle_since_s: float = 0


class AdapterSlots:
    """A replica's slots for adapters, and the requests that wait for one."""

    def __init__(self, size: int) -> None:
        self.waiting: dict[Claim, None] = {}  # oldest first
        self._size, self._slots = size, dict[str, _Slot]()

    @property
    def held(self) -> set[str]:
        return set(self._slots)

    def deal(self, now_s: float) -> list[Claim]:
        """Give slots to the waiting claims that can have one, and return those claims.

        Idle adapters that had to make room are no longer `held`.
        """
        seated, closed = [], set[str]()
        for claim in sorted(self.waiting, key=lambda each: each.is_flex):
            if claim.adapter in closed:
                continue
            if blockers := self._blockers(claim):
                if now_s - claim.came_s > _PATIENCE_S:
                    closed |= blockers
                continue
            if claim.adapter not in self._slots and len(self._slots) == self._size:
                idle = (name for name, slot in self._slots.items() if not slot.users)
                del self._slots[min(idle, key=lambda name: self._slots[name].idle_since_s)]
            self._slots.setdefault(claim.adapter, _Slot()).users.add(claim)
            del self.waiting[claim]
            seated.append(claim)
        return seated

    def share(self, seated: Claim) -> Claim:
        """Add another claim on this claim's slot. The new one may outlast it."""
        self._slots[seated.adapter].users.add(twin := replace(seated))
        return twin

    def leave(self, claim: Claim, now_s: float) -> None:
        """End a claim, whether it waits or has its slot."""
        if claim in self.waiting:
            del self.waiting[claim]
        else:
            (slot := self._slots[claim.adapter]).users.remove(claim)
            slot.idle_since_s = now_s

    def drop_idle(self, since_s: float) -> None:
        """Empty the slots that nobody has used since that time."""
        kept = ((n, s) for n, s in self._slots.items() if s.users or s.idle_since_s > since_s)
        self._slots = dict(kept)

    def _blockers(self, claim: Claim) -> set[str]:
        """Return the adapters of which one must fall idle before this claim gets a slot."""
        busy = {name: slot.users for name, slot in self._slots.items() if slot.users}
        flex = {name for name, users in busy.items() if any(each.is_flex for each in users)}
        if claim.is_flex and claim.adapter not in flex and 2 * len(flex) >= self._size:
            return flex
        if claim.adapter in busy:
            return set()
        own = {name for name, users in busy.items() if next(iter(users)).party == claim.party}
        is_within_share = len(own) < _HELD_FOR_FREE * (self._size - len(busy))
        return set() if is_within_share else own or set(busy)
