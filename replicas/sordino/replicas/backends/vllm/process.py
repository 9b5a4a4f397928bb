"""One run of vLLM: a group of processes that cannot outlive the replica."""

import asyncio
import logging
import os
import re
import signal
import subprocess
import sys
import threading
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import IO

from sordino.replicas.backends.upstream.server import Server, UpstreamError
from sordino.replicas.backends.vllm.launch import Launch

_log = logging.getLogger(__name__)

# The replica holds the shell's input open. However it ends, the input closes, and a watcher in the
# group removes the private folder and kills the group.
_GUARD = """exec 3<&0
(trap '' TERM; read _ <&3; rm -rf "$0"; kill -KILL 0) >/dev/null 2>&1 &
exec "$@" </dev/null 3<&-"""
_GRACE_S = 5
_START_S = 1800  # large models load and compile for minutes
_POLL_EVERY_S = 0.2
_KEPT_LINES = 400
_CAUSE = re.compile(r"\b(?:\w+(?:Error|Exception)|error): .+")
_FRAME = re.compile(r'File "[\w./-]+\.py", line \d+')


class VllmProcess:
    def __init__(self, launch: Launch, private: Path, socket: Path) -> None:
        socket.unlink(missing_ok=True)
        self._process = process = subprocess.Popen(
            ["sh", "-c", _GUARD, private, *launch.arguments(socket)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=launch.environment(os.environ, private),
            start_new_session=True,
        )
        if launch.settings.low_priority and sys.platform == "linux":
            with suppress(OSError):  # its threads and workers inherit this
                os.sched_setscheduler(self._process.pid, os.SCHED_IDLE, os.sched_param(0))
        self._lines: deque[str] = deque(maxlen=_KEPT_LINES)
        self._has_served = False
        self._reader = threading.Thread(
            target=self._read, args=[process.stdout], name="vllm", daemon=True
        )
        self._reader.start()

    @property
    def status(self) -> int | None:
        """The exit status, or None while it runs."""
        return self._process.poll()

    async def wait_until_it_answers(self, server: Server) -> None:
        now = asyncio.get_running_loop().time
        give_up_s = now() + _START_S
        while now() < give_up_s:
            if self.status is not None:
                await self.end()
                _log.error("vLLM did not start:\n%s", self.last_words())
                raise UpstreamError(f"it ended with status {self.status}: {self.cause()}")
            if await server.page("/version"):
                return
            await asyncio.sleep(_POLL_EVERY_S)
        raise UpstreamError(f"it did not answer within {_START_S} s")

    def begin_serving(self) -> None:
        """Keep only stack frames and "out of memory" from vLLM's log from now on.

        Once it serves tenants, its log can quote a schema, a stop string or tokens.
        """
        self._has_served = True
        self._lines.clear()

    def last_words(self) -> str:
        """Return the lines of its log that were kept."""
        return "\n".join(self._lines)

    def cause(self) -> str:
        """Return the first error in the log, or else its last line.

        Each of vLLM's processes reports that the one below it failed, so the first error says why.
        """
        found = _CAUSE.search(self.last_words())
        return found[0] if found else "".join(list(self._lines)[-1:]) or "it printed nothing"

    async def end(self) -> None:
        """Ask vLLM to stop, then kill its whole process group, and wait until it has gone."""
        self._process.terminate()
        with suppress(subprocess.TimeoutExpired):
            await asyncio.to_thread(self._process.wait, _GRACE_S)
        # Its workers hold the GPUs, and outlive a server that was killed.
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        await asyncio.to_thread(self._process.wait)
        await asyncio.to_thread(self._reader.join, _GRACE_S)  # until they have all gone
        if self._process.stdin:
            self._process.stdin.close()

    def _read(self, output: IO[bytes]) -> None:
        with output:
            for line in (each.decode(errors="replace").rstrip() for each in output):
                if not self._has_served:
                    self._lines.append(line)
                elif frame := _FRAME.search(line):
                    self._lines.append(frame[0])
                elif "out of memory" in line:
                    self._lines.append("out of memory")
