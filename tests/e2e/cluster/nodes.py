"""Several Ray nodes on this machine, and Sordino deployed onto them as an operator would."""

import contextlib
import json
import os
import secrets
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import grpc
import psutil
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as otlp_grpc
from prometheus_client.parser import text_string_to_metric_families
from redis import Redis

from sordino.app.cli.service.status import read_status
from sordino.app.cli.session import with_session
from sordino.client import Client
from sordino.metering.store import KEY_PREFIX
from tests.e2e.helpers import SPARING_RAY, http, output_of, unused_port
from tests.server import PATIENCE_S, eventually, key_of, titled, write_config

BIN = Path(sys.executable).parent

# In a process of its own, since Ray reads its settings when it is imported.
_NODES = """
import json, sys
from ray.cluster_utils import Cluster

port, dashboard, nodes = json.loads(sys.argv[1])
cluster = Cluster()
head = {"gcs_server_port": port, "include_dashboard": True, "dashboard_port": dashboard}
for label, gpus in nodes:
    cluster.add_node(
        num_cpus=0, num_gpus=gpus, labels={"sordino/nodes": label}, dashboard_agent_listen_port=0,
        include_log_monitor=False, no_monitor=True,
        **({} if cluster.head_node else head),
    )
print("all started", flush=True)
sys.stdin.read()
"""


def has_only_loopback():
    """A Ray that Sordino did not start may bind every interface, and report to its makers."""
    return {name for name, stats in psutil.net_if_stats().items() if stats.isup} == {"lo"}


@contextlib.contextmanager
def collector():
    """An OTLP receiver. Yields its URL, and the list that it fills with (component, span)."""

    class Receiver(otlp_grpc.TraceServiceServicer):
        def Export(self, request, context):
            for each in request.resource_spans:
                resource = {a.key: a.value.string_value for a in each.resource.attributes}
                for scope in each.scope_spans:
                    spans.extend((resource.get("sordino.component"), s) for s in scope.spans)
            return otlp.ExportTraceServiceResponse()

    spans, server = [], grpc.server(ThreadPoolExecutor(1))
    otlp_grpc.add_TraceServiceServicer_to_server(Receiver(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield f"http://127.0.0.1:{port}", spans
    finally:
        server.stop(None)


@dataclass
class Cluster:
    folder: Path
    ray_folder: Path
    address: str
    dashboard: str
    env: dict
    parent: psutil.Process

    @property
    def config_path(self):
        return self.folder / "sordino.yaml"

    def run(self, program, *args):
        command = [BIN / program, *map(str, args)]
        result = subprocess.run(
            command, env=self.env, capture_output=True, text=True, timeout=PATIENCE_S
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def deploy(self, config):
        self.config = config
        return self.run(
            "sordino", "deploy", write_config(self.folder, config), "--address", self.address
        )

    def output_of(self, *args):
        return output_of(*args, "--config", self.config_path)

    def ask(self, *args):
        return json.loads(self.output_of(*args, "--json"))

    def wait_for_new_notices(self):
        """Wait until each process has described itself anew, so that the status is not stale."""
        with Redis.from_url(self.config["redis"]) as redis:
            now_s, _ = redis.time()
            eventually(lambda: not redis.zcount(f"{KEY_PREFIX}live", "-inf", now_s))

    def status(self):
        return with_session(self.config_path, lambda session: read_status(session, []))

    def replicas(self, pool):
        """Those that are alive: a killed one's last notice lasts a few seconds."""
        found = self.status()["pools"][pool]["replicas"]
        return {name: each for name, each in found.items() if psutil.pid_exists(each["pid"])}

    def ingresses(self):
        return [
            each for each in self.status()["ingresses"].values() if psutil.pid_exists(each["pid"])
        ]

    def from_dashboard(self, route):
        headers = {"authorization": f"Bearer {self.env['RAY_AUTH_TOKEN']}"}
        return http.get(f"{self.dashboard}/api/{route}", headers=headers).json()

    def is_whole(self):
        """Whatever an earlier test killed has been replaced, and whatever it replaced has gone."""
        served = self.from_dashboard("serve/applications/")["applications"]["sordino"]
        replicas = [r for each in served["deployments"].values() for r in each["replicas"]]
        return (
            all(each["status"] == "HEALTHY" for each in served["deployments"].values())
            and all(r["state"] == "RUNNING" and psutil.pid_exists(r["pid"]) for r in replicas)
            and (len(self.ingresses()), len(self.replicas("open"))) == (2, 2)
        )

    def scraped(self):
        pages = (http.get(each["metrics_url"]).text for each in self.ingresses())
        return [s for p in pages for f in text_string_to_metric_families(p) for s in f.samples]

    def exported(self, *args, until=bool):
        """Return the log's records, once `until` holds of them. Some are written in batches."""

        def records():
            log = self.output_of("log", "export", *args)
            found = [json.loads(line) for line in log.splitlines()[:-1]]
            return until(found) and found

        return eventually(records)

    def client(self, tenant, ingress=0, kind=Client):
        return kind(self.ingresses()[ingress]["grpc_address"], key_of(tenant))

    def processes(self, title):
        return titled(title, self.parent.children(recursive=True))


@contextlib.contextmanager
def ray_cluster(folder, nodes, **env):
    """`nodes` gives each one's label and its logical GPUs. The first is the head."""
    assert has_only_loopback()
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    python_path = os.environ.get("PYTHONPATH")
    inherited = {name: v for name, v in os.environ.items() if not name.startswith("RAY_")}
    env = (
        inherited
        | SPARING_RAY
        | env
        | {
            "HOME": str(folder),
            "PYTHONPATH": os.pathsep.join([str(folder / "site"), *filter(None, [python_path])]),
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(16),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_worker_niceness": "0",
        }
    )
    port, dashboard = unused_port(), unused_port()
    with (
        tempfile.TemporaryDirectory(prefix="ray-") as temp,
        (folder / "nodes.log").open("w") as log,
    ):
        env["RAY_TMPDIR"] = temp
        command = [sys.executable, "-c", _NODES, json.dumps([port, dashboard, nodes])]
        # Linux may share the CPU by session, and the nodes need more of it than the tests do.
        parent = psutil.Popen(
            command, env=env, stdin=subprocess.PIPE, stdout=log, stderr=log, start_new_session=True
        )
        try:
            eventually(
                lambda: "all started" in Path(log.name).read_text() or parent.poll(), PATIENCE_S
            )
            assert parent.poll() is None, Path(log.name).read_text()
            yield Cluster(
                folder,
                Path(temp, "ray"),
                f"127.0.0.1:{port}",
                f"http://127.0.0.1:{dashboard}",
                env,
                parent,
            )
        finally:
            everything = [parent, *parent.children(recursive=True)] if parent.poll() is None else []
            for process in everything:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            psutil.wait_procs(everything, timeout=2)
