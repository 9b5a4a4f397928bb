"""The link between an ingress and a replica, over real sockets."""

import asyncio
import contextlib
import pickle
import secrets
from types import SimpleNamespace

import pytest

from sordino.app.hosting import link
from sordino.app.hosting.link import CallerLink, LinkServer, RemoteError
from sordino.replicas.pool.client import in_frames
from tests.certificates import issue
from tests.replicas.models import make_request, random_prompt, save_tiny, start


@contextlib.asynccontextmanager
async def linked(handler):
    await (server := LinkServer(handler)).start("127.0.0.1")
    with contextlib.closing(CallerLink(server.endpoint)) as caller:
        yield server, caller
    await server.drain()


async def answers(caller, request):
    return [each async for each in caller.call(request)]


async def counting(request):
    for n in range(request):
        yield n, False


async def test_calls_begin_in_order_and_each_gets_its_own_answers_however_large():
    async def echo(request):
        begun.append(request)
        yield request, False

    begun, requests = [], [*range(50), secrets.token_bytes(3_000_000), *range(50)]
    async with linked(echo) as (_, caller):
        seen = await asyncio.gather(*(answers(caller, each) for each in requests))
    assert (begun, seen, caller.calls) == (requests, [[each] for each in requests], {})


@pytest.mark.parametrize("turns", range(1, 6))
async def test_a_caller_that_leaves_in_any_turn_of_the_loop_leaves_nothing_running(turns):
    async def endless(request):
        if request == "for ever":
            await asyncio.Event().wait()
        yield request, False

    async with linked(endless) as (server, caller):
        await answers(caller, "connect")
        leaving = asyncio.create_task(answers(caller, "for ever"))
        for _ in range(turns):
            await asyncio.sleep(0)
        leaving.cancel()
        await asyncio.wait([leaving])
        for _ in range(2):
            await answers(caller, "after it")
        assert not server.tasks


async def test_a_lost_link_ends_its_calls_on_both_sides_and_says_whether_they_were_sent():
    async def endless(_):
        yield "begun", False
        await asyncio.Event().wait()

    async with linked(endless) as (server, caller):
        await anext(call := caller.call(None))
        caller._transport.abort()
        with pytest.raises(ConnectionResetError):
            await anext(call)
    with pytest.raises(ConnectionRefusedError):
        await answers(CallerLink(server.endpoint), None)


async def test_a_failure_crosses_by_its_type_alone(caplog):
    async def failing(request):
        raise KeyError(request)
        yield

    async with linked(failing) as (_, caller):
        with pytest.raises(RemoteError, match=r"^KeyError$"):
            await answers(caller, "a " + "prompt")
    assert "KeyError" in caplog.text and "a prompt" not in caplog.text


@pytest.mark.parametrize("wrong", [None, "callers_secret", "servers_secret"])
async def test_nothing_is_sent_or_unpickled_until_both_sides_have_shown_their_secrets(wrong):
    async def noting(request):
        heard.append(request)
        yield request, False

    heard = []
    async with linked(noting) as (server, _):
        endpoint = server.endpoint._replace(**{wrong: secrets.token_hex(32)} if wrong else {})
        with (
            contextlib.closing(CallerLink(endpoint)) as caller,
            contextlib.suppress(ConnectionRefusedError),
        ):
            await answers(caller, "hello")
        reader, writer = await asyncio.open_connection(*endpoint[:2])
        message = pickle.dumps([(0, 0, "unasked")])
        writer.write(bytes(32) + len(message).to_bytes(4) + message)
        with contextlib.suppress(ConnectionResetError):
            assert await reader.read() == b""
        writer.close()
    assert heard == ([] if wrong else ["hello"])


@pytest.mark.parametrize("caller_has_tls", [True, False])
async def test_it_is_encrypted_where_rays_own_traffic_is(caller_has_tls, tmp_path, monkeypatch):
    issue(tmp_path, "node")
    for name, value in {
        "SERVER_CERT": "node.pem",
        "SERVER_KEY": "node.key",
        "CA_CERT": "ca.pem",
    }.items():
        monkeypatch.setenv(f"RAY_TLS_{name}", str(tmp_path / value))
    monkeypatch.setenv("RAY_USE_TLS", "1")
    async with linked(counting) as (_, caller):
        monkeypatch.setenv("RAY_USE_TLS", str(int(caller_has_tls)))
        with contextlib.nullcontext() if caller_has_tls else pytest.raises(ConnectionRefusedError):
            assert await answers(caller, 2) == [0, 1]


async def test_answers_that_can_wait_leave_together():
    async def unhurried(_):
        for n in range(5):
            yield n, True
            await asyncio.sleep(0)

    async with linked(unhurried) as (_, caller):
        await anext(call := caller.call(None))
        assert not caller.calls
        assert [each async for each in call] == [1, 2, 3, 4]


async def test_a_server_that_drains_shows_life_and_stops_only_once_all_is_sent():
    async def unhurried(_):
        yield 0, False
        await finish.wait()
        yield 1, True

    finish = asyncio.Event()
    async with linked(unhurried) as (server, caller):
        await anext(call := caller.call(None))
        heard_s, draining = caller.heard_s, asyncio.create_task(server.drain())
        while caller.heard_s == heard_s:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        finish.set()
        await draining
        for each in server.links:
            each._transport.close()
        assert [each async for each in call] == [1]


async def test_a_step_of_the_real_engine_is_one_message_for_all_its_streams(tmp_path, monkeypatch):
    def loads(data):
        messages.append(len(items := pickle.loads(data)))
        return items

    messages = []
    monkeypatch.setattr(link, "pickle", SimpleNamespace(loads=loads, dumps=pickle.dumps))
    requests = [make_request(random_prompt(4, n), 30, ignore_eos=True) for n in range(16)]
    with start(save_tiny(tmp_path)) as worker:
        async with linked(lambda each: in_frames(worker.generate(each), each)) as (_, caller):
            seen = await asyncio.gather(*(answers(caller, each) for each in requests))
    steps = {step[0] for frames in seen for frame in frames for *_, step in frame}
    assert sum(map(len, seen)) == 16 * 30
    assert len(messages) <= 1 + len(steps) + 16 < 100  # the calls, the steps, and each one's end
