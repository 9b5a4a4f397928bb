import contextlib
import hashlib
import itertools
import json
import time
from collections import Counter

import psutil
import pytest
from redis import Redis

from sordino.client import SordinoError
from tests.e2e.helpers import output_of
from tests.server import eventually, repeating

numbers = itertools.count()


@contextlib.contextmanager
def load(cluster, tenant, users, max_tokens, tolerated=()):
    """Yields the answers so far. Any other failure is raised on leaving."""

    def ask():
        with contextlib.suppress(*tolerated):
            prompt = hashlib.sha1(b"%d" % next(numbers)).hexdigest()  # unlike any other
            answers.append(client.complete(prompt, max_tokens=max_tokens, ignore_eos=True))

    answers = []
    with cluster.client(tenant) as client, repeating(*[ask] * users):
        yield answers


def usage_with_its_replica_killed(cluster, tenant, pool):
    """Check that a stream has the text of an undisturbed run, and return its usage."""

    def resumed_at():
        spans = (span for _, span in cluster.spans if span.name == "replica generate")
        return [
            a.value.int_value for s in spans for a in s.attributes if a.key == "sordino.resumed_at"
        ]

    cluster.spans.clear()
    for max_tokens in (400, 1600, 6400):  # an engine may finish an answer before it is killed
        options = {"max_tokens": max_tokens, "ignore_eos": True, "seed": 3}
        with cluster.client("doomed") as unpaced, cluster.client(tenant) as client:
            undisturbed = unpaced.complete("Hi", **options)
            (home,) = cluster.status()["tenants"][tenant]["replicas"]
            replica = psutil.Process(cluster.replicas(pool)[home]["pid"])
            stream = client.generate("Hi", **options)
            responses = [next(stream)]
            replica.kill()
            responses += stream
        assert len(responses) == max_tokens
        assert "".join(response.text for response in responses) == undisturbed.text
        with contextlib.suppress(AssertionError):
            eventually(lambda: any(resumed_at()), patience_s=max_tokens / 20)
            return responses[-1].usage
        eventually(cluster.is_whole)
    pytest.fail("no stream was resumed on another replica")


def test_a_paced_pool_grows_survives_a_killed_replica_and_shrinks(cluster):
    eventually(lambda: len(cluster.replicas("paced")) == 1)  # another test may have grown it
    with load(cluster, "steady", users=6, max_tokens=100) as answers:
        eventually(lambda: len(cluster.replicas("paced")) == 3)
        assert len(cluster.replicas("dedicated:alone")) == 1
        eventually(lambda: len(cluster.status()["tenants"]["steady"]["replicas"]) == 3)
        assert usage_with_its_replica_killed(cluster, "narrow", "paced").leakage.bits_charged > 0
        eventually(lambda: len(answers) > 6)
    eventually(lambda: len(cluster.replicas("paced")) == 1)


def test_a_dedicated_pool_grows_and_shrinks_with_its_own_tenant_alone(cluster):
    eventually(lambda: len(cluster.replicas("paced")) == 1)
    with load(cluster, "alone", users=1, max_tokens=20) as throughout:
        with load(cluster, "alone", users=7, max_tokens=300):
            eventually(lambda: len(cluster.replicas("dedicated:alone")) == 3)
            assert (len(cluster.replicas("paced")), len(cluster.replicas("open"))) == (1, 2)
        eventually(lambda: len(cluster.replicas("dedicated:alone")) == 1)
    assert {answer.usage.leakage.bits_charged for answer in throughout} == {0}


def test_an_unpaced_stream_survives_a_killed_replica(cluster):
    assert usage_with_its_replica_killed(cluster, "doomed", "open").leakage.bits_charged == 1


def charges_among(records):
    return [each for each in records if each.get("charged", {}).get("queries")]


def test_a_killed_meter_charges_nothing_twice_and_breaks_no_chain(cluster):
    with load(cluster, "metered", users=4, max_tokens=2, tolerated=[SordinoError]) as answers:
        eventually(lambda: len(answers) > 30)
        cluster.processes("ServeReplica:sordino:meter")[0].kill()
        seen = len(answers)
        eventually(lambda: len(answers) > seen + 30)
    eventually(lambda: not cluster.status()["tenants"]["metered"]["running"])
    records = cluster.exported(
        "--tenant", "metered", until=lambda each: len(charges_among(each)) >= len(answers)
    )
    charges = charges_among(records)
    assert len({record["request_id"] for record in charges}) == len(charges) == len(answers)
    remaining = cluster.status()["tenants"]["metered"]["remaining"]["queries"]
    assert 0 <= remaining - (10**4 - len(charges)) < 20  # it refills by one in 53 minutes
    (log := cluster.folder / "log.jsonl").write_text(cluster.output_of("log", "export"))
    (key := cluster.folder / "key.pem").write_text(cluster.output_of("log", "key"))
    assert "Verified" in output_of("log", "verify", log, "--public-key", key)


def test_limits_hold_after_redis_forgets_its_scripts(cluster):
    with cluster.client("two") as client, Redis.from_url(cluster.config["redis"]) as redis:
        for _ in range(2):
            client.complete("Hi", max_tokens=1)
            redis.script_flush()
        with pytest.raises(SordinoError, match="budget of queries is spent"):
            client.complete("Hi", max_tokens=1)


def test_a_killed_ingress_has_its_holds_charged_once_and_its_slots_returned(cluster):
    with cluster.client("stranded", 0) as client:
        streams = [client.generate("Hi", max_tokens=3000, ignore_eos=True) for _ in range(2)]
        for stream in streams:
            next(stream)
        assert cluster.status()["tenants"]["stranded"]["running"] == 2
        psutil.Process(cluster.ingresses()[0]["pid"]).kill()
        eventually(lambda: not cluster.status()["tenants"]["stranded"]["running"])
    time.sleep(1.5)  # for the other Meter's sweep, which must find nothing
    records = cluster.exported("--tenant", "stranded", until=lambda each: len(each) >= 2)
    expired = [record for record in records if record["event"] == "expired"]
    assert [record["charged"]["tokens"] for record in expired] == [3002, 3002]
    causes = Counter(cluster.ask("tenant", "show", "stranded")["bits_by_cause"])
    assert causes["expired"] == pytest.approx(sum(record["charged"]["bits"] for record in expired))
    assert "prompt_digest" in json.dumps(expired)
