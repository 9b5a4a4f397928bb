"""The logs of this run and of earlier ones. A restart must not erase the evidence of a crash."""

import shutil
from datetime import UTC, datetime
from pathlib import Path

from sordino.app.launch.state_dir import unwritable

_EARLIER_BYTES = 256 * 1024**2
_LEDGER_LOG_BYTES = 1024**2


def begin_run_logs(state_dir: Path) -> Path:
    """Move the last run's logs to `earlier-logs`, and return an empty folder for this run's.

    The limit is on bytes and not on runs, so that a loop of failed starts, which log little, does
    not push out the crash that began it.
    """
    logs, earlier = state_dir / "logs", state_dir / "earlier-logs"
    try:
        if logs.exists():
            earlier.mkdir(mode=0o700, exist_ok=True)
            shutil.move(logs, earlier / f"{datetime.now(UTC):%Y%m%dT%H%M%S.%fZ}")
            _remove_oldest(earlier)
        logs.unlink(missing_ok=True)  # a link to a folder that has gone
        logs.mkdir(mode=0o700, parents=True)
    except OSError as error:
        raise unwritable(state_dir, error) from None
    return logs


def ledger_log(state_dir: Path) -> Path:
    """Return the file for the embedded ledger to append to. A long one is set aside first."""
    log = state_dir / "ledger.log"
    if log.exists() and log.stat().st_size > _LEDGER_LOG_BYTES:
        log.replace(state_dir / "ledger.log.1")
    return log


def _remove_oldest(earlier: Path) -> None:
    """Remove the oldest runs' logs until the rest fit. The newest stays, whatever its size."""
    newest, *older = sorted(earlier.iterdir(), reverse=True)
    total_bytes = _size(newest)
    for run in older:
        total_bytes += _size(run)
        if total_bytes > _EARLIER_BYTES:
            shutil.rmtree(run, ignore_errors=True)


def _size(run: Path) -> int:
    return sum(path.lstat().st_size for path in run.rglob("*"))
