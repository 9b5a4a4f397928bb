"""Takes the folder in which a server keeps its ledger, its logs and its control socket."""

import errno
import fcntl
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sordino.app.protocol.errors import SetupError

_LEAST_FREE_BYTES = 256 * 1024


class InUseError(SetupError):
    pass


@contextmanager
def locked(state_dir: Path) -> Iterator[int]:
    """Make the folder, and keep every other Sordino out of it. Yields the lock's descriptor."""
    try:
        state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = (state_dir / "lock").open("w")
    except OSError as error:
        raise unwritable(state_dir, error) from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InUseError(f"state_dir: another Sordino is using {state_dir}.") from None
        check_room(state_dir)
        yield lock.fileno()


def check_room(state_dir: Path) -> None:
    """Raise if the folder takes no more data. It writes, since a quota shows no other way."""
    try:
        with tempfile.TemporaryFile(dir=state_dir) as file:
            file.write(os.urandom(_LEAST_FREE_BYTES))  # which no filesystem can compress
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        raise unwritable(state_dir, error) from None


def unwritable(state_dir: Path, error: OSError) -> SetupError:
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return SetupError(
            f"state_dir: the disk that holds {state_dir} is full. Free some space, and try again. "
            "Leave the ledger's files as they are: they hold every write that was acknowledged."
        )
    return SetupError(f"state_dir: cannot write to {state_dir}: {error.strerror}.")
