"""The socket on which `sordino serve` takes a reload. Only its own user can reach it."""

import json
import socket
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from sordino.app.protocol.errors import SetupError

Message = dict[str, Any]

_LINK = "control.sock"


@contextmanager
def control_socket(state_dir: Path, answer: Callable[[Message], Message]) -> Iterator[None]:
    def reply(connection: socket.socket) -> None:
        with suppress(OSError, ValueError), connection, connection.makefile("rw") as lines:
            print(json.dumps(answer(json.loads(lines.readline()))), file=lines)

    def serve() -> None:
        with suppress(OSError):  # the listener has closed
            while True:
                threading.Thread(target=reply, args=[listener.accept()[0]], daemon=True).start()

    # Not in state_dir, whose path may be longer than a socket's can be.
    with (
        tempfile.TemporaryDirectory(prefix="sordino-") as private,
        socket.socket(socket.AF_UNIX) as listener,
    ):
        listener.bind(path := f"{private}/{_LINK}")
        listener.listen()
        (link := state_dir / _LINK).unlink(missing_ok=True)
        link.symlink_to(path)
        threading.Thread(target=serve, daemon=True).start()
        try:
            yield
        finally:
            link.unlink(missing_ok=True)


def ask(state_dir: Path, request: Message) -> Message:
    try:
        with socket.socket(socket.AF_UNIX) as connection, connection.makefile("rw") as lines:
            connection.connect(str((state_dir / _LINK).readlink()))
            print(json.dumps(request), file=lines, flush=True)
            return dict(json.loads(lines.readline()))
    except (FileNotFoundError, ConnectionRefusedError):
        raise SetupError(
            f"No `sordino serve` is ready with the state_dir {state_dir}. A new state_dir needs a "
            "restart. On a cluster, `sordino deploy` applies a config."
        ) from None
    except OSError as error:
        raise SetupError(
            f"Cannot reach the server through {state_dir}: {error.strerror}."
        ) from None
    except ValueError:
        raise SetupError("The server stopped before it answered.") from None
