"""The ledger as its manual describes it, sharing no code or representation with the Lua.

It keeps exact balances that refill continuously, where the scripts keep integer debts.
"""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from fractions import Fraction
from functools import lru_cache

from sordino.metering.bound.budget import Admission, Amounts, Extension, Refusal

ROOM, REFUSAL = 1410, 12_000_000  # the prices of a budget group's answers
EARLY = 8_000_000  # what a hold grows by for an early look
EARLY_LOOKS = 64  # that a tenant's record of them covers
BUCKETS = {"queries": "queries", "tokens": "tokens", "microbits": "bits"}


@dataclass
class Bucket:
    size: int = 0
    per_second: Fraction = Fraction(0)
    balance: Fraction = Fraction(0)
    held: int = 0
    at: Fraction = Fraction(0)

    def refill(self, until):
        most = self.size - self.held
        if until > self.at:
            if self.balance < most:
                self.balance += self.per_second * (until - self.at)
            self.at = until
        self.balance = min(self.balance, most)

    def resize(self, size, per_s, now):
        if (size, Fraction(size) / per_s) != (self.size, self.per_second):
            if part := self.balance % 1:  # its time counts at the new rate, from the call's own on
                self.at = max(now, self.at - part / self.per_second)
            self.balance = math.floor(self.balance) + size - self.size
            self.size, self.per_second = size, Fraction(size) / per_s
            return True
        return False

    def wait(self, amount, now):
        if amount == 0 or amount <= self.balance:
            return 0
        if amount > self.size:
            return math.inf
        return self.at - now + (amount - self.balance) / self.per_second


@dataclass
class TierBooks:
    prompt_clock: Fraction = Fraction(0)
    cold_clock: Fraction = Fraction(0)


@dataclass
class PoolBooks:
    tiers: dict = field(default_factory=lambda: defaultdict(TierBooks))
    history: dict = field(default_factory=dict)
    early_looks: int = 1
    miss_ppm: int = 250_000

    def miss_chance(self):
        least = math.ceil(10**6 / 2 ** (EARLY / 10**6))
        return min(max(self.miss_ppm, least), 10**6 - least) / 10**6


@dataclass
class Books:
    buckets: dict = field(default_factory=lambda: {name: Bucket() for name in BUCKETS})
    pools: dict = field(default_factory=lambda: defaultdict(PoolBooks))
    group_refusals: dict = field(default_factory=dict)  # by tier: until when it stands, and itself

    def copied_buckets(self):
        return {name: Bucket(**vars(bucket)) for name, bucket in self.buckets.items()}


@dataclass
class OpenHold:
    owners: list
    amounts: dict
    lease: int
    ends: Fraction
    admission: Admission
    prices_group: bool
    hoped_s: Fraction
    tier: str
    books: PoolBooks
    group_refused: bool = False
    group_refused_tokens: bool = False


def work_us(work, cached):
    places = range(work.public_tokens + cached, work.public_tokens + work.tokens)
    return sum(work.token_us + work.pair_us * (place + 0.5) for place in places)


@lru_cache(maxsize=10_000)  # the runs of one search meet the same times again and again
def times(clock_us, as_of_s):
    """Return the time by which leases go, and the time by which buckets go."""
    real = Fraction(clock_us, 10**6)
    asked = real if as_of_s is None else Fraction(round(Fraction(as_of_s) * 10**6), 10**6)
    return real, max(real - 10, min(asked, real))


def by_bucket(amounts):
    return {name: getattr(amounts, name) for name in BUCKETS}


def refusal(resource, by_group, wait):
    if wait == math.inf:
        return Refusal(resource, by_group, None)
    return Refusal(resource, by_group, 60 if by_group else float(wait))


class LedgerModel:
    def __init__(self, clock):
        self.holds = {}
        self.closed = set()
        self.charged = defaultdict(Counter)
        self.tallies = defaultdict(Counter)
        self._books = defaultdict(Books)
        self._clock, self._unwritten = clock, {}
        self._now = self._real = Fraction(0)

    async def admit(self, claim):
        if hold := self._open(claim.request_id, claim.as_of_s):
            return hold.admission
        if claim.request_id in self.closed:
            return None
        accounts = {("tenant", claim.tenant.name): claim.tenant}
        if claim.group:
            accounts["group", claim.group.name] = claim.group
        for owner, account in accounts.items():
            self._refill(owner)
            for name, size in by_bucket(account.limits).items():
                if self._books[owner].buckets[name].resize(size, int(account.per_s), self._now):
                    self._unwritten.pop(owner, None)
        amounts, work = by_bucket(claim.hold), claim.prompt
        everywhere, tier = self._books["tenant", claim.tenant.name], claim.tier
        books, standing = everywhere.pools[claim.pool], everywhere.group_refusals
        own = books.tiers[tier]
        delay = max(0, own.prompt_clock - self._now - Fraction(work.burst_s)) if work else 0
        is_priced, me = bool(claim.group and claim.prices_group), ("tenant", claim.tenant.name)
        needs = amounts | {"microbits": self._own_need(amounts["microbits"], is_priced)}
        if refused := self._shortage(me, claim.tenant, needs, claim):
            return refused
        if work and work.enforced and delay > work.max_wait_s:
            return refusal("prompt_clock", False, delay - Fraction(work.max_wait_s))
        cached, known = self._history(books, work) if work else (0, 0)
        hoped = known if work and self._looks_early(claim, needs, cached, known) else 0
        amounts["microbits"] += EARLY * bool(hoped)
        if is_priced:
            for name, size in by_bucket(claim.group.limits).items():
                if amounts[name] > size:
                    return refusal(BUCKETS[name], True, math.inf)
            if tier in standing and self._now < standing[tier][0]:
                return standing[tier][1]
        refused = claim.group and self._shortage(
            ("group", claim.group.name), claim.group, amounts, claim
        )
        if is_priced:
            self._pay_for_look(me, refused)
            if refused:
                standing[tier] = self._now + 60, refused
        if refused:
            return refused
        miss_delay = hoped_s = 0
        if work and delay <= work.max_wait_s:
            cold_s, warm_s = (
                Fraction(math.ceil(work_us(work, each) / work.lanes), 10**6)
                for each in (cached, max(cached, hoped))
            )
            if hoped:
                turn = max(own.cold_clock, own.prompt_clock, self._now)
                cold_delay = min(turn - self._now - Fraction(work.burst_s), work.max_wait_s)
                miss_delay, hoped_s = max(0, cold_delay - delay), cold_s - warm_s
                own.cold_clock = turn + cold_s
            own.prompt_clock = max(own.prompt_clock, self._now) + warm_s
        miss_chance = books.miss_chance() if hoped else 0
        admission = Admission(float(delay), cached, hoped, miss_chance, float(miss_delay))
        for owner in accounts:
            for name, amount in amounts.items():
                self._move_to_hold(owner, name, amount)
        lease = int(claim.lease_s)
        terms = self._real + lease, admission, is_priced, hoped_s, tier, books
        self.holds[claim.request_id] = OpenHold(list(accounts), amounts, lease, *terms)
        return admission

    async def extend(self, request_id, wanted, as_of_s=None):
        if not (hold := self._open(request_id, as_of_s)):
            return None
        hold.ends = self._real + hold.lease
        me, *group = hold.owners
        own = self._books[me].buckets
        bits = max(0, wanted.microbits - hold.amounts["microbits"])
        tokens = min(wanted.tokens - hold.amounts["tokens"], math.floor(own["tokens"].balance))
        tokens = 0 if hold.group_refused_tokens else max(0, tokens)
        is_look = hold.prices_group and bits + tokens > 0
        if wait := own["microbits"].wait(self._own_need(bits, is_look), self._now):
            return Extension(Amounts(**hold.amounts), refusal("bits", False, wait))
        if is_look and hold.group_refused:
            return Extension(Amounts(**hold.amounts), refusal("bits", True, 1))
        lack, wait = self._groups_lack(group[0], bits, tokens) if group else (None, 0)
        if is_look:
            self._pay_for_look(me, lack)
            hold.group_refused = lack == "microbits"
            hold.group_refused_tokens |= lack == "tokens"
        if lack == "microbits":
            return Extension(Amounts(**hold.amounts), refusal("bits", True, 1 if is_look else wait))
        for name, amount in {"microbits": bits, "tokens": 0 if lack else tokens}.items():
            for owner in hold.owners:
                self._move_to_hold(owner, name, amount)
            hold.amounts[name] += amount
        return Extension(Amounts(**hold.amounts))

    def _groups_lack(self, owner, bits, tokens):
        for name, amount in {"microbits": bits, "tokens": tokens}.items():
            if wait := self._books[owner].buckets[name].wait(amount, self._now):
                return name, wait
        return None, 0

    async def settle(self, settlement):
        if hold := self._open(settlement.request_id, settlement.as_of_s):
            self._close(settlement.request_id, by_bucket(settlement.used))
            books = hold.books
            if history := settlement.history:
                for depth, digest in enumerate(history.block_digests, 1):
                    expires = self._now + int(history.lifetime_s) - Fraction(depth, 10**6)
                    books.history[digest] = expires
                newest = sorted(books.history.items(), key=lambda item: item[::-1], reverse=True)
                books.history = dict(newest[: history.max_blocks])
            if settlement.was_early is not None:
                books.early_looks = min(books.early_looks + 1, EARLY_LOOKS)
                books.tiers[hold.tier].cold_clock -= hold.hoped_s * settlement.was_early
                outcome = 0 if settlement.was_early else 10**6
                books.miss_ppm += (outcome - books.miss_ppm) // books.early_looks
            if settlement.tally:
                self.tallies[settlement.tally.name].update(settlement.tally.counts)
            bits = self._books[hold.owners[0]].buckets["microbits"]
            return max(0, math.floor(bits.balance) + bits.held)
        self.closed.add(settlement.request_id)
        return None

    async def expire(self):
        for request_id in list(self.holds):
            self._open(request_id)

    async def remaining(self, tenant, as_of_s=None):
        self._advance(as_of_s)
        buckets = self._books["tenant", tenant.name].copied_buckets()
        for bucket in buckets.values():
            bucket.refill(self._now)
        return Amounts(
            *(
                max(0, math.floor(buckets[name].balance) + size - buckets[name].size)
                for name, size in by_bucket(tenant.limits).items()
            )
        )

    def _own_need(self, microbits, is_look):
        return max(microbits + ROOM, REFUSAL) if is_look else microbits

    def _pay_for_look(self, owner, refused):
        self._unwritten.pop(owner, None)
        price = REFUSAL if refused else ROOM
        self._books[owner].buckets["microbits"].balance -= price
        self.charged[owner].update(microbits=price)

    def _advance(self, as_of_s=None):
        for owner, buckets in self._unwritten.items():
            self._books[owner].buckets = buckets
        self._unwritten = {}
        self._real, self._now = times(round(self._clock() * 10**6), as_of_s)

    def _refill(self, owner):
        """It lasts only if the call goes on to change that account."""
        self._unwritten.setdefault(owner, self._books[owner].copied_buckets())
        for bucket in self._books[owner].buckets.values():
            bucket.refill(self._now)

    def _open(self, request_id, as_of_s=None):
        self._advance(as_of_s)
        for owner in self.holds[request_id].owners if request_id in self.holds else ():
            self._refill(owner)
        if (hold := self.holds.get(request_id)) and hold.ends <= self._real:
            self._close(request_id, hold.amounts)
        return self.holds.get(request_id)

    def _close(self, request_id, used):
        hold = self.holds.pop(request_id)
        self.closed.add(request_id)
        for owner in hold.owners:
            self.charged[owner].update(used)
            for name, amount in hold.amounts.items():
                self._move_to_hold(owner, name, -amount)
                self._books[owner].buckets[name].balance -= used[name]

    def _move_to_hold(self, owner, name, amount):
        self._unwritten.pop(owner, None)
        self._books[owner].buckets[name].balance -= amount
        self._books[owner].buckets[name].held += amount

    def _running(self, owner, tier):
        return sum(owner in hold.owners and hold.tier == tier for hold in self.holds.values())

    def _shortage(self, owner, account, amounts, claim):
        size, need = account.limits.microbits, amounts["microbits"]
        spared = (account.slots - self._running(owner, "default")) * claim.spared_microbits
        amounts = amounts | {"microbits": need + max(0, min(spared, size // 2, size - need))}
        waits = {
            n: self._books[owner].buckets[n].wait(amount, self._now)
            for n, amount in amounts.items()
        }
        worst = max(waits, key=waits.get)
        if waits[worst]:
            bucket, is_own = self._books[owner].buckets[worst], owner[0] == "tenant"
            is_held = waits[worst] < math.inf and amounts[worst] <= bucket.balance + bucket.held
            if claim.tier == "flex" and is_own and worst != "microbits" and is_held:
                return refusal("slots", False, 1)
            return refusal(BUCKETS[worst], owner[0] == "group", waits[worst])
        if self._running(owner, claim.tier) >= account.slots:
            return refusal("slots", owner[0] == "group", 1)
        return None

    def _history(self, books, work):
        newest = sorted(books.history, key=lambda each: (books.history[each], each), reverse=True)
        known = [books.history.get(digest, 0) > self._now for digest in work.block_digests]
        guaranteed = set(newest[: work.guaranteed_blocks])
        backed = [k and d in guaranteed for k, d in zip(known, work.block_digests, strict=True)]
        return ([*each, False].index(False) * work.block_tokens for each in (backed, known))

    def _looks_early(self, claim, needs, cached, known):
        work, bits = claim.prompt, self._books["tenant", claim.tenant.name].buckets["microbits"]
        me, need = ("tenant", claim.tenant.name), needs["microbits"]
        free = claim.tenant.slots - self._running(me, claim.tier) - 1
        kept = max((work.choices - 1) * need, min(free * need, bits.size / 2))
        return (
            0 < work.early_saving_s * 10**6 <= work_us(work, cached) - work_us(work, known)
            and need + EARLY + kept <= math.floor(bits.balance)
            and 2 * (math.floor(bits.balance) + bits.held) >= bits.size
            and not (claim.group and claim.hold.microbits + EARLY > claim.group.limits.microbits)
        )
