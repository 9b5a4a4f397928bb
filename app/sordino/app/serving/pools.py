"""The pools as one ingress serves them: each one's policy, mode and clock."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, Protocol

from sordino.app.admission.modes import Mode, PoolModes
from sordino.app.inputs.embedding_inputs import EncodedInputs
from sordino.app.inputs.structured_output import StructuredOutput
from sordino.app.protocol.request import EmbedRequest, Request
from sordino.app.release.padding import Padding
from sordino.app.tenancy.policy import PoolAccess, PoolPolicy, TenantPolicy
from sordino.metering.bound.clock import FrontClock, Lateness, SleepUntil
from sordino.metering.bound.levels import LevelHistory
from sordino.replicas.model.text import Vocabulary
from sordino.replicas.protocol.outputs import Outputs
from sordino.replicas.protocol.request import EngineRequest


class Replicas(Protocol):
    def generate(self, request: EngineRequest) -> Outputs: ...


class Encoder(Protocol):
    longest_token_bytes: int
    vocabulary: Vocabulary

    async def encode(self, request: Request, party: str, context_tokens: int) -> list[int]: ...

    async def encode_inputs(
        self, request: EmbedRequest, party: str, most_tokens: int
    ) -> EncodedInputs: ...

    async def structure(
        self, request: Request, prompt: Sequence[int], party: str, takes_grammars: bool
    ) -> StructuredOutput: ...

    def with_template(self, renderer: Any, end_ids: Collection[int]) -> "Encoder": ...


class ServedPools:
    def __init__(
        self, sleep_until: SleepUntil, count_late: Callable[[str, Lateness], None]
    ) -> None:
        self.levels: defaultdict[str, LevelHistory] = defaultdict(LevelHistory)  # by pool
        # By deployment. A new config adds to these, and replaces `policies`.
        self.encoders: dict[str, Encoder] = {}
        self.replicas: dict[str, Replicas] = {}
        self.gone: set[str] = set()  # deployments that a config not yet in force has removed
        self._sleep_until, self._count_late = sleep_until, count_late
        self.policies = {}

    @property
    def policies(self) -> Mapping[str, PoolPolicy]:
        return self._policies

    @policies.setter
    def policies(self, policies: Mapping[str, PoolPolicy]) -> None:
        terms = {name: (p.config.front_s, p.config.dither_ms) for name, p in policies.items()}
        self._policies = policies
        self._modes = {name: PoolModes(each, self.levels[name]) for name, each in policies.items()}
        self.clocks = {name: self._clock(name, *terms[name]) for name in policies}
        self._open_clocks = {name: self._clock(name, 0, terms[name][1]) for name in policies}
        self.strangers_clock = self._clock("", *max(terms.values(), default=(0, 0)))

    def mode_of(self, tenant: TenantPolicy) -> Mode:
        """Return the tenant's mode in the pool that it is asking for."""
        return self._modes[tenant.pool].of(tenant)

    def clock_at(self, seat: PoolAccess) -> FrontClock:
        """Return a tenant's clock in one pool. It has no delay if the tenant skips the pace."""
        is_open = seat.skips_pace and not seat.hides_times
        return (self._open_clocks if is_open else self.clocks)[seat.pool]

    def slowest_clock(self, tenant: TenantPolicy) -> FrontClock:
        """Return the clock for an answer about none of its pools, or before its `model` is read."""
        clocks = map(self.clock_at, tenant.seats)
        return max(clocks, key=lambda clock: (clock.front_s, clock.dither_s))

    def shortest_front_s(self, tenant: TenantPolicy) -> float:
        """Return the least of its pools' delays, so that a first call is in time for any."""
        delays_s = (self.clock_at(seat).front_s for seat in tenant.seats)
        return min(filter(None, delays_s), default=0)

    def longest_context(self, tenant: TenantPolicy) -> int:
        return max(
            min(self._policies[seat.pool].context_tokens, seat.cache_room_tokens)
            for seat in tenant.seats
        )

    def encoder_of(self, tenant: TenantPolicy) -> Encoder:
        """Return that of the model in the pool that the tenant is asking for."""
        return self.encoders[self._policies[tenant.pool].deployment]

    def padding(self, tenant: TenantPolicy, request: Request) -> Padding | None:
        """Decide how the frames of a request's answer are padded."""
        if request.task == "embed":  # whose size is fixed
            return None
        frame_tokens = self._policies[tenant.pool].config.frame_tokens
        if tenant.sensitive:  # its records vouch for the padding, so no call can turn it off
            longest_bytes = self.encoder_of(tenant).longest_token_bytes
            return Padding.worst_case(request, frame_tokens, longest_bytes)
        return Padding.usual(request, frame_tokens) if request.include_obfuscation else None

    def transport_terms(self, tenant: TenantPolicy, request: Request) -> object:
        """Return what a transport has fixed by the time that its request is processed."""
        is_gated = self._policies[tenant.pool].for_tenant(tenant).config.is_gated
        return is_gated, self.clock_at(tenant.seat).front_s, self.padding(tenant, request)

    def _clock(self, pool: str, front_s: float, dither_ms: float) -> FrontClock:
        return FrontClock(
            pool=pool,
            front_s=front_s,
            dither_s=dither_ms / 1000,
            sleep_until=self._sleep_until,
            count_late=partial(self._count_late, pool),
        )
