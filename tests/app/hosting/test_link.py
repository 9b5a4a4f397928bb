"""The link between an ingress and a replica, over real sockets."""

import asyncio
import contextlib
import secrets
import ssl

import pytest

from sordino.app.hosting import link
from sordino.app.hosting.identity import Identity
from sordino.app.hosting.link import CallerLink, LinkServer, RemoteError
from sordino.replicas.pool.client import in_frames
from tests.replicas.models import make_request, random_prompt, save_tiny, start


class Roster(list):
    async def add(self, certificate):
        self.append(certificate)

    async def read(self):
        return self


@contextlib.asynccontextmanager
async def linked(handler):
    server = LinkServer(handler, Identity(), roster := Roster())
    await server.start("127.0.0.1")
    server.new_caller = lambda endpoint: CallerLink(endpoint, Identity(), roster)
    with contextlib.closing(server.new_caller(server.endpoint)) as caller:
        yield server, caller
    await server.drain()


@contextlib.asynccontextmanager
async def tapped(endpoint):
    """Yields an endpoint that leads to this one, and all the bytes that pass either way."""

    async def copy(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            while data := await reader.read(2**16):
                passed.extend(data)
                writer.write(data)

    async def relay(reader, writer):
        far_reader, far_writer = await asyncio.open_connection(*endpoint[:2])
        await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))

    passed = bytearray()
    with contextlib.closing(await asyncio.start_server(relay, "127.0.0.1", 0)) as tap:
        yield endpoint._replace(port=tap.sockets[0].getsockname()[1]), passed


async def answers(caller, request):
    return [each async for each in caller.call(request)]


async def echo(request):
    yield request, False


async def test_calls_begin_in_order_and_each_gets_its_own_answers_however_large():
    async def noting(request):
        begun.append(request)
        yield request, False

    begun, requests = [], [*range(50), secrets.token_bytes(3_000_000), *range(50)]
    async with linked(noting) as (_, caller):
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
        await answers(server.new_caller(server.endpoint), None)


async def test_a_failure_crosses_by_its_type_alone(caplog):
    async def failing(request):
        raise KeyError(request)
        yield

    async with linked(failing) as (_, caller):
        with pytest.raises(RemoteError, match=r"^KeyError$"):
            await answers(caller, "a " + "prompt")
    assert "KeyError" in caplog.text and "a prompt" not in caplog.text


async def test_neither_a_request_nor_an_answer_shows_on_the_network():
    prompt = "canary " * 1000
    async with linked(echo) as (server, _), tapped(server.endpoint) as (endpoint, passed):
        with contextlib.closing(server.new_caller(endpoint)) as caller:
            assert await answers(caller, prompt) == [prompt]
    assert len(passed) > 2 * len(prompt)
    assert b"canary" not in passed


@pytest.mark.parametrize("stranger", [None, "caller", "server"])
async def test_no_request_is_sent_unless_each_side_holds_the_key_that_the_other_expects(stranger):
    async def noting(request):
        heard.append(request)
        yield request, False

    heard = []
    async with linked(noting) as (server, _):
        if stranger == "caller":  # it knows all that is public, and cannot join the roster
            caller = CallerLink(server.endpoint, Identity(), Roster())
        else:
            expected = Identity() if stranger == "server" else server.endpoint
            caller = server.new_caller(server.endpoint._replace(certificate=expected.certificate))
        refused = pytest.raises(ConnectionRefusedError) if stranger else contextlib.nullcontext()
        with contextlib.closing(caller), refused:
            await answers(caller, "hello")
    assert heard == ([] if stranger else ["hello"])


@pytest.mark.parametrize("has_tls", [False, True])
async def test_a_client_with_no_certificate_is_dropped_and_others_are_served(has_tls, caplog):
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
    async with linked(echo) as (server, caller):
        address = server.endpoint[:2]
        reader, writer = await asyncio.open_connection(*address, ssl=tls if has_tls else None)
        with contextlib.closing(writer), contextlib.suppress(OSError):
            writer.write(b"GET / HTTP/1.1\r\n\r\n")
            assert await reader.read() == b""
        assert await answers(caller, "hello") == ["hello"]
        assert len(server.links) == 1
    assert not caplog.text


async def test_a_caller_that_is_known_can_connect_again_while_the_roster_cannot_be_read():
    identity, roster = Identity(), Roster()
    await (server := LinkServer(echo, Identity(), roster)).start("127.0.0.1")
    for reachable in (roster, Roster()):
        with contextlib.closing(CallerLink(server.endpoint, identity, reachable)) as caller:
            assert await answers(caller, "hello") == ["hello"]
        roster.clear()
    await server.drain()


async def test_a_value_that_cannot_cross_fails_only_its_own_call():
    async def answering(request):
        yield {"odd": object(), "misfit": ["no output"]}.get(request, request), False

    async with linked(answering) as (_, caller):
        calls = [answers(caller, each) for each in (object(), "odd", "misfit", ["no output"], 7)]
        results = await asyncio.gather(*calls, return_exceptions=True)
    kinds = [type(each).__name__ for each in results[:-1]]
    assert kinds == ["TypeError", "RemoteError", "ValidationError", "RemoteError"]
    assert results[-1] == [7]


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
    def counted(data):
        messages.append(len(items := decode_message(data)))
        return items

    messages, decode_message = [], link._decode_message
    monkeypatch.setattr(link, "_decode_message", counted)
    requests = [make_request(random_prompt(4, n), 30, ignore_eos=True) for n in range(16)]
    with start(save_tiny(tmp_path)) as worker:
        async with linked(lambda each: in_frames(worker.generate(each), each)) as (_, caller):
            seen = await asyncio.gather(*(answers(caller, each) for each in requests))
    steps = {step[0] for frames in seen for frame in frames for *_, step in frame}
    assert sum(map(len, seen)) == 16 * 30
    # The server's greeting, the calls, the steps, and each one's end.
    assert len(messages) <= 2 + len(steps) + 16 < 100
