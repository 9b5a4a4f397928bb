"""`sordino deploy`: puts a config on a running Ray cluster, and leaves it there."""

import logging
import os
from pathlib import Path

from sordino.app.cli.service.serve import announce_pools
from sordino.app.config.loading import load_config
from sordino.app.launch.console import out, progress, warn
from sordino.app.launch.ledger_store import external_url
from sordino.app.protocol.errors import SetupError
from sordino.app.telemetry.otel_variables import tidy_otel_variables


def deploy(path: Path, address: str) -> None:
    config = load_config(path)
    external_url(config)
    for warning in tidy_otel_variables(os.environ):
        warn(warning)
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    os.environ["RAY_ENABLE_UV_RUN_RUNTIME_ENV"] = "0"
    import ray
    from ray import serve

    from sordino.app.cluster import assemble_for_cluster
    from sordino.app.launch.deploy import failed_deployments, run

    if address in ("", "local") or address.startswith("http"):
        raise SetupError("--address must be a running cluster's: auto, or its head's HOST:PORT.")
    progress(f"Connecting to Ray at {address}")
    try:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise SetupError(f"Cannot connect to Ray at {address}: {cause}") from None
    logging.getLogger("ray.serve").disabled = True
    serve.start(proxy_location="Disabled")
    base, failed = path.absolute().parent, list(failed_deployments())
    assembled = assemble_for_cluster(config, base, failed)
    progress("Deploying. Ctrl-C stops the waiting, and not the deployment")
    service = run(*assembled)
    announce_pools(service)
    for each in service.ingresses:
        out.print(f"gRPC  {each.grpc_address}\nHTTP  {each.http_url}/v1")
    out.print("Sordino is deployed.")
