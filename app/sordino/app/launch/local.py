"""The whole service on this machine."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

from sordino.app.config.schema import Config
from sordino.app.launch.console import warn, warn_of_open_channels
from sordino.app.launch.ledger_store import last_signer, ledger_store
from sordino.app.launch.local_ray import local_ray
from sordino.app.launch.preflight import prepare
from sordino.app.launch.run_logs import begin_run_logs
from sordino.app.launch.state_dir import locked
from sordino.app.telemetry.otel_variables import tidy_otel_variables
from sordino.metering.log.keyring import check_signer

if TYPE_CHECKING:
    from sordino.app.launch.deploy import RunningService


@contextmanager
def local_service(
    config: Config, base: Path, progress: Callable[[str], None]
) -> Iterator["RunningService"]:
    progress(f"Finding the model {', '.join(dict.fromkeys(map(config.model_of, config.pools)))}")
    spec = prepare(config, base)
    warn_of_open_channels(spec.config, {})
    with local_machine(config, progress) as redis_url:
        # Imports Ray, which has only now been configured.
        from sordino.app.launch.deploy import deployed

        with deployed(spec, redis_url, progress) as service:
            yield service


@contextmanager
def local_machine(config: Config, progress: Callable[[str], None]) -> Iterator[str]:
    """Run the ledger's store and Ray, and yield the store's URL."""
    for warning in tidy_otel_variables(os.environ):
        warn(warning)
    # The processes started below inherit the environment, and need only the keys' hashes.
    names = {each.key_env for each in config.credentials.values() if each.key_env}
    names.add(config.listen.metrics_token_env or "")
    keys = {name: os.environ.pop(name) for name in names & os.environ.keys()}
    try:
        progress("Starting the ledger")
        # A second server would take over the control socket, and `reload` would miss the first.
        # The embedded ledger holds this lock itself.
        lock = locked(config.state_dir) if config.redis else nullcontext()
        with lock, ledger_store(config) as redis_url:
            check_signer(config.secrets_path, last_signer(redis_url))
            progress("Starting Ray")
            with local_ray(begin_run_logs(config.state_dir)):
                os.environ.update(keys)
                yield redis_url
    finally:
        os.environ.update(keys)
