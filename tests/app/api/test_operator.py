"""What may listen beyond loopback, and the operator's port."""

import ssl

import httpx
import pytest

from sordino.app.api.ports import free_ports
from sordino.app.config.loading import read_config
from sordino.app.protocol.errors import SetupError
from sordino.metering.directory.keys import hash_key
from tests.app.front import Front, make_plan
from tests.certificates import issue
from tests.server import config_of

TLS = {"tls": {"cert_file": "tls.crt", "key_file": "tls.key"}}
METRICS = {"metrics_host": "0.0.0.0", "metrics_port": 9464}
TOKEN = {"metrics_token_env": "METRICS_TOKEN"}


def read(folder, listen):
    return read_config(config_of("a/model", {"a": {}}, listen=listen), folder, "the test").listen


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "10.1.2.3", "front-1", "0"])
def test_beyond_loopback_it_needs_tls_or_to_be_told_otherwise(tmp_path, host):
    with pytest.raises(SetupError, match=r"Write `tls: .*or `plaintext: true`"):
        read(tmp_path, {"host": host})
    assert read(tmp_path, {"host": host} | TLS).tls
    assert read(tmp_path, {"host": host, "plaintext": "true"}).plaintext


@pytest.mark.parametrize("host", ["127.0.0.1", "127.0.0.2", "::1", "localhost"])
def test_on_loopback_it_needs_nothing(tmp_path, host):
    listen = read(tmp_path, {"host": host, "metrics_host": host, "metrics_port": 9464})
    assert (listen.host, listen.metrics_use_tls) == (host, False)


@pytest.mark.parametrize(
    ("listen", "cause"),
    [
        (METRICS | TLS, "Write `metrics_token_env: METRICS_TOKEN`"),
        (METRICS | {"plaintext": True}, "Write `metrics_token_env: METRICS_TOKEN`"),
        (METRICS | TOKEN, "in clear"),
        (TLS | {"plaintext": True}, "not both"),
        ({"metrics_token_env": "sk-the-token"}, "name of an environment variable"),
    ],
)
def test_metrics_beyond_loopback_need_a_token_which_must_not_cross_in_clear(
    tmp_path, listen, cause
):
    with pytest.raises(SetupError, match=cause):
        read(tmp_path, listen)


async def test_only_the_token_opens_the_metrics_and_no_client_certificate_is_asked(
    tmp_path, monkeypatch
):
    def with_token(listen):
        return free_ports(listen.with_metrics_token(hash_key("the token")))

    monkeypatch.setattr("tests.app.front.free_ports", with_token)
    pki = issue(tmp_path, "server")
    files = {"cert_file": "server.pem", "key_file": "server.key", "client_ca_file": "ca.pem"}
    tls = {setting: pki / name for setting, name in files.items()}
    # It is loopback in fact, in a spelling that the config does not take for that.
    metrics = {"metrics_host": "127.1", "metrics_port": 0} | TOKEN
    async with (
        Front(make_plan({"pace": "none"})).listening(tls=tls, **metrics) as server,
        httpx.AsyncClient(verify=ssl.create_default_context(cafile=pki / "ca.pem")) as client,
    ):
        url = server.metrics_url.replace("127.1", "127.0.0.1")
        for shown in (
            "",
            "Bearer",
            "Bearer a",
            "Basic the token",
            f"Bearer {hash_key('the token')}",
        ):
            answer = await client.get(url, headers={"authorization": shown} if shown else {})
            assert (answer.status_code, "sordino_" in answer.text) == (401, False)
        answer = await client.get(url, headers={"authorization": "Bearer the token"})
        assert (url[:6], "sordino_ledger_up" in answer.text) == ("https:", True)
        assert (await client.get(url.replace("metrics", "health"))).is_success
        with pytest.raises((httpx.TransportError, ssl.SSLError)):  # the API still asks for one
            await client.get(f"{server.http_url}/health")
