import asyncio
import ssl

import grpc
import httpx
import pytest

from sordino.app.api.tls import check_certificates
from sordino.app.config.listen import Tls
from sordino.app.probe.grpc_target import GrpcTarget
from sordino.app.probe.openai_target import OpenAiTarget
from sordino.app.probe.targets import Ask
from sordino.app.protocol.errors import SetupError
from sordino.client import AsyncClient, SordinoError
from tests.app.front import Front, ScriptedEngine, make_plan
from tests.certificates import issue


@pytest.fixture
def pki(tmp_path):
    issue(tmp_path / "stranger", "client")
    return issue(tmp_path, "server", "client")


def listening(pki, **settings):
    tls = Tls(cert_file=pki / "server.pem", key_file=pki / "server.key", **settings)
    return Front(make_plan({"pace": "none"})).listening(tls=tls)


async def is_served(server, pki, identity=None, plain=False):
    """Over gRPC, and over HTTP."""
    context, pair = ssl.create_default_context(cafile=pki / "ca.pem"), []
    if identity:
        context.load_cert_chain(identity / "client.pem", identity / "client.key")
        pair = [(identity / f"client.{kind}").read_bytes() for kind in ("key", "pem")]
    credentials = grpc.ssl_channel_credentials((pki / "ca.pem").read_bytes(), *pair)
    try:
        async with AsyncClient(server.grpc_address, "a", None if plain else credentials) as client:
            over_grpc = bool((await client.complete("hi", max_tokens=1)).finish_reason)
    except SordinoError:
        over_grpc = False
    url = server.http_url.replace("https", "http") if plain else server.http_url
    try:
        async with httpx.AsyncClient(verify=context) as client:
            return over_grpc, (await client.get(f"{url}/health")).is_success
    except (httpx.TransportError, ssl.SSLError):
        return over_grpc, False


async def test_both_transports_take_tls_and_nothing_else(pki):
    async with listening(pki) as server:
        assert await is_served(server, pki) == (True, True)
        assert await is_served(server, pki, plain=True) == (False, False)


async def test_client_certificates_are_required_once_an_authority_is_named(pki):
    async with listening(pki, client_ca_file=pki / "ca.pem") as server:
        assert await is_served(server, pki, identity=pki) == (True, True)
        assert await is_served(server, pki) == (False, False)
        assert await is_served(server, pki, identity=pki / "stranger") == (False, False)


async def test_the_probe_reads_the_same_over_both_transports(pki):
    async with listening(pki) as server:
        for target in (
            GrpcTarget(server.grpc_address, "m", "a", True, pki / "ca.pem"),
            OpenAiTarget(f"{server.http_url}/v1", "m", "a", pki / "ca.pem"),
        ):
            await target.negotiate()
            answer, standing = await target.send(Ask("hi", 4)), await target.standing()
            await target.close()
            assert (answer.tokens, answer.cached_tokens) == (4, 0)
            assert [frame.text for frame in answer.frames] == ["", "x", "", "x"]
            assert answer.frames[3].size > answer.frames[2].size == answer.frames[1].size > 0
            assert (standing.tenant, standing.bounded) == ("a", False)
            assert standing.queries_per_hour == pytest.approx(1024)


@pytest.mark.parametrize(
    ("key", "cause"), [("absent.key", "no file"), ("client.key", "belongs to")]
)
def test_a_bad_key_is_refused_at_the_start(pki, key, cause):
    with pytest.raises(SetupError, match=cause):
        check_certificates(Tls(cert_file=pki / "server.pem", key_file=pki / key))


async def test_certificates_are_renewed_under_a_running_stream_and_bad_ones_change_nothing(pki):
    def install(source, *names):
        for name in names:
            (live / name).write_bytes((source / name).read_bytes())

    class Unfinished(ScriptedEngine):
        async def generate(self, request):
            async for output in super().generate(request):
                if output.token.finish_reason and request.sampling.max_tokens > 1:
                    await renewed.wait()
                yield output

    renewed = asyncio.Event()
    newer, live = issue(pki / "newer", "server", "client"), issue(pki / "live")
    install(pki, "ca.pem", "server.pem", "server.key")
    tls = Tls(
        cert_file=live / "server.pem", key_file=live / "server.key", client_ca_file=live / "ca.pem"
    )
    front = Front(make_plan({"pace": "none"}), Unfinished())
    shown = [(pki / name).read_bytes() for name in ("ca.pem", "client.key", "client.pem")]
    async with (
        front.listening(tls=tls) as server,
        AsyncClient(server.grpc_address, "a", grpc.ssl_channel_credentials(*shown)) as client,
    ):
        await anext(stream := client.generate("hi", max_tokens=40))
        install(newer, "server.pem")
        with pytest.raises(SetupError, match="belongs to"):
            front.listeners.certificates.renew(tls)
        assert await is_served(server, pki, pki) == (True, True)
        assert await is_served(server, newer, newer) == (False, False)

        install(newer, "ca.pem", "server.key")
        front.listeners.certificates.renew(tls)
        assert await is_served(server, newer, newer) == (True, True)
        assert await is_served(server, newer, identity=pki) == (False, False)
        assert await is_served(server, newer) == (False, False)
        renewed.set()
        assert [each async for each in stream][-1].usage.completion_tokens == 40
