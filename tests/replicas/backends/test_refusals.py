"""A request that a pool's server answers with 400, through the pool's client and its framing."""

import contextlib
from dataclasses import replace
from types import SimpleNamespace

import pytest

from sordino.app.hosting.startup_checks import Promise
from sordino.app.protocol.errors import Kind
from sordino.replicas.backends.upstream.backend import ServedModel, UpstreamBackend
from sordino.replicas.backends.upstream.server import Address
from sordino.replicas.pool.client import PoolClient, in_frames
from sordino.replicas.scheduler.server_queue import ServerLimits
from tests.app.front import Front, ScriptedEngine, make_plan
from tests.replicas.models import EOS, byte_level_tokenizer, make_request
from tests.upstream import WORDS, letters, untimed_upstream_server
from tests.virtual_clock import run

UPSTREAM = {"upstream": {"urls": ["http://unused"], "exclusive": True}}
PACED = {"pace": {"first_ms": 150, "prompt_token_ms": 0, "token_ms": 10}, "give_up_s": 1.2}
UNPACED = {"pace": "none"}


class Replicas:
    def __init__(self, *backends):
        self.backends, self.routes = {f"r{n}": each for n, each in enumerate(backends)}, []

    async def running(self):
        return self.backends

    async def call(self, replica, request):
        self.routes.append(request.route)
        async for frame, _ in in_frames(self.backends[replica].generate(request), request):
            yield frame


@pytest.fixture
def pool_of(tmp_path):
    @contextlib.asynccontextmanager
    async def pool_of(settings, *traits):
        """Its first server makes its promise, which goes through Redis's form."""
        async with contextlib.AsyncExitStack() as stack:
            servers = [stack.enter_context(untimed_upstream_server(**each)) for each in traits]
            model, limits = ServedModel(str(tmp_path), EOS + 1, (EOS,), 512), ServerLimits(64, 256)
            backends = [UpstreamBackend(Address(s.url, "m", 30), model, limits) for s in servers]
            for backend in backends:
                stack.push_async_callback(backend.stop)
            found = [await each.capabilities() for each in backends]
            promised = Promise.parse(Promise(found[0]).dumps()).capabilities
            for backend, server in zip(backends, servers, strict=True):
                backend.join(promised)
                server.bodies.clear()
            plan, replicas = make_plan(UPSTREAM | settings), Replicas(*backends)
            plan.pools["shared"] = replace(plan.pools["shared"], capabilities=promised)
            front = Front(plan, PoolClient(replicas))
            yield SimpleNamespace(front=front, servers=servers, replicas=replicas)

    byte_level_tokenizer().save(str(tmp_path / "tokenizer.json"))
    return pool_of


@pytest.mark.parametrize("fault", [400, 422, "refuses late"])
@pytest.mark.parametrize("settings", [UNPACED, PACED], ids=["unpaced", "paced"])
@pytest.mark.slow
async def test_a_refused_request_is_sent_once_and_no_replica_is_blamed(
    pool_of, settings, fault, caplog
):
    async with pool_of(settings, {}, {}) as pool:
        for server in pool.servers:
            server.faults, server.complaint = [fault], "min_p is not supported"
        seen = await pool.front.call(3, prompt="my secret")
        assert sum(len(server.bodies) for server in pool.servers) == 1
        assert pool.replicas.routes[0].failed == []
        assert not any(each.fault() for each in pool.replicas.backends.values())
    if settings is PACED:
        assert (seen.error["kind"], seen.error["reason"]) == (Kind.UNAVAILABLE, "gave_up")
    else:
        assert (seen.error["kind"], seen.error["reason"]) == (Kind.INVALID, "engine_refused")
        assert seen.error["field"] == ("body" if fault == "refuses late" else "min_p")
    assert "with 9 prompt tokens and max_tokens 3: it answered 4" in caplog.text
    assert "A replica failed" not in caplog.text
    assert not any(words in caplog.text + repr(seen) for words in (WORDS, "secret"))


@pytest.mark.parametrize("settings", [UNPACED, {}], ids=["unpaced", "paced"])
def test_behind_a_gate_a_refusal_looks_exactly_like_a_replica_that_never_answers(settings):
    from sordino.replicas.protocol.refusal import RequestRefusedError

    def refuses(_):
        raise RequestRefusedError("top_k")

    async def seen(ready_s):
        replicas = Replicas(ScriptedEngine(ready_s))
        return await Front(make_plan(UPSTREAM | settings), PoolClient(replicas)).call(3)

    assert (run(seen(refuses)) == run(seen(lambda _: 10**6))) == (settings is not UNPACED)


def like_sglang(body):
    return body["repetition_penalty"] > 2


async def test_options_that_the_server_refuses_are_refused_before_admit(pool_of):
    def refuses(body):
        return like_sglang(body) or body["min_p"] > 0

    async with pool_of(PACED | {"give_up_s": 60}, {"refuses": refuses}) as pool:
        for field, value in ("repetition_penalty", 2.5), ("min_p", 0.1):
            error = (await pool.front.call(3, **{field: value})).error
            assert (error["kind"], error["field"], error["usage"]) == (Kind.INVALID, field, None)
        assert not pool.servers[0].bodies
        assert not (await pool.front.call(3, repetition_penalty=2.0, temperature=2.0)).error


@pytest.mark.parametrize(
    ("narrower", "asked"),
    [({"context": 100}, {}), ({"refuses": like_sglang}, {"repetition_penalty": 3.0})],
)
async def test_a_server_leaves_to_the_others_what_only_it_would_refuse(pool_of, narrower, asked):
    async with pool_of(UNPACED, {}, narrower) as pool:
        request = make_request([1] * 200, 3, **asked)
        wide, narrow = [
            [output.token.text async for output in backend.generate(request)]
            for backend in pool.replicas.backends.values()
        ]
    assert ("".join(wide), narrow, pool.servers[1].bodies) == (letters(200, 3), [], [])


async def test_a_grammar_is_never_dropped_by_a_server_that_was_not_yet_checked(pool_of):
    """The front promises nothing for a pool at zero replicas, and so sends any request."""
    async with pool_of(UNPACED, {}) as pool:
        with pytest.raises(Exception, match="response_format"):
            await anext(pool.front.engine.generate(make_request([1], 3, grammar='start: "a"')))
