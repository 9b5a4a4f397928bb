"""Writes a file whole or not at all."""

import os
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


@contextmanager
def atomic_file(path: Path, mode: int | None = None, overwrite: bool = True) -> Iterator[BinaryIO]:
    """Yield a draft, which takes the place of `path` if the block ends without an error.

    Without a `mode`, a file that is replaced keeps its permissions. Without `overwrite`, one that
    exists raises FileExistsError.
    """
    if overwrite and path.exists() and not path.is_file():
        # A pipe or a device, such as /dev/stdout, has no content to keep and must not be replaced.
        with path.open("wb") as file:
            yield file
        return
    path = Path(os.path.realpath(path))  # so that a symbolic link stays one
    if mode is None and path.exists():
        mode = stat.S_IMODE(path.stat().st_mode)
    with tempfile.TemporaryDirectory(prefix=".sordino-", dir=path.parent) as private:
        draft = Path(private, path.name)
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if mode is not None:
            draft.chmod(mode)
        if overwrite:
            draft.replace(path)
        else:
            path.hardlink_to(draft)
    _sync_folder(path.parent)


def write_atomically(
    path: Path, text: str, mode: int | None = None, overwrite: bool = True
) -> None:
    """Write the text as UTF-8, through `atomic_file`."""
    with atomic_file(path, mode, overwrite) as file:
        file.write(text.encode())


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
