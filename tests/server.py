"""Runs `sordino` as a user does: in a process of its own, from a config file."""

import contextlib
import os
import re
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import psutil
import yaml

from sordino.metering.directory.keys import hash_key

SORDINO = os.environ.get("SORDINO_COMMAND") or str(Path(sys.executable).with_name("sordino"))
PATIENCE_S = 600  # only so that a hang fails

_in_background = set()


def key_of(tenant):
    return f"sk-canary-{tenant}"


def config_of(model, tenants, **sections):
    return {
        "model": model,
        "listen": {"grpc_port": 0, "http_port": 0},
        "tenants": {
            name: {"key_sha256": hash_key(key_of(name))} | settings
            for name, settings in tenants.items()
        },
    } | sections


def write_config(folder, config):
    (path := folder / "sordino.yaml").write_text(yaml.safe_dump(config))
    return path


def sordino(*args, **env):
    return subprocess.run(
        [SORDINO, *map(str, args)],
        capture_output=True,
        text=True,
        env=os.environ | env,
        timeout=PATIENCE_S,
    )


def output_of(*command, **env):
    result = sordino(*command, **env)
    assert result.returncode == 0, result.stderr
    return result.stdout


def refusal(*args):
    result = sordino(*args, HF_HUB_OFFLINE="1")
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    assert result.stderr.count("Error:") == 1
    return result.stderr


def still_running(processes):
    return [p for p in processes if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]


def titled(title, processes):
    """Return the processes whose command line holds `title`. Any of them may end meanwhile."""
    found = []
    for process in processes:
        with contextlib.suppress(psutil.Error):
            if title in " ".join(process.cmdline()):
                found.append(process)
    return found


def eventually(condition, patience_s=PATIENCE_S / 4):
    """Wait until `condition` gives something true, and return that.

    If work that was started by `repeating` fails meanwhile, its error is raised at once.
    """
    give_up_at = time.monotonic() + patience_s
    while True:
        spent_s = time.thread_time()
        if result := condition():
            return result
        for work in [each for each in _in_background.copy() if each.done()]:
            work.result()
        if time.monotonic() > give_up_at:
            raise AssertionError("the condition never held")
        # A costly condition must leave the CPU to what it waits for.
        time.sleep(min(0.05 + 20 * (time.thread_time() - spent_s), 0.5))


@contextlib.contextmanager
def repeating(*actions):
    """Call each action on a thread of its own, once and then again until the block ends.

    An action that fails is not called again, and its error is raised on leaving the block.
    """

    def repeat(action):
        action()
        while not stop.is_set():
            action()

    stop = threading.Event()
    with ThreadPoolExecutor(len(actions)) as threads:
        _in_background.update(running := [threads.submit(repeat, each) for each in actions])
        try:
            yield
        finally:
            _in_background.difference_update(running)
            stop.set()
    for each in running:
        each.result()


@dataclass
class Server:
    process: subprocess.Popen
    log: Path

    @property
    def output(self):
        return self.log.read_text()

    @property
    def grpc_address(self):
        return re.search(r"^gRPC +(\S+)", self.output, re.M)[1]

    @property
    def http_url(self):
        return re.search(r"^HTTP +(\S+)/v1", self.output, re.M)[1]

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def listening(self):
        """The address and port of each TCP listener and UDP socket in any of its processes."""
        found = set()
        for process in [psutil.Process(self.process.pid), *self.descendants()]:
            with contextlib.suppress(psutil.NoSuchProcess):
                sockets = process.net_connections("inet")
                found |= {each.laddr for each in sockets if not each.raddr}
        return found

    def wait_for(self, words):
        eventually(lambda: words in self.output or self.process.poll() is not None, PATIENCE_S)
        assert words in self.output, self.output


@contextlib.contextmanager
def serving(config_path, until="Sordino is ready", **env):
    log = config_path.with_suffix(".out")
    with log.open("w") as output:
        process = subprocess.Popen(
            [SORDINO, "serve", config_path],
            stdout=output,
            stderr=output,
            env=os.environ | env,
            start_new_session=True,
        )
    try:
        (server := Server(process, log)).wait_for(until)
        yield server
    finally:
        process.terminate()
        process.wait(PATIENCE_S)
