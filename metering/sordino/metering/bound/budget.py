"""What a tenant may spend, and the values that the ledger takes and returns."""

from dataclasses import dataclass, field
from typing import Literal, Protocol

# Lua's numbers are doubles, so amounts stay well inside their exact integers.
NO_LIMIT = 2**52

Resource = Literal["queries", "tokens", "bits", "slots", "prompt_clock"]


class LedgerUnavailableError(Exception):
    """The ledger did not answer. The call may or may not have taken effect."""


@dataclass(frozen=True)
class Amounts:
    queries: int = 0
    tokens: int = 0
    microbits: int = 0


@dataclass(frozen=True)
class Account:
    """A tenant's or a budget group's buckets. Each refills by its limit every `per_s`."""

    name: str
    limits: Amounts
    per_s: float
    slots: int = NO_LIMIT  # for each tier


@dataclass(frozen=True, kw_only=True)
class PromptWork:
    """A paced request's claim on its tenant's prompt clock."""

    tokens: int
    token_us: int
    lanes: float  # the speed of the clock
    max_wait_s: float
    block_tokens: int
    block_digests: tuple[str, ...] = field(default=(), repr=False)
    enforced: bool = True  # a shadow pool only notes that it would have refused
    lane_streams: int = 0  # what a busy lane adds to the tenant's load
    pair_us: float = 0
    public_tokens: int = 0  # before `tokens`
    burst_s: float = 0
    guaranteed_blocks: int = NO_LIMIT  # the newest in the history. The rest can only be hoped for
    early_saving_s: float = 0  # the least that is worth an early look. 0: none is taken
    choices: int = 1  # of the same request, each with a claim like this


@dataclass(frozen=True)
class Claim:
    request_id: str
    tenant: Account
    group: Account | None
    hold: Amounts
    lease_s: float
    prompt: PromptWork | None = None
    facts: str = "{}"  # JSON for the log, kept with the hold in case it expires
    trace: str = ""  # a W3C traceparent
    prices_group: bool = False  # each answer of the group's is a look, charged to the tenant
    as_of_s: float | None = None
    tier: str = "default"  # each has its own slots and prompt clock
    pool: str = ""  # if the tenant has several. Each has its own prompt clocks and history
    spared_microbits: int = 0  # for each free slot of the default tier, up to half a bucket
    usage_key: tuple[str, ...] | None = None  # under which it is billed


@dataclass(frozen=True)
class Admission:
    delay_s: float = 0.0  # how far the tenant's prompt clock was ahead
    expected_cached_tokens: int = 0
    unguaranteed_cached_tokens: int = 0  # with those no guarantee backs, if it has an early look
    miss_chance: float = 0.0  # that sets the early look's prices
    miss_delay_s: float = 0.0  # added after a miss, in case the tenant's other hopes fail too
    load: int = field(default=1, compare=False)  # the tenant's recent peak, in streams
    remaining: Amounts = field(default=Amounts(), compare=False)  # the tenant's, net of this hold


@dataclass(frozen=True)
class Refusal:
    resource: Resource
    by_group: bool
    retry_after_s: float | None  # None: larger than the whole bucket, so waiting cannot help


@dataclass(frozen=True)
class Extension:
    held: Amounts  # now. It has fewer tokens than were asked for if the budget has no more
    refusal: Refusal | None = None  # why it has fewer bits. The lease is renewed anyway


@dataclass(frozen=True)
class History:
    """Prefix blocks that a tenant may expect to find cached from now on."""

    block_digests: tuple[str, ...] = field(repr=False)
    max_blocks: int
    lifetime_s: float


@dataclass(frozen=True)
class Tally:
    """Counters for the operator, added in the same step as a charge so that they count once."""

    name: str
    counts: dict[str, int]


@dataclass(frozen=True)
class Settlement:
    request_id: str
    used: Amounts
    history: History | None = None
    tally: Tally | None = None
    outcome: str = '{"event": "abandoned"}'  # JSON for the log
    causes: dict[str, int] = field(default_factory=dict)  # of the micro-bits used
    trace: str = ""
    was_early: bool | None = None  # the outcome of its early look
    as_of_s: float | None = None
    billed: tuple[int, ...] | None = None  # its counts for the bill, as its client was told


class Transitions(Protocol):
    """The ledger's transitions. Each is atomic and safe to repeat.

    Calls take effect in the order in which they began. With `as_of_s`, on the ledger's clock, one
    finds the buckets, the prompt clock and the history as they were then, however long it took.
    """

    async def admit(self, claim: Claim) -> Admission | Refusal:
        """Hold all that is claimed, or nothing."""

    async def extend(
        self, request_id: str, wanted: Amounts, as_of_s: float | None = None
    ) -> Extension | None:
        """Raise a hold to absolute totals, and renew its lease. Return None if it is closed."""

    async def settle(self, settlement: Settlement) -> int | None:
        """Close a hold. Return the tenant's unspent micro-bits, or None if it was closed."""

    async def remaining(self, tenant: Account, as_of_s: float | None = None) -> Amounts: ...

    async def ping(self) -> float:
        """Return the time on the ledger's clock."""
