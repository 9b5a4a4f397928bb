"""Past a limit, a refusal names its cause and comes before the costly work."""

import asyncio
import contextlib
import json
import socket

import grpc
import httpx
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic_core import from_json

from sordino.app.api.http import connections
from sordino.app.api.ports import bind, free_ports
from sordino.app.config.listen import Listen
from sordino.app.protocol import json_input, limits
from sordino.app.protocol.errors import ApiError
from sordino.app.protocol.json_input import read_json
from sordino.app.release import outbox
from sordino.client import AsyncClient, SordinoError
from sordino.metering.bound import permits
from sordino.v1 import inference_pb2 as pb
from tests.app.front import Front, ScriptedEngine, make_plan
from tests.virtual_clock import use_idle_clock

HEAD = b"POST /v1/completions HTTP/1.1\r\nhost: h\r\nauthorization: Bearer a\r\n"
HEALTH = b"GET /health HTTP/1.1\r\nhost: h\r\n\r\n"
KEYED_HEALTH = HEALTH.replace(b"\r\n\r\n", b"\r\nauthorization: Bearer a\r\n\r\n")
USER = {"role": "user", "content": "Hi"}
FUNCTION = {"name": "f", "arguments": json.dumps({"a": [0] * 20_000})}
CALLER = {"role": "assistant", "tool_calls": [{"id": "c", "function": FUNCTION}]}


@contextlib.asynccontextmanager
async def serving(engine=None, tenant=None, longest_token_bytes=1, **listen):
    use_idle_clock()
    tenants = {"a": tenant} if tenant else {"a": {}, "b": {}}
    plan = make_plan({"pace": "none"}, tenants, longest_token_bytes=longest_token_bytes)
    front = Front(plan, engine)
    async with front.listening(**listen) as front.at, contextlib.AsyncExitStack() as stack:

        async def connect(data=b""):
            (own := socket.socket()).setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            own.connect(("127.0.0.1", httpx.URL(front.at.http_url).port))
            reader, writer = await asyncio.open_connection(sock=own)
            stack.callback(lambda: writer.transport.abort())  # and keeps the writer alive
            writer.write(data)
            return reader, writer

        front.connect = connect
        front.http = await stack.enter_async_context(
            httpx.AsyncClient(
                base_url=front.at.http_url, headers={"authorization": "Bearer a"}, timeout=60
            )
        )
        front.grpc = await stack.enter_async_context(
            grpc.aio.insecure_channel(front.at.grpc_address)
        )
        async with asyncio.timeout(60):  # only so that a hang fails
            yield front


async def until_closed(reader):
    with contextlib.suppress(ConnectionError):
        return await reader.read()
    return b""


async def refusal_of(call):
    with pytest.raises(grpc.aio.AioRpcError) as refusal:
        await call
    return refusal.value.code().name, refusal.value.details()


def has_peer(writer):
    """Whether the server still has its end of this connection. One port alone may be another's."""
    ends = writer.get_extra_info("peername"), writer.get_extra_info("sockname")
    return any((each.laddr, each.raddr) == ends for each in psutil.Process().net_connections())


def posting(body):
    return HEAD + b"content-length: %d\r\n\r\n%s" % (len(body), body)


def method(name, service="InferenceService"):
    return f"/sordino.v1.{service}/{name}"


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b"[" * 65 + b"]" * 65, 400, "body: is nested more than 64 deep"),
        (b"[" + b"[]," * 10**6 + b"[]]", 413, "body: holds more than 54096 values"),
        (b'{"seed": 1' + b"0" * 100 + b"}", 400, "body: has a number of more than 100 digits"),
        (b" " * (2**22 + 1), 413, "body: is larger than 4194304 bytes"),
        ({"messages": [USER] * 4097}, 400, "messages: List should have at most 4096"),
        ({"messages": [USER], "stop": ["x"] * 17}, 400, "stop: List should have at most 16"),
        ({"messages": [USER], "stop": "x" * 257}, 400, "stop.0: String should have at most 256"),
        ({"messages": [USER]} | dict.fromkeys(map(str, range(99)), 1), 400, "more than 64 fields"),
        ({"messages": [CALLER] * 3}, 413, "messages: holds more than 50000 values"),
        ({"messages": [USER], "tool_choice": "any"}, 400, "tool_choice: must be auto, none"),
    ],
    ids=range(10),
)
async def test_a_body_past_a_limit(body, status, cause):
    async with serving() as front:
        content = body if isinstance(body, bytes) else json.dumps(body)
        reply = await front.http.post("/v1/chat/completions", content=content)
        assert (reply.status_code, front.charged().total()) == (status, 0)
        assert cause in reply.json()["error"]["message"]
        at_the_limits = {"messages": [USER] * 4096, "stop": ["y" * 256] * 16, "max_tokens": 1}
        assert (await front.http.post("/v1/chat/completions", json=at_the_limits)).is_success


@settings(derandomize=True, database=None, deadline=None)
@given(texts=st.lists(st.text('"\\[{,1'), min_size=1), slice_bytes=st.integers(1, 9))
def test_what_is_inside_a_string_never_counts(texts, slice_bytes):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_input, "_SLICE_BYTES", slice_bytes)
        patch.setattr(limits, "JSON_DEPTH", 1)
        assert read_json(json.dumps(texts).encode(), "f", len(texts)) == texts
        with pytest.raises(ApiError, match="values"):
            read_json(json.dumps([*texts, 1, 2]).encode(), "f", len(texts))


@pytest.mark.parametrize(
    ("message", "code", "cause"),
    [
        (b"\x1a\x00" * 10**5, "INVALID_ARGUMENT", "request: holds more than 54096 values"),
        (b"\x22\xc0\x9a\x0c" + b"\x32\x00" * 10**5, "INVALID_ARGUMENT", "54096 values"),
        (b"\x32\xc0\x9a\x0c" + b"\x01" * 200_000, "INVALID_ARGUMENT", "54096 values"),
        (b"\x1a\x00" * 4097, "INVALID_ARGUMENT", "messages: may be 4096 at most"),
        (b"\x12\x01\xff", "INVALID_ARGUMENT", "request: is not a GenerateRequest"),
        (
            pb.GenerateRequest(prompt="x" * 2**22).SerializeToString(),
            "RESOURCE_EXHAUSTED",
            "larger",
        ),
    ],
    ids=range(6),
)
async def test_a_message_past_a_limit(message, code, cause):
    async with serving() as front:
        for compression in (None, grpc.Compression.Gzip):
            call = front.grpc.unary_unary(method("Complete"))
            metadata = [("authorization", "Bearer a")]
            found = await refusal_of(call(message, metadata=metadata, compression=compression))
            assert (found[0], cause in found[1]) == (code, True), found
        assert front.charged().total() == 0


@pytest.mark.parametrize(
    "name", [method("Generate"), method("GetBudget"), method("AddTenant", "AdminService")]
)
async def test_a_key_is_checked_before_a_message_is_waited_for(name):
    async with serving() as front:
        call = front.grpc.stream_unary(name)(metadata=[("authorization", "Bearer wrong")])
        assert (await refusal_of(call))[0] == "UNAUTHENTICATED"


async def test_a_large_call_with_a_bad_key_hears_why():
    async with serving() as front, AsyncClient(front.at.grpc_address, "wrong") as stranger:
        with pytest.raises(SordinoError, match="UNAUTHENTICATED"):
            await stranger.complete("x" * 10**6)
        headers = {"authorization": "Bearer wrong"}
        reply = await front.http.post("/v1/completions", content=b" " * 10**7, headers=headers)
        assert reply.status_code == 401


@pytest.mark.parametrize(
    ("sent", "answer"),
    [
        (HEAD + b"content-length: 4194305\r\nconnection: close\r\n\r\n", b"body_too_large"),
        (HEAD + b"x: y\r\n" * 99 + b"\r\n", b"more than 100 headers"),
        (HEAD + b"x: " + b"y" * 33_000 + b"\r\n\r\n", b"16384 bytes"),
        (HEAD + b"transfer-encoding: chunked\r\n\r\n" + b"1\r\n \r\n" * 999, b"too small"),
        (b"\x16\x03\x01 not HTTP\r\n\r\n", b"is not HTTP/1.1"),
    ],
    ids=range(5),
)
async def test_a_request_that_is_refused_from_its_first_bytes(sent, answer):
    async with serving() as front:
        reader, _ = await front.connect(sent)
        assert answer in await until_closed(reader)


async def test_chunks_of_a_usual_size_and_pipelined_requests_are_served():
    async def chunks():
        yield b'{"prompt": "Hi", "max_tokens": 1'
        for _ in range(2000):
            yield b" " * 512
        yield b"}"

    async with serving() as front:
        assert (await front.http.post("/v1/completions", content=chunks())).is_success
        reader, _ = await front.connect(HEALTH * 700)
        for _ in range(700):
            await reader.readuntil(b'{"status":"ok"}')


async def test_slow_senders_are_cut_off(monkeypatch):
    monkeypatch.setattr(limits, "SEND_S", 1)
    async with serving() as front:
        silent, half_a_head, half_a_body = [
            (await front.connect(sent))[0]
            for sent in (b"", HEAD, HEAD + b"content-length: 9\r\nconnection: close\r\n\r\n{")
        ]
        call = front.grpc.stream_unary(method("Complete"))(metadata=[("authorization", "Bearer a")])
        assert await refusal_of(call) == ("INVALID_ARGUMENT", "request: did not arrive within 1 s")
        assert b"body: did not arrive within 1 s" in await until_closed(half_a_body)
        assert await until_closed(silent) == await until_closed(half_a_head) == b""


async def test_a_full_server_drops_an_idle_connection_and_else_says_that_it_is_full():
    streaming = posting(b'{"prompt": "Hi", "stream": true}')
    async with serving(ScriptedEngine(lambda _: 999), max_connections=2) as front:
        idle, _ = await front.connect(KEYED_HEALTH)
        await idle.readuntil(b'"ok"}')
        for _ in range(2):
            assert b"200" in await (await front.connect(streaming))[0].readline()
        assert await until_closed(idle) == b""
        reply = await front.http.get("/health")
        assert (reply.status_code, reply.json()["error"]["code"]) == (503, "too_many_connections")
        assert front.engine.running == 2
        assert b'reason="too_many_connections"} 1' in front.recorder.metrics.scrape()


async def test_bad_keys_that_are_held_back_keep_nobody_out_and_end_with_their_connections(
    monkeypatch, caplog
):
    monkeypatch.setattr(permits, "CALL_S", 999)
    monkeypatch.setattr(permits, "PATIENCE_S", 999)
    async with serving(max_connections=5) as front:
        wrong = {"authorization": "wrong"}
        assert (await front.http.get("/v1/nothing", headers=wrong)).status_code == 404
        asking = b"GET /x HTTP/1.1\r\nhost: h\r\nauthorization: wrong\r\n\r\n"
        before = len(asyncio.all_tasks())
        readers = [(await front.connect(asking))[0] for _ in range(50)]
        assert await until_closed(readers[44]) == b""
        assert (await front.http.post("/v1/completions", json={"prompt": "Hi"})).is_success
        assert before < len(asyncio.all_tasks()) <= before + 5
    assert "ASGI" not in caplog.text


async def test_requests_cannot_be_pipelined_faster_than_they_are_served():
    request = posting(b'{"prompt": "Hi", "max_tokens": 1}')
    async with serving() as front:
        reader, _ = await front.connect(request * 200_000)
        assert (await until_closed(reader)).count(b"HTTP/1.1 200") < 1000


@pytest.mark.parametrize("stream", [b"true", b"false"])
async def test_a_client_that_never_reads_is_dropped_and_holds_nothing(monkeypatch, stream):
    for module in (limits, outbox):
        monkeypatch.setattr(module, "BLOCKED_READER_S", 1)
    body = b'{"prompt": "Hi", "max_tokens": 4000, "stream": %s}' % stream
    tenant = {"sensitive": True}  # whose padding outgrows the kernel's buffers
    async with serving(tenant=tenant, longest_token_bytes=600) as front:
        reader, writer = await front.connect(posting(body))
        await reader.readline()
        assert has_peer(writer)
        while has_peer(writer) or front.ledger.holds:  # noqa: ASYNC110
            await asyncio.sleep(0.05)
        assert (front.charged()["queries"], front.engine.running) == (1, 0)


@pytest.mark.parametrize("opening", [b"", HEALTH, KEYED_HEALTH.replace(b"Bearer a", b"Bearer b")])
@pytest.mark.slow
async def test_a_caller_cannot_count_others_connections_by_opening_its_own(monkeypatch, opening):
    async def opened_before_one_is_lost(busy, idle):
        async with serving(ScriptedEngine(lambda _: 999), max_connections=12) as front:
            for _ in range(busy):
                await (await front.connect(posting(b'{"prompt": "Hi", "stream": true}')))[
                    0
                ].readline()
            for _ in range(idle):
                await (await front.connect(KEYED_HEALTH))[0].readuntil(b'"ok"}')
            own = []
            while all(map(has_peer, own)):
                reader, writer = await front.connect(opening)
                await reader.readuntil(b'"ok"}') if opening else await asyncio.sleep(0.02)
                own.append(writer)
            return len(own)

    monkeypatch.setattr(connections, "_NEW_FOR_S", 999)
    counts = [await opened_before_one_is_lost(*others) for others in ((0, 0), (5, 0), (1, 3))]
    assert counts == [counts[0]] * 3
    assert 3 < counts[0] <= 13


async def test_flex_requests_that_wait_cannot_take_the_connections_that_others_need():
    flex = posting(b'{"prompt": "Hi", "stream": true, "service_tier": "flex"}')
    tenant = {"budget": {"concurrent": 1}}
    async with serving(ScriptedEngine(lambda _: 999), tenant, max_connections=6) as front:
        await (await front.connect(flex))[0].readline()
        readers = []
        for _ in range(8):
            readers.append((await front.connect(flex))[0])
            await asyncio.sleep(0.05)
        assert await until_closed(readers[0]) == b""
        assert (await front.http.get("/v1/budget")).is_success
        assert front.engine.running == 1


async def test_a_connection_that_stays_silent_joins_the_keyless(monkeypatch):
    monkeypatch.setattr(connections, "_NEW_FOR_S", 0.01)
    async with serving(max_connections=8) as front:
        readers = [(await front.connect())[0] for _ in range(3)]
        async with asyncio.timeout(limits.SEND_S / 2):
            assert await until_closed(readers[0]) == b""
        assert not readers[2].at_eof()


def test_no_string_of_one_body_is_kept_for_the_next():
    body = b'{"rare_name": "rare value"}'
    for parse, is_kept in ((from_json, True), (lambda text: read_json(text, "body"), False)):
        (one,), (other,) = parse(body).items(), parse(body).items()
        assert [a is b for a, b in zip(one, other, strict=True)] == [is_kept] * 2


def test_a_chosen_port_is_kept_from_other_sockets_until_the_ingress_listens():
    listen = free_ports(Listen(grpc_port=0, http_port=0))
    with socket.socket() as other, pytest.raises(OSError, match="in use"):
        other.bind((listen.host, listen.http_port))
    bind(listen, "http_port").close()
