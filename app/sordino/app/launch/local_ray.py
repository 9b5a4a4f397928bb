"""A private Ray on this machine, which contacts no outside address and leaves nothing running."""

import contextlib
import logging
import os
import secrets
import signal
import site
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import psutil

from sordino.app.protocol.errors import SetupError

REPLICA_ENVIRONMENT = {
    # Handles over gRPC, and user code on the replica's own loop: a fifth of the CPU a token.
    "RAY_SERVE_THROUGHPUT_OPTIMIZED": "1",
    "RAY_SERVE_ENABLE_DIRECT_INGRESS": "0",
    # That mode would hold back 1,000 lines of a replica's log and stderr, and lose them in a crash.
    "RAY_SERVE_REQUEST_PATH_LOG_BUFFER_SIZE": "1",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "5000",  # or each replica wakes ten times a second
    "TOKENIZERS_PARALLELISM": "false",
}
# Ray reads these when it is imported.
_RAY_ENVIRONMENT = REPLICA_ENVIRONMENT | {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # binds loopback, on Linux too
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_ENABLE_AUTO_CONNECT": "0",
    "RAY_worker_niceness": "0",
    "RAY_ROTATION_MAX_BYTES": str(8 * 1024**2),  # for each log, which shares the ledger's disk
    "RAY_ROTATION_BACKUP_COUNT": "1",
    # Ray's ports run what they are sent, and the machine's other users can reach loopback.
    "RAY_AUTH_MODE": "token",
}
_GRACE_S = 5


class RayLostError(SetupError):
    """Ray has died or hangs. Nothing may call it after this, not even to shut it down."""


def configure_ray() -> None:
    """Put Ray's settings in the environment. This must run before anything imports Ray."""
    if "ray" in sys.modules and any(os.environ.get(k) != v for k, v in _RAY_ENVIRONMENT.items()):
        raise RuntimeError("Ray was imported before configure_ray(), so it may report usage.")
    os.environ.update(_RAY_ENVIRONMENT)
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))


@contextlib.contextmanager
def local_ray(log_dir: Path) -> Iterator[None]:
    """Run Ray for as long as the block lasts. It writes its logs to `log_dir`, which must exist."""
    configure_ray()
    import ray

    # A folder of its own, since each worker opens it to everyone, and `log_dir` must stay private.
    (ray_logs := log_dir.absolute() / "ray").mkdir()
    others = set(psutil.Process().children(recursive=True))
    # A short path, since Ray puts sockets under it.
    with tempfile.TemporaryDirectory(prefix="sordino-", ignore_cleanup_errors=True) as private:
        try:
            _start(Path(private), ray_logs)
            yield
        finally:
            started = set(psutil.Process().children(recursive=True)) - others
            if not isinstance(sys.exception(), RayLostError):
                ray.shutdown()
            _end(started)


def _start(private: Path, logs: Path) -> None:
    """Start Ray and Serve's controller, or raise a `SetupError` that says why they did not."""
    from ray import serve

    from sordino.app.hosting import ray_internals

    try:
        with _quiet_home(private), _own_sigterm_handler(), ray_internals.linking_logs_to(logs):
            ray_internals.init_in(
                str(private),
                address="local",
                include_dashboard=False,
                log_to_driver=False,
                logging_level=logging.ERROR,
                object_store_memory=200 * 1024**2,
            )
        logging.getLogger("ray.serve").disabled = True  # its progress notes repeat ours
        serve.start(proxy_location="Disabled")
    except Exception as error:  # for a timeout, Ray raises a bare Exception
        cause = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        raise SetupError(
            f"Ray did not start: {cause}. If the machine was busy, try again. "
            f"Ray's logs are in {logs}."
        ) from None


@contextlib.contextmanager
def _quiet_home(home: Path) -> Iterator[None]:
    """Give the processes that start within the block a home that has a bootstrap file.

    Unless it finds that file, Ray asks three cloud metadata services which cloud it is on.
    """
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    before = dict(os.environ)
    # Workers get a model's folder, so they need neither the hub nor the real home, but they do
    # need packages that were installed there.
    changed = {"HOME": str(home), "HF_HUB_OFFLINE": "1", "PYTHONUSERBASE": site.getuserbase()}
    # And vLLM would compile for minutes at each start, if its cache ended with the run.
    changed["VLLM_CACHE_ROOT"] = before.get("VLLM_CACHE_ROOT", str(Path.home() / ".cache/vllm"))
    # So would Triton, for the built-in engine's kernels on a GPU.
    changed["TRITON_HOME"] = before.get("TRITON_HOME", str(Path.home()))
    os.environ.update(changed)
    try:
        yield
    finally:
        for name in changed:
            del os.environ[name]
        os.environ.update(before)


@contextlib.contextmanager
def _own_sigterm_handler() -> Iterator[None]:
    """Put our handler of SIGTERM back after the block. Ray's exits at once, without a drain."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, handler)


def _end(processes: set[psutil.Process]) -> None:
    """Wait a little for the processes to end, and kill those that do not."""
    _, alive = psutil.wait_procs(processes, timeout=_GRACE_S)
    for process in alive:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(alive, timeout=_GRACE_S)
