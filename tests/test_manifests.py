"""The files in cluster/, against the schemas of what reads them."""

import copy
import gzip
import json
from importlib import import_module
from importlib.resources import files
from pathlib import Path

import jsonschema
import pytest
import yaml

from sordino.app.config.loading import load_config, read_config
from sordino.app.config.placement import NODE_LABEL, may_meet, refuse_exposed_sensitive_tenants
from sordino.app.launch.local_ray import configure_ray
from sordino.app.launch.preflight import checked_tenancy

ROOT = Path(__file__).parents[1]
CRD = ROOT.parent / "shared" / "data" / "kuberay-1.7.0-rayservice-crd.yaml.gz"
SERVICE, *OTHERS = yaml.safe_load_all((ROOT / "cluster/rayservice.yaml").read_text())
OTHERS += yaml.safe_load_all((ROOT / "cluster/redis.yaml").read_text())
SERVE_CONFIG = yaml.safe_load(SERVICE["spec"]["serveConfigV2"])
CLUSTER = SERVICE["spec"]["rayClusterConfig"]
GROUPS = {group["groupName"]: group for group in CLUSTER["workerGroupSpecs"]}
CONFIG = read_config(SERVE_CONFIG["applications"][0]["args"]["config"], ROOT, "the manifest")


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
    (front,) = GROUPS["front"]["template"]["spec"]["containers"]
    listen, ports = CONFIG.listen, {port["name"]: port["containerPort"] for port in front["ports"]}
    assert front["readinessProbe"]["httpGet"] == {"path": "/health", "port": listen.metrics_port}
    assert [ports[port["targetPort"]] for port in OTHERS[0]["spec"]["ports"]] == [
        listen.grpc_port,
        listen.http_port,
    ]
    labels = GROUPS["front"]["template"]["metadata"]["labels"]
    assert OTHERS[0]["spec"]["selector"].items() <= labels.items()
    mounts = {Path(mount["mountPath"]) for mount in front["volumeMounts"]}
    assert {CONFIG.secrets_path.parent, listen.tls.key_file.parent} <= mounts
    gcs = CLUSTER["gcsFaultToleranceOptions"]["redisAddress"].partition(":")[0]
    assert gcs not in CONFIG.redis
    assert gcs in [other["metadata"]["name"] for other in OTHERS if other["kind"] == "Service"]


def test_the_launcher_file_fits_rays_schema_and_its_config():
    launcher = yaml.safe_load((ROOT / "cluster/launcher.yaml").read_text())
    schema = json.loads((files("ray") / "autoscaler/ray-schema.json").read_text())
    jsonschema.validate(launcher, schema)
    config = load_config(ROOT / "cluster/cluster.yaml")
    refuse_exposed_sensitive_tenants(config, {})
    kinds = launcher["available_node_types"].values()
    most = {k["labels"][NODE_LABEL]: k["max_workers"] for k in kinds if "labels" in k}
    needed = {pool.nodes: pool.replicas.most for pool in config.pools.values()}
    assert most == needed | {config.front_nodes: config.ingress_replicas}
    assert str(config.secrets_path) in launcher["file_mounts"]
