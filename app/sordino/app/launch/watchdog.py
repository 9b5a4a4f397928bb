"""Watches what Serve cannot: Ray itself, Serve's controller, and whether anything serves.

It counts its own checks and not seconds, so that a machine that slept has not failed.
"""

import asyncio
import ctypes
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress

import psutil
import ray

from sordino.app.config.schema import Config
from sordino.app.hosting.heartbeat import controller_pid
from sordino.app.launch.console import warn
from sordino.app.launch.embedded_redis import is_supervised
from sordino.app.launch.local_ray import RayLostError
from sordino.metering.bound.budget import LedgerUnavailableError
from sordino.metering.ledger import Ledger
from sordino.metering.presence import Heartbeats
from sordino.metering.store import connect

CHECK_EVERY_S = 1

_RAYS_OWN = ("raylet", "gcs_server")
_PATIENCE_CHECKS = {"ray": 30, "controller": 30, "front": 180}
_PR_SET_CHILD_SUBREAPER = 36


class Watchdog:
    def __init__(self, config: Config, redis_url: str) -> None:
        if sys.platform == "linux":  # or a dead raylet's workers could not be found and ended
            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
        self._config, self._redis_url = config, redis_url
        self._vital = {p: p.name() for p in psutil.Process().children() if p.name() in _RAYS_OWN}
        self._unanswered: Counter[str] = Counter()
        self._controller: psutil.Process | None = None
        self._stopped = threading.Event()
        probes = self._ask_ray, self._ask_controller, self._ask_front
        for name, probe in zip(_PATIENCE_CHECKS, probes, strict=True):
            # Each on its own thread, since a call to a process that hangs never returns.
            threading.Thread(target=self._keep_asking, args=(name, probe), daemon=True).start()

    def close(self) -> None:
        self._stopped.set()

    def check(self) -> None:
        """Restart a controller that hangs, and raise if the service cannot recover."""
        self._unanswered.update(_PATIENCE_CHECKS.keys())
        silent = {name for name, most in _PATIENCE_CHECKS.items() if self._unanswered[name] > most}
        for process, name in self._vital.items():
            if not process.is_running() or process.status() == psutil.STATUS_ZOMBIE:
                raise self._lost(f"Ray's {name} has died")
        if "ray" in silent:
            raise self._lost("Ray has stopped answering")
        if self._config.redis is None and not is_supervised(self._config.state_dir):
            raise self._lost("The embedded ledger cannot be restarted")
        if "front" in silent:
            raise self._lost("Ray has not replaced the ingress or the Meter")
        if "controller" in silent and self._controller:
            warn("Serve's controller has stopped answering. Restarting it.")
            with suppress(psutil.NoSuchProcess):
                self._controller.kill()  # Ray starts another
            self._controller = None

    def _lost(self, what: str) -> RayLostError:
        logs = self._config.state_dir / "logs"
        return RayLostError(f"{what}, so Sordino has stopped. Its logs are in {logs}.")

    def _keep_asking(self, name: str, probe: Callable[[], bool]) -> None:
        while not self._stopped.is_set():
            with suppress(Exception):
                if probe():
                    self._unanswered[name] = 0
            time.sleep(2 * CHECK_EVERY_S)

    def _ask_ray(self) -> bool:
        return all(node["Alive"] for node in ray.nodes())

    def _ask_controller(self) -> bool:
        self._controller = psutil.Process(int(asyncio.run(controller_pid())))
        return True

    def _ask_front(self) -> bool:
        async def is_heard() -> bool:
            async with connect(self._redis_url) as redis:
                await Ledger(redis).ping()  # one that refuses writes takes no heartbeat
                heard = [await Heartbeats(redis).silences_s(each) for each in ("ingress", "meter")]
            return all(any(s <= Heartbeats.SILENT_S for s in each) for each in heard)

        try:
            return asyncio.run(is_heard())
        except LedgerUnavailableError:
            return True  # the service recovers by itself when Redis does
