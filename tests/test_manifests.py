"""The files in cluster/, against the schemas of what reads them."""

import copy
import gzip
import json
import re
import subprocess
from importlib import import_module
from importlib.resources import files
from pathlib import Path

import jsonschema
import pytest
import yaml

from sordino.app.config.loading import load_config, read_config
from sordino.app.config.placement import NODE_LABEL, may_meet, refuse_exposed_sensitive_tenants
from sordino.app.inputs.model_files import Model
from sordino.app.launch.ledger_store import check_external
from sordino.app.launch.local_ray import REPLICA_ENVIRONMENT, configure_ray
from sordino.app.launch.preflight import checked_tenancy
from sordino.replicas.backends.vllm.launch import Launch
from sordino.replicas.protocol.settings import EngineSettings
from tests.valkey import free_port, valkey

ROOT = Path(__file__).parents[1]
CRD = ROOT.parent / "shared" / "data" / "kuberay-1.7.0-rayservice-crd.yaml.gz"
SERVICE, *OTHERS = yaml.safe_load_all((ROOT / "cluster/rayservice.yaml").read_text())
OTHERS += yaml.safe_load_all((ROOT / "cluster/redis.yaml").read_text())
SERVE_CONFIG = yaml.safe_load(SERVICE["spec"]["serveConfigV2"])
CLUSTER = SERVICE["spec"]["rayClusterConfig"]
GROUPS = {group["groupName"]: group for group in CLUSTER["workerGroupSpecs"]}
CONFIG = read_config(SERVE_CONFIG["applications"][0]["args"]["config"], ROOT, "the manifest")
PODS = {name: g["template"] for name, g in (GROUPS | {"head": CLUSTER["headGroupSpec"]}).items()}
STORES = [other["spec"]["template"] for other in OTHERS if other["kind"] == "StatefulSet"]
LAUNCHER = yaml.safe_load((ROOT / "cluster/launcher.yaml").read_text())
DOCKERFILE = re.sub(r"(?m)^#.*\n|\\\n", "", (ROOT / "cluster/Dockerfile").read_text())
IMAGE_ENV = dict(re.findall(r"(\w+)=(\S+)", " ".join(re.findall(r"(?m)^ENV .*", DOCKERFILE))))


def container(pod):
    (only,) = PODS[pod]["spec"]["containers"]
    return only


def ports_of(pod):
    return {port["name"]: port["containerPort"] for port in container(pod).get("ports", [])}


def selects(selector, template):
    return selector["matchLabels"].items() <= template["metadata"]["labels"].items()


def admitted(template, port):
    """The peers that the NetworkPolicies let reach this port of a pod."""
    policies = [other["spec"] for other in OTHERS if other["kind"] == "NetworkPolicy"]
    return [
        peer
        for policy in policies
        if selects(policy["podSelector"], template)
        for rule in policy["ingress"]
        if "ports" not in rule or {"port": port} in rule["ports"]
        for peer in rule["from"]
    ]


def namespaces_admitted(template, port):
    selectors = [peer.get("namespaceSelector") for peer in admitted(template, port)]
    return [selector["matchLabels"] for selector in selectors if selector is not None]


def closed(schema):
    """As published, the schemas let a misspelt key through."""
    if not isinstance(schema, dict):
        return schema
    schema = {key: closed(value) for key, value in schema.items()}
    is_object = schema.get("type") == "object" and "properties" in schema
    return {"additionalProperties": False} | schema if is_object else schema


@pytest.mark.skipif(not CRD.exists(), reason="KubeRay's schema is not here")
def test_the_manifests_fit_kuberays_schema():
    versions = yaml.load(gzip.decompress(CRD.read_bytes()), yaml.CSafeLoader)["spec"]["versions"]
    (schema,) = (closed(v["schema"]["openAPIV3Schema"]) for v in versions if v["name"] == "v1")
    jsonschema.Draft7Validator(schema).validate(SERVICE)
    spec = schema["properties"]["spec"]["properties"]
    pod = spec["rayClusterConfig"]["properties"]["headGroupSpec"]["properties"]["template"]
    for other in OTHERS:  # it also holds Kubernetes's own schemas for these
        if other["kind"] == "StatefulSet":
            jsonschema.Draft7Validator(pod).validate(other["spec"]["template"])
        elif other["kind"] == "Service":
            jsonschema.Draft7Validator(spec["serveService"]).validate(other)
    misspelt = copy.deepcopy(SERVICE)
    misspelt["spec"]["rayClusterConfig"]["workerGroupSpecs"][0]["lables"] = {}
    with pytest.raises(jsonschema.ValidationError, match="lables"):
        jsonschema.Draft7Validator(schema).validate(misspelt)


def test_serve_reads_its_config_and_finds_the_builder():
    configure_ray()
    from ray.serve.schema import ServeApplicationSchema, ServeDeploySchema

    parsed = ServeDeploySchema(**SERVE_CONFIG)
    assert SERVE_CONFIG.keys() <= ServeDeploySchema.model_fields.keys()
    assert SERVE_CONFIG["applications"][0].keys() <= ServeApplicationSchema.model_fields.keys()
    assert parsed.proxy_location == "Disabled"
    module, _, builder = parsed.applications[0].import_path.partition(":")
    with pytest.raises(Exception, match="a cluster needs an external Redis"):
        getattr(import_module(module), builder)({"config": str(ROOT / "cluster/sordino.yaml")})


def test_the_pods_have_what_the_config_names(monkeypatch):
    for credential in CONFIG.credentials.values():
        monkeypatch.setenv(credential.key_env, credential.key_env)
    assert checked_tenancy(CONFIG, {}).services
    assert not may_meet(CONFIG.pools["shared"].nodes, CONFIG.front_nodes, {})
    for nodes in (CONFIG.front_nodes, CONFIG.pools["shared"].nodes):
        assert GROUPS[nodes]["labels"] == {NODE_LABEL: nodes}
    assert GROUPS["front"]["minReplicas"] >= CONFIG.ingress_replicas
    front, listen = container("front"), CONFIG.listen
    probe = {"path": "/health", "port": listen.metrics_port, "scheme": "HTTPS"}
    assert (front["readinessProbe"]["httpGet"], listen.metrics_use_tls) == (probe, True)
    mounts = {Path(mount["mountPath"]) for mount in front["volumeMounts"]}
    assert {CONFIG.secrets_path.parent, listen.tls.key_file.parent} <= mounts
    gcs = CLUSTER["gcsFaultToleranceOptions"]["redisAddress"].partition(":")[0]
    assert gcs not in CONFIG.redis
    assert gcs in [other["metadata"]["name"] for other in OTHERS if other["kind"] == "Service"]


def test_the_builder_runs_where_the_keys_are_and_nowhere_else_has_them():
    configure_ray()
    from ray.serve._private.application_state import _get_shared_build_app_label_selector
    from ray.serve.schema import ServeDeploySchema

    (application,) = ServeDeploySchema(**SERVE_CONFIG).applications
    front = CONFIG.front_nodes
    assert _get_shared_build_app_label_selector(application) == GROUPS[front]["labels"]
    keys = {"secretRef": {"name": "sordino-keys"}}
    assert [pod for pod in PODS if keys in container(pod).get("envFrom", [])] == [front]


def test_pinning_the_builder_changes_none_of_the_meters_options(monkeypatch):
    configure_ray()
    from ray.serve import Application

    from sordino.app.hosting.application import assemble
    from sordino.app.hosting.specs import ClusterSpec, ServiceSpec

    for credential in CONFIG.credentials.values():
        monkeypatch.setenv(credential.key_env, credential.key_env)
    model = Model("", 4096, 256, (0,), "0" * 40)
    spec = ServiceSpec(CONFIG, checked_tenancy(CONFIG, {}), {"shared": model}, {"shared": ()})
    ingress, _ = assemble(spec, ClusterSpec(CONFIG.redis, "", {"shared": 1}, REPLICA_ENVIRONMENT))
    arguments = ingress._bound_deployment.init_args
    (meter,) = (each._bound_deployment for each in arguments if isinstance(each, Application))
    assert SERVE_CONFIG["applications"][0]["deployments"] == [
        {"name": meter.name, "ray_actor_options": meter.ray_actor_options}
    ]


def test_the_api_is_kuberays_service_and_leads_only_to_the_front():
    """Any other Service would select both clusters during an upgrade."""
    for other in OTHERS:
        if other["kind"] == "Service":
            selector = {"matchLabels": other["spec"]["selector"]}
            assert not any(selects(selector, pod) for pod in PODS.values())
            assert sum(selects(selector, store) for store in STORES) == 1
    assert SERVICE["spec"]["excludeHeadPodFromServeSvc"]
    ports = SERVICE["spec"]["serveService"]["spec"]["ports"]
    kept_by_kuberay = {name for name in ports_of("head") if name.partition("-")[0] == "serve"}
    assert {port["name"] for port in ports} == kept_by_kuberay
    targets = [port["targetPort"] for port in ports]
    listen = CONFIG.listen
    assert [ports_of("front")[name] for name in targets] == [listen.http_port, listen.grpc_port]
    assert [group for group in GROUPS if ports_of(group).keys() & targets] == ["front"]


def test_the_pods_keep_the_labels_and_ports_that_kuberay_finds_them_by():
    reserved = ("ray.io/", "app.kubernetes.io/name", "app.kubernetes.io/created-by")
    for pod in PODS.values():
        assert [label for label in pod["metadata"]["labels"] if label.startswith(reserved)] == []
    # A head that names any port loses KubeRay's default ones.
    assert {"gcs-server": 6379, "dashboard": 8265}.items() <= ports_of("head").items()


def test_the_front_keeps_off_the_engines_machines():
    affinity = PODS["front"]["spec"]["affinity"]["podAntiAffinity"]
    (rule,) = affinity["requiredDuringSchedulingIgnoredDuringExecution"]
    avoided = {group for group in GROUPS if selects(rule["labelSelector"], PODS[group])}
    assert avoided == {pool.nodes for pool in CONFIG.pools.values()}


def test_the_policies_admit_each_outsider_to_its_own_port_by_a_label_in_the_docs():
    listen, manual = CONFIG.listen, (ROOT / "docs/deployment.md").read_text()
    for pod, port, label in [
        ("head", ports_of("head")["dashboard"], "sordino/kuberay"),
        ("front", listen.http_port, "sordino/caller"),
        ("front", listen.grpc_port, "sordino/caller"),
        ("front", listen.metrics_port, "sordino/scraper"),
    ]:
        assert namespaces_admitted(PODS[pod], port) == [{label: "true"}]
        assert re.search(rf"kubectl label namespace \w+ {label}=true", manual)
    everything = [*PODS.values(), *STORES]
    for template in everything:
        (peer,) = admitted(template, 6379)
        assert "namespaceSelector" not in peer
        assert all(selects(peer["podSelector"], each) for each in everything)


def test_a_gpu_pod_holds_a_whole_replica_and_gets_kuberays_shared_memory():
    for pool in CONFIG.pools.values():
        pod = container(pool.nodes)
        assert pod["resources"]["limits"]["nvidia.com/gpu"] >= pool.engine.gpus
        # KubeRay sizes /dev/shm by this limit, and mounts none if the object store is moved.
        assert "memory" in pod["resources"]["limits"]
        assert "plasma-directory" not in GROUPS[pool.nodes].get("rayStartParams", {})


def test_prometheus_operator_gets_the_fronts_metrics_and_every_alert(tmp_path):
    printed = subprocess.check_output([ROOT / "cluster/monitoring.sh", "llm.example"], cwd=tmp_path)
    monitor, rules = yaml.safe_load_all(printed)
    assert (monitor["kind"], rules["kind"]) == ("PodMonitor", "PrometheusRule")
    assert rules["spec"] == yaml.safe_load((ROOT / "cluster/alerts.yaml").read_text())
    assert [name for name in PODS if selects(monitor["spec"]["selector"], PODS[name])] == ["front"]
    assert PODS["front"]["metadata"]["labels"][monitor["spec"]["jobLabel"]] == "sordino"
    (endpoint,) = monitor["spec"]["podMetricsEndpoints"]
    assert ports_of("front")[endpoint["port"]] == CONFIG.listen.metrics_port
    assert (CONFIG.listen.metrics_host, endpoint["scheme"]) == ("0.0.0.0", "https")
    assert endpoint["tlsConfig"] == {"serverName": "llm.example"}
    token = endpoint["authorization"]["credentials"]
    assert token["key"] == CONFIG.listen.metrics_token_env
    assert {"secretRef": {"name": token["name"]}} in container("front")["envFrom"]


def test_a_plain_prometheus_finds_the_launchers_front_and_the_alerts():
    configure_ray()
    from ray.autoscaler.tags import TAG_RAY_CLUSTER_NAME, TAG_RAY_USER_NODE_TYPE

    prometheus = yaml.safe_load((ROOT / "cluster/prometheus.yaml").read_text())
    assert prometheus["rule_files"] == ["alerts.yaml"]
    config = load_config(ROOT / "cluster/cluster.yaml")
    (job,) = prometheus["scrape_configs"]
    (search,) = job["ec2_sd_configs"]
    assert search["region"] == LAUNCHER["provider"]["region"]
    assert (config.listen.metrics_host, config.listen.metrics_port) == ("0.0.0.0", search["port"])
    assert (job["scheme"], config.listen.metrics_use_tls) == ("https", True)
    assert job["authorization"]["credentials_file"]
    filters = {each["name"]: each["values"] for each in search["filters"]}
    assert filters[f"tag:{TAG_RAY_CLUSTER_NAME}"] == [LAUNCHER["cluster_name"]]
    (kind,) = filters[f"tag:{TAG_RAY_USER_NODE_TYPE}"]
    assert LAUNCHER["available_node_types"][kind]["labels"] == {NODE_LABEL: config.front_nodes}


def test_the_image_finds_gkes_driver_and_has_tritons_compiler():
    assert "/usr/local/nvidia/lib64" in IMAGE_ENV["LD_LIBRARY_PATH"].split(":")
    assert {"$PATH", "/usr/local/nvidia/bin"} <= set(IMAGE_ENV["PATH"].split(":"))
    assert {"gcc", "libc6-dev"} <= set(DOCKERFILE.split())
    # It would show a node's GPUs to pods that asked for none.
    assert "NVIDIA_VISIBLE_DEVICES" not in IMAGE_ENV


@pytest.mark.parametrize("version", ["", "0.32.0"])
def test_the_image_gets_vllm_in_its_own_environment_only_if_asked(version):
    assert "\nARG VLLM_VERSION=\n" in DOCKERFILE
    assert IMAGE_ENV["VLLM_NO_USAGE_STATS"] == "1"
    (step,) = re.findall(r"(?m)^RUN (.*VLLM_VERSION.*)", DOCKERFILE)
    dry_run = re.sub(r"(python|\S*pip) ", r"echo \1 ", step)
    environment = {"VLLM_VERSION": version}
    ran = subprocess.check_output(["/bin/sh", "-c", dry_run], env=environment, text=True)
    steps = [
        "python -m venv /opt/vllm",
        f"/opt/vllm/bin/pip install --no-cache-dir vllm=={version}",
    ]
    assert ran.splitlines() == (steps if version else [])


def test_the_images_vllm_is_told_to_use_nothing_that_needs_nvcc():
    launch = Launch(("vllm",), (), 2, 1024, EngineSettings("model"))
    environment = launch.environment(IMAGE_ENV, Path("private"))
    for name in ("USE_FLASHINFER_SAMPLER", "ALLREDUCE_USE_FLASHINFER", "USE_DEEP_GEMM"):
        assert environment[f"VLLM_{name}"] == "0"


def test_no_machine_gets_rays_default_image_and_engines_get_their_gpus():
    kinds = LAUNCHER["available_node_types"].values()
    (image,) = {kind["node_config"].get("ImageId", "") for kind in kinds}
    assert re.fullmatch(r"FILL-IN|ami-[0-9a-f]+", image)
    lookup = f"aws ssm get-parameter --region {LAUNCHER['provider']['region']} "
    assert lookup in (ROOT / "cluster/launcher.yaml").read_text()
    engines = {pool.nodes for pool in load_config(ROOT / "cluster/cluster.yaml").pools.values()}
    for kind in kinds:
        options = kind.get("docker", {}).get("worker_run_options", [])
        assert ("--gpus all" in options) == (kind.get("labels", {}).get(NODE_LABEL) in engines)


def test_the_launcher_file_fits_rays_schema_and_its_config():
    schema = json.loads((files("ray") / "autoscaler/ray-schema.json").read_text())
    jsonschema.validate(LAUNCHER, schema)
    config = load_config(ROOT / "cluster/cluster.yaml")
    refuse_exposed_sensitive_tenants(config, {})
    kinds = LAUNCHER["available_node_types"].values()
    most = {k["labels"][NODE_LABEL]: k["max_workers"] for k in kinds if "labels" in k}
    needed = {pool.nodes: pool.replicas.most for pool in config.pools.values()}
    assert most == needed | {config.front_nodes: config.ingress_replicas}
    for path in (config.secrets_path, config.listen.tls.cert_file, config.listen.tls.key_file):
        assert str(path) in LAUNCHER["file_mounts"]


def test_each_cluster_asks_for_rays_token_and_the_ledger_keeps_every_write(tmp_path):
    assert (CLUSTER["authOptions"], IMAGE_ENV["RAY_AUTH_MODE"]) == ({"mode": "token"}, "token")
    assert LAUNCHER["auth_mode"] == "token"
    flags = [
        each.replace("$(PASSWORD)", "pw") for each in STORES[0]["spec"]["containers"][0]["args"]
    ]
    with valkey(tmp_path, port := free_port(), "appendonly no", "appendfsync no", flags=flags):
        check_external(f"redis://:pw@127.0.0.1:{port}")
