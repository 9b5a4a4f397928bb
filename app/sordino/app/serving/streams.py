"""The answers that an ingress is releasing, so that the operator's changes can end them."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from sordino.app.admission.processed_request import ProcessedRequest
from sordino.app.protocol.errors import pace_added, pool_replaced
from sordino.app.release.release import Release
from sordino.app.tenancy.access import Access, SuspendedError
from sordino.app.tenancy.policy import PoolPolicy


class RunningStreams:
    def __init__(self, access: Access) -> None:
        self._access = access
        self._running: dict[Release, ProcessedRequest] = {}

    def count_unreserved(self) -> int:
        return sum(not each.tenant.is_reserved for each in self._running.values())

    @contextmanager
    def running(self, release: Release, processed: ProcessedRequest) -> Iterator[None]:
        self._running[release] = processed
        # The operator may have changed the tenant while its request was on the way in.
        access, tenant = self._access, processed.tenant
        if not access.is_current(tenant) or access.has_moved(tenant):
            release.outbox.put(SuspendedError(tenant.name))
        elif access.has_gained_a_pace(tenant):
            release.outbox.put(pace_added())
        try:
            yield
        finally:
            del self._running[release]

    def end_for_tenant(self, tenant: str) -> None:
        for release, processed in self._running.items():
            if processed.tenant.name == tenant:
                release.outbox.put(SuspendedError(tenant))

    def end_newly_paced(self) -> None:
        """End the unpaced streams of tenants that now have a pace. No bound covers those."""
        for release, processed in self._running.items():
            if self._access.has_gained_a_pace(processed.tenant):
                release.outbox.put(pace_added())

    def end_without_slices(self, pools: Mapping[str, PoolPolicy]) -> None:
        """End the reserved streams whose reservation has gone. No replica would take them on."""
        for release, processed in self._running.items():
            tenant, pool = processed.tenant, pools.get(processed.tenant.pool)
            has_slice = pool and pool.clock and pool.clock.slice_of(tenant.party)
            if pool and tenant.seat.reserved_share and not has_slice:
                release.outbox.put(pool_replaced())

    def end_in_deployments(self, deployments: set[str]) -> None:
        for release, processed in self._running.items():
            if processed.pool.deployment in deployments:
                release.outbox.put(pool_replaced())
