"""What the operator chose to share is shared, and nothing else."""

import pytest

from sordino.client import Client
from tests.e2e.stack.conftest import PUBLIC_PREFIX
from tests.e2e.stack.routes import ask, grpc_client

PRIVATE = " A canary question that is longer than two blocks of sixteen tokens each." * 3


@pytest.mark.parametrize("pool", ["open", "paced"])
@pytest.mark.parametrize(
    "prompt",
    [
        PUBLIC_PREFIX + PRIVATE,
        [{"role": "system", "content": PUBLIC_PREFIX}, {"role": "user", "content": PRIVATE}],
        [{"role": "system", "content": PUBLIC_PREFIX + PRIVATE}, {"role": "user", "content": "?"}],
    ],
    ids=["raw", "system message", "start of a system message"],
)
def test_a_public_prefix_hits_from_the_first_call_and_what_follows_stays_private(
    service, pool, prompt, request
):
    def cached(client: Client):
        usage = client.complete(prompt, max_tokens=1, cache_salt=request.node.name).usage
        return usage.cached_tokens

    with grpc_client(service, f"{pool}-a") as a, grpc_client(service, f"{pool}-b") as b:
        assert cached(a) == 32
        assert cached(a) >= 64
        assert cached(b) == 32


def test_a_cache_group_shares_hits_among_its_members_alone(service):
    def cached(tenant, salt="of this test"):
        return ask(service, "http chat unary", tenant, PRIVATE, cache_salt=salt).cached_tokens

    assert cached("sales") == 0
    assert cached("support") >= 48
    assert cached("support", "an end user") == 0
    assert cached("open-b") == 0


def test_a_pool_that_speculates_gives_the_text_of_one_that_does_not(service):
    def right_guesses():
        return service.pools["open"].stats.remote().result().right_guesses

    before, text = right_guesses(), "one two three four five " * 4
    answers = [
        ask(service, "grpc prompt stream", tenant, text, max_tokens=20).pieces
        for tenant in ("open-a", "paced-a")
    ]
    assert answers[0] == answers[1]
    assert right_guesses() > before
