import contextlib
import copy
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import grpc
import yaml
from redis import Redis

from sordino.app.hosting.startup_checks import Promise, promise_key
from sordino.client import SordinoError
from tests.e2e.cluster.test_scaling_and_faults import load
from tests.replicas.models import save_tiny
from tests.server import eventually, repeating, write_config

LONG = {"max_tokens": 1500, "ignore_eos": True, "temperature": 0}
# A LONG answer then takes 450 s, which outlasts a deploy on a very busy machine too.
OUTLASTS_A_DEPLOY = {"first_ms": 60, "prompt_token_ms": 0, "token_ms": 300}


def pids(cluster, title):
    return {process.pid for process in cluster.processes(f"ServeReplica:sordino:{title}")}


def spend_both_queries(cluster, tenant):
    with cluster.client(tenant) as client:
        for _ in range(2):
            client.complete("Hi", max_tokens=1)


def test_a_changed_config_restarts_only_what_changed_and_its_new_pool_wakes_from_zero(cluster):
    spend_both_queries(cluster, "raised")
    kept = {title: pids(cluster, title) for title in ("ingress", "meter", "pool-open")}
    replaced, config = pids(cluster, "pool-paced"), copy.deepcopy(cluster.config)
    config["tenants"]["raised"]["budget"] = {"queries": 3, "per": "366d"}
    sleepy = config["tenants"]["sleepy"] = config["tenants"].pop("alone")
    sleepy["dedicated"]["replicas"] = sleepy["dedicated"]["replicas"] | {"min": 0}
    config["pools"]["open"]["query_bits"] = 0.5
    config["pools"]["paced"]["speculation"] = "ngram"
    with cluster.client("steady") as client:
        stream = client.generate("Hi", max_tokens=300, ignore_eos=True)
        next(stream)
        cluster.deploy(config)
        assert len(list(stream)) == 299
    assert {title: pids(cluster, title) for title in kept} == kept
    eventually(lambda: not (pids(cluster, "pool-paced") & replaced or pids(cluster, "pool-dedi")))
    with cluster.client("raised") as client:
        assert client.complete("Hi", max_tokens=1).usage.leakage.bits_charged == 0.5

    with cluster.client("alone") as client:  # its key is now the new tenant's
        assert not cluster.replicas("dedicated:sleepy")
        assert client.isolation().batch_isolation.mode == "shared_variant"
        assert client.complete("Hi", max_tokens=1).finish_reason
        eventually(lambda: client.isolation().batch_isolation.mode == "shared_invariant")
    eventually(lambda: not pids(cluster, "pool-dedi"))


def test_a_rollout_that_changes_outputs_and_its_rollback_lose_no_request(cluster_as_left):
    def fingerprints():
        with Redis.from_url(cluster.config["redis"]) as redis:
            promises = redis.mget(redis.keys(promise_key("*")))
        return {Promise.parse(each).capabilities.fingerprint for each in promises}

    def roll_to(config):
        old = pids(cluster, "pool-paced")
        cluster.deploy(config)
        eventually(lambda: not old & pids(cluster, "pool-paced"))
        so_far = len(answers)
        eventually(lambda: len(answers) > so_far + 5)

    cluster, original = cluster_as_left, cluster_as_left.config
    before, config = fingerprints(), copy.deepcopy(original)
    config["pools"]["paced"]["engine"] = config["pools"]["paced"]["engine"] | {"max_rows": 63}
    config["pools"]["paced"]["replicas"] = {"min": 1}
    # New replicas find another llguidance, whose version is part of the fingerprint.
    (upgrade := cluster.folder / "site/llguidance-99.dist-info").mkdir(parents=True)
    with load(cluster, "steady", users=2, max_tokens=3) as answers:
        try:
            (upgrade / "METADATA").write_text("Name: llguidance\nVersion: 99\n")
            roll_to(config)
        finally:
            shutil.rmtree(upgrade)
        roll_to(original)
    assert len(fingerprints() - before) == 1


def test_an_alias_moves_to_another_model_under_load_and_no_request_fails(cluster_as_left):
    def ask(texts):
        texts.append(client.complete("Hi", model="chat", **LONG | {"max_tokens": 30}).text)

    cluster, heard = cluster_as_left, [[] for _ in range(4)]
    config = copy.deepcopy(cluster.config)
    pools, ingresses = config["pools"], pids(cluster, "ingress")
    pools["paced"] |= {"aliases": ["chat"], "replicas": {"min": 1}}  # or the load would grow it
    cluster.deploy(config)
    with cluster.client("steady") as client, repeating(*(partial(ask, each) for each in heard)):
        eventually(lambda: all(heard))
        model = save_tiny(cluster.folder / "newer", hidden_size=48)
        pools["newer"] = pools["paced"] | {"model": model}
        del pools["paced"]["aliases"]
        config["tenants"]["steady"]["pool"] = "newer"
        cluster.deploy(config)
        del pools["paced"], config["tenants"]["narrow"], config["tenants"]["stranded"]
        cluster.deploy(config)
        eventually(lambda: not pids(cluster, "pool-paced"))
        eventually(lambda: all(texts[-1] != texts[0] for texts in heard))
    old_and_new, *others = (list(dict.fromkeys(texts)) for texts in heard)
    assert (len(old_and_new), others) == (2, [old_and_new] * 3)
    assert pids(cluster, "ingress") == ingresses


@contextlib.contextmanager
def stream_under_way(cluster):
    """Yield a future of a long stream's text and the code that ends it, once it has begun."""

    def read():
        try:
            for response in client.generate("Hi", **LONG):
                pieces.append(response.text)
        except SordinoError as error:
            return "".join(pieces), error.code
        return "".join(pieces), grpc.StatusCode.OK

    pieces = []
    with ThreadPoolExecutor(1) as threads, cluster.client("steady") as client:
        reading = threads.submit(read)
        eventually(lambda: len("".join(pieces)) >= 8 or reading.done())
        assert len("".join(pieces)) >= 8, reading.result()
        yield reading


def test_another_model_by_serve_deploy_and_a_rollback_refill_nothing_and_mix_nothing(any_cluster):
    """It replaces every deployment, so it can start from any config of the first model."""

    def opening_and_queries_left():
        with cluster.client("steady") as steady, cluster.client("spent") as spent:
            opening = steady.complete("Hi", **LONG | {"max_tokens": 20}).text
            return opening, spent.budget().queries.remaining

    def serves_the_second():
        # Its `drain_s` differs too, so for a while there is no ingress.
        with contextlib.suppress(SordinoError, IndexError), cluster.client("steady") as steady:
            return steady.isolation().models == [second["model"]]

    eventually((cluster := any_cluster).is_whole)
    spend_both_queries(cluster, "spent")
    with cluster.client("chatty") as client:
        whole = client.complete("Hi", **LONG).text
    paced = copy.deepcopy(cluster.usual_config)
    paced["pools"] = {"open": paced["pools"]["open"] | {"pace": OUTLASTS_A_DEPLOY}}
    paced["tenants"] = {
        name: paced["tenants"][name] | {"pool": "open"} for name in ("steady", "spent")
    }
    del paced["templates"], paced["service_keys"]
    cluster.deploy(paced)

    first = copy.deepcopy(paced) | {"ingress_replicas": 1, "meter_replicas": 1, "drain_s": 1}
    first["pools"]["open"]["replicas"] = {"min": 1}
    other_model = save_tiny(cluster.folder / "other", hidden_size=48, max_position_embeddings=2048)
    cluster.config = second = first | {"model": other_model}
    application = {"name": "sordino", "import_path": "sordino.app.cluster:build"}
    application["args"] = {"config": str(write_config(cluster.folder, second))}
    serve_config = {"proxy_location": "Disabled", "applications": [application]}
    (path := cluster.folder / "serve.yaml").write_text(yaml.safe_dump(serve_config))
    with stream_under_way(cluster) as stream:
        cluster.run("serve", "deploy", path, "--address", cluster.dashboard)
        text, code = stream.result()
    assert (whole.startswith(text), code) == (True, grpc.StatusCode.UNAVAILABLE)
    eventually(serves_the_second)
    opening, queries = opening_and_queries_left()
    assert (whole.startswith(opening[:8]), queries) == (False, 0)

    with stream_under_way(cluster) as stream:
        cluster.deploy(first)
        text, code = stream.result()
    assert (text[:8], code) == (opening[:8], grpc.StatusCode.UNAVAILABLE)
    opening, queries = opening_and_queries_left()
    assert (opening[:8], queries) == (whole[:8], 0)
