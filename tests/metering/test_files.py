import os

import pytest

from sordino.metering.files import atomic_file, write_atomically


def test_a_write_that_fails_leaves_the_old_file_and_nothing_else(tmp_path):
    (path := tmp_path / "out").write_text("old")

    def fail_half_way():
        with atomic_file(path) as file:
            file.write(b"half")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fail_half_way()
    with pytest.raises(FileExistsError):
        write_atomically(path, "new", overwrite=False)
    assert (path.read_text(), list(tmp_path.iterdir())) == ("old", [path])


def test_a_file_keeps_its_permissions_and_a_link_stays_a_link(tmp_path):
    write_atomically(path := tmp_path / "out", "old", mode=0o600)
    (link := tmp_path / "link").symlink_to(path)
    write_atomically(link, "東京")
    assert link.is_symlink()
    assert (path.read_text("utf-8"), path.stat().st_mode & 0o777) == ("東京", 0o600)


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_atomically(pipe, "text")
        assert (reader.read(), pipe.is_fifo()) == (b"text", True)
