"""What keeps the end-to-end tests quick, and sound on a slow or busy machine."""

import io
import itertools
import os
import socket
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout, suppress
from unittest import mock

import httpx
import yaml

from sordino.app.cli import main
from tests import server
from tests.server import PATIENCE_S

# At its usual priority, an engine would starve on a busy machine.
ENGINE = {"low_priority": False, "threads": 1}
# An idle Ray takes a seventh of a core, and with these a tenth.
SPARING_RAY = {
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.25",
}

# Each request has a connection of its own.
http = httpx.Client(timeout=PATIENCE_S, limits=httpx.Limits(max_keepalive_connections=0))


# Processes that run tests side by side have a range each.
_lane = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
_ports = itertools.count(20_000 + 500 * _lane)


def unused_port():
    """Return a port that no test has had, below those that the kernel hands out by itself.

    One that the kernel picked could go to a Ray that is starting, before its server listens on it.
    """
    while True:
        with suppress(OSError), socket.create_server(("127.0.0.1", next(_ports))) as probe:
            return probe.getsockname()[1]


def config_of(model, tenants, **sections):
    """Return a config with ports of its own, for metrics too."""
    listen = {name: unused_port() for name in ("grpc_port", "http_port", "metrics_port")}
    return server.config_of(model, tenants, listen=listen, **sections)


def on_other_ports(path):
    """Write a config beside this one that differs only in its ports, and return its path."""
    config = yaml.safe_load(path.read_text())
    config["listen"] |= {"grpc_port": 0, "http_port": 0, "metrics_port": 0}
    (other := path.with_name("other.yaml")).write_text(yaml.safe_dump(config))
    return other


def sordino(*args, **env):
    """Run a command in this process, which saves the second that a new one spends on imports."""
    words, code = ["sordino", *map(str, args)], 0
    stdout, stderr = (io.TextIOWrapper(io.BytesIO(), write_through=True) for _ in range(2))
    with (
        mock.patch.object(sys, "argv", words),
        mock.patch.dict(os.environ, env),
        mock.patch("signal.signal"),
        redirect_stdout(stdout),
        redirect_stderr(stderr),
    ):
        try:
            main()
        except SystemExit as end:
            code = end.code
    said = (each.buffer.getvalue().decode() for each in (stdout, stderr))
    return subprocess.CompletedProcess(words, code, *said)


def output_of(*args, **env):
    result = sordino(*args, **env)
    assert result.returncode == 0, result.stderr
    return result.stdout


def refusal(*args):
    result = sordino(*args)
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    assert result.stderr.count("Error:") == 1
    return result.stderr


def contents_of(folder):
    """Return the bytes of every file under the folder."""
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())
