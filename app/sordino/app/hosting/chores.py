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
from sordino.metering.bound.budget import LedgerUnavailableError
from sordino.metering.bound.tasks import spawn
from sordino.metering.log.keyring import load_keyring
from sordino.metering.log.signed_log import Log
from sordino.metering.presence import flag_board, live_board

_log = logging.getLogger(__name__)


class Chores:
    def __init__(self, process: IngressProcess) -> None:
        self._process = process
        self._signed_log, self._flags = Log(process.redis), flag_board(process.redis)
        self._heartbeats: list[Heartbeat] = []
        self._certificate_fault = ""

    def start(self, front: Front) -> None:
        """Start every chore. They end when the process's tasks are cancelled."""
        redis, tasks, recorder = self._process.redis, self._process.tasks, front.recorder
        own_id = serve.get_replica_context().replica_id.unique_id
        notice = asdict(front.addresses) | whereabouts()
        spawn(tasks, live_board(redis).keep_posting(own_id, lambda: notice | front.path.traffic()))
        tasks |= {
            repeating(0.5, front.registry.refresh),
            repeating(0.5, lambda: recorder.journal.flush(self._signed_log, self._flags)),
            repeating(1, partial(_report_health, front)),
            repeating(2, partial(self.renew_certificates, front)),
            repeating(2, partial(self._read_log_key, front)),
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

    async def _read_log_key(self, front: Front) -> None:
        """Read the secrets file again, so that a rotation needs no restart."""
        keyring = await asyncio.to_thread(load_keyring, self._process.secrets_file)
        front.recorder.log_key = keyring.current


async def _report_health(front: Front) -> None:
    """Report the front healthy if the ledger answers. A replica's state must not show in it."""
    is_healthy = await front.ledger_answers()
    await front.listeners.set_healthy(is_healthy)
    front.recorder.metrics.ledger_up.set(is_healthy)
