"""The ledger's store when the config names no Redis: started, checked and kept running."""

import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from redis.exceptions import RedisError

from sordino.app.launch import valkey
from sordino.app.launch.console import err, warn
from sordino.app.launch.state_dir import locked
from sordino.app.launch.witness import Witness
from sordino.app.protocol.errors import SetupError
from sordino.metering.log.signed_log import records_in

_ADDRESS_FILE = "ledger.sock"  # a link to the running server's socket
_CHECK_EVERY_S = 1.0
_UNANSWERED_CHECKS = 15  # each also waits a second for its answer


@contextmanager
def embedded_redis(state_dir: Path, accepts_loss: bool = False) -> Iterator[str]:
    """Keep a server running for as long as the block lasts, and yield its URL."""
    # The socket is not in state_dir, whose path may be longer than a socket's can be.
    with locked(state_dir) as lock_fd, tempfile.TemporaryDirectory(prefix="sordino-") as private:
        supervisor = _Supervisor(state_dir, Path(private) / "ledger.sock", lock_fd, accepts_loss)
        try:
            yield f"unix://{supervisor.socket}"
        finally:
            supervisor.stop()


def running_url(state_dir: Path) -> str | None:
    """Return the URL of the server that another process runs on this folder, if it answers."""
    with suppress(OSError):
        if valkey.answers(socket := (state_dir / _ADDRESS_FILE).readlink()):
            return f"unix://{socket}"
    return None


def is_supervised(state_dir: Path) -> bool:
    return (state_dir / _ADDRESS_FILE).is_symlink()


class _Supervisor:
    def __init__(self, state_dir: Path, socket: Path, lock_fd: int, accepts_loss: bool) -> None:
        self.socket, self._state_dir, self._lock_fd = socket, state_dir, lock_fd
        self._witness, self._accepts_loss = Witness(state_dir), accepts_loss
        self._server = self._started()
        self._address, self._stopping = state_dir / _ADDRESS_FILE, threading.Event()
        self._address.unlink(missing_ok=True)
        self._address.symlink_to(socket)
        self._thread = threading.Thread(target=self._supervise, daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join()

    def _supervise(self) -> None:
        unanswered = 0
        try:
            while not self._stopping.wait(_CHECK_EVERY_S):
                unanswered = 0 if valkey.answers(self.socket) else unanswered + 1
                if self._server.poll() is not None or unanswered >= _UNANSWERED_CHECKS:
                    warn("the embedded ledger has died or hangs. Restarting it.")
                    self._server.kill()
                    self._server.wait()
                    self._server, unanswered = self._started(), 0
                elif not unanswered:
                    self._note_records()
            self._note_records()
        except (SetupError, OSError) as error:
            err.print(f"Error: {error}", style="red")
        finally:
            self._address.unlink(missing_ok=True)
            valkey.stop(self._server)

    def _started(self) -> valkey.Process:
        """Start a server, and check that it has lost no records.

        Until then its socket has another name, so that nobody writes to a damaged ledger.
        """
        server = valkey.start(self._state_dir, aside := self.socket.with_name("new"), self._lock_fd)
        held, witnessed = _records(aside), self._witness.records()
        if held is not None and held < witnessed and not self._accepts_loss:
            valkey.stop(server)
            raise SetupError(
                f"The ledger in {self._state_dir} has lost its last {witnessed - held} of "
                f"{witnessed} records, and with them charges, suspensions or revocations. Put a "
                "whole copy back, or accept the loss with `sordino repair --config CONFIG`."
            )
        aside.replace(self.socket)
        return server

    def _note_records(self) -> None:
        """Write down how many records the ledger holds, so that a later loss shows."""
        with suppress(OSError):  # a full disk ends Valkey, whose restart reports it
            if (held := _records(self.socket) or 0) > self._witness.records():
                self._witness.write(held)


def _records(socket: Path) -> int | None:
    with suppress(RedisError), valkey.client(socket) as redis:
        return records_in(redis)
    return None
