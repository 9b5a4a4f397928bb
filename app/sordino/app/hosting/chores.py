"""The work that an ingress repeats in the background, for as long as it listens."""

import asyncio
import contextlib
import logging
from dataclasses import asdict
from functools import partial

from ray import serve

from sordino.app.hosting.front import Front
from sordino.app.hosting.heartbeat import Heartbeat, controller_pid, ledger_run_id
from sordino.app.hosting.process import IngressProcess
from sordino.app.hosting.quiet import whereabouts
from sordino.app.protocol.errors import SetupError
from sordino.app.serving.tasks import repeating
from sordino.app.telemetry.gauges import Gauges
from sordino.app.tenancy.usage import billed_reservations, reserved_members
from sordino.metering.bound.budget import LedgerUnavailableError
from sordino.metering.bound.tasks import spawn
from sordino.metering.ledger import Ledger
from sordino.metering.log.keyring import load_keyring
from sordino.metering.log.signed_log import Log
from sordino.metering.presence import flag_board, live_board

_log = logging.getLogger(__name__)

_BILL_EVERY_S = 10  # several times a minute, so that a slow call misses none


class Chores:
    def __init__(self, process: IngressProcess) -> None:
        self._process = process
        self._signed_log, self._flags = Log(process.redis), flag_board(process.redis)
        self._ledger = Ledger(process.redis)
        self._heartbeats: list[Heartbeat] = []
        self._certificate_fault = ""

    def start(self, front: Front) -> None:
        """Start every chore. They end when the process's tasks are cancelled."""
        redis, tasks, recorder = self._process.redis, self._process.tasks, front.recorder
        own_id = serve.get_replica_context().replica_id.unique_id
        where = asdict(front.addresses) | whereabouts()

        def notice() -> dict[str, object]:
            return where | front.path.traffic() | {"late_reports": self._late_reports(front)}

        spawn(tasks, live_board(redis).keep_posting(own_id, notice))
        tasks |= {
            repeating(0.5, front.registry.refresh),
            repeating(0.5, lambda: recorder.journal.flush(self._signed_log, self._flags)),
            repeating(1, partial(_report_health, front)),
            repeating(2, partial(self.renew_certificates, front)),
            repeating(2, partial(self._read_log_key, front)),
            repeating(2, partial(self._count_late_reports, front)),
            repeating(_BILL_EVERY_S, partial(self._bill_reservations, front)),
        }
        self._heartbeats = [
            Heartbeat(redis, "ingress"),
            Heartbeat(redis, "controller", controller_pid),
            Heartbeat(redis, "ledger", partial(ledger_run_id, redis)),
        ]
        if self._process.listen.metrics_port is not None:
            gauges = Gauges(recorder.metrics, recorder.neediest, front.registry, redis)
            tasks.add(repeating(3, lambda: gauges.update(front.spec.config.pools)))

    async def renew_certificates(self, front: Front) -> str:
        """Read the certificates' files again. Return why that failed, or "" if it did not."""
        tls, certificates = front.spec.config.listen.tls, front.listeners.certificates
        try:
            if tls and certificates:
                await asyncio.to_thread(certificates.renew, tls)
        except SetupError as error:
            if str(error) != self._certificate_fault:
                _log.error("The last certificates stay in force, since %s", error)
            self._certificate_fault = str(error)
        else:
            self._certificate_fault = ""
        return self._certificate_fault

    async def stop_heartbeats(self) -> None:
        await asyncio.gather(*(each.stop() for each in self._heartbeats))

    async def write_last_records(self, front: Front) -> None:
        """Write all that the journal still holds. Call this once the chores have ended."""
        with contextlib.suppress(LedgerUnavailableError):
            for _ in range(2):  # the first may only finish a batch that was cut short
                await front.recorder.journal.flush(self._signed_log, self._flags, is_last=True)

    def _late_reports(self, front: Front) -> dict[str, int]:
        """Count the late reports so far of each pool that keeps a model clock."""
        links = self._process.pool_clients.by_deployment
        return {
            name: links[pool.deployment].replicas.late_reports
            for name, pool in front.path.pools.policies.items()
            if pool.clock
        }

    async def _count_late_reports(self, front: Front) -> None:
        for pool, so_far in self._late_reports(front).items():
            front.recorder.metrics.note_late_reports(pool, so_far)

    async def _bill_reservations(self, front: Front) -> None:
        spec = front.spec
        if members := reserved_members(spec.tenancy):
            models = {name: spec.config.model_name(name) for name in spec.config.pools}
            billed = await billed_reservations(front.registry, members, models)
            await self._ledger.bill_reservations(billed)

    async def _read_log_key(self, front: Front) -> None:
        """Read the secrets file again, so that a rotation needs no restart."""
        keyring = await asyncio.to_thread(load_keyring, self._process.secrets_file)
        front.recorder.log_key = keyring.current


async def _report_health(front: Front) -> None:
    """Report the front healthy if the ledger answers. A replica's state must not show in it."""
    is_healthy = await front.ledger_answers()
    await front.listeners.set_healthy(is_healthy)
    front.recorder.metrics.ledger_up.set(is_healthy)
