import asyncio
import csv
import json
import threading
from email.utils import formatdate
from html.parser import HTMLParser
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from typer.testing import CliRunner

from sordino.app.cli.commands import cli
from sordino.app.probe.openai_target import _retry_after_s
from sordino.metering.directory.keys import hash_key
from sordino.metering.store import connect
from tests.app.front import Front, make_plan
from tests.certificates import issue

AUDITS = Path(__file__).parents[4] / "shared" / "data" / "cache-timings"
KEYS = {"A": "sk-victim-canary", "B": "sk-observer-canary"}
MARKUP = "<script>alert(1)</script><img src=x onerror=alert(2)>\x1b[2J"


def probe(*args):
    return CliRunner().invoke(cli, ["probe", *map(str, args)], env=KEYS)


def analysed(tmp_path, content, *args):
    (path := tmp_path / "t.csv").write_bytes(content)
    result = probe("--timings", path, "--json", out := tmp_path / "out.json", *args)
    return result, json.loads(out.read_text()) if out.exists() else None


def tags_of(path):
    tags = []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.feed(path.read_text())
    return tags


@pytest.mark.skipif(not AUDITS.exists(), reason="the published cache audits are not here")
def test_published_audits_come_out_as_their_authors_found(tmp_path):
    verdicts = {True: [], False: []}
    for row in csv.DictReader((AUDITS / "index.csv").read_text().splitlines()):
        result, _ = analysed(tmp_path, (AUDITS / row["file"]).read_bytes())
        if not 1e-8 <= (p_value := float(row["published_ks_p_value"])) <= 0.1:
            verdicts[p_value < 1e-8].append(result.exit_code)
    assert verdicts == {True: [1] * 7, False: [0] * 7}


CLEAN = "arm,seconds\n" + "".join(f"hit,0.{10 + n}\nmiss,0.{50 + n}\n" for n in range(30))
SAVED = {
    "excel": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "german": CLEAN.replace(",", ";").replace(".", ","),
    "tabs": CLEAN.replace(",", "\t"),
    "typed": CLEAN.replace(",", " , ").replace("arm", "Arm"),
    "titled": "Audit of May,\n,\n" + CLEAN + ",\n\n",
    "wider": "".join(f'x,{line},"a, b"\n' for line in CLEAN.splitlines()),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_file_from_a_spreadsheet_reads_like_a_clean_one(tmp_path, form):
    _, clean = analysed(tmp_path, CLEAN.encode())
    result, report = analysed(tmp_path, SAVED[form].encode())
    assert result.exit_code == 1
    assert report["channels"] == clean["channels"]
    assert report["channels"]["timings"]["medians"] == [0.245, 0.645]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (b"", "no header row"),
        (b"arm,ms\na,1\n", "no header row"),
        (CLEAN.replace(".", ",").encode(), "line 2 has more cells"),
        (f"{CLEAN}hit,#N/A\n".encode(), "line 62: seconds must be a number"),
        (f"{CLEAN}hit,nan\n".encode(), "line 62"),
        (f"{CLEAN}hit,-1\n".encode(), "line 62"),
        (f"{CLEAN},1\n".encode(), "line 62 has no arm"),
        (f"{CLEAN}Hit,1\n".encode(), "1 of 'Hit'"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(tmp_path, content, cause):
    result, report = analysed(tmp_path, content)
    assert (result.exit_code, report) == (2, None)
    assert cause in result.output


def test_rows_grouped_by_arm_get_a_warning_about_drift(tmp_path):
    grouped = "\n".join(sorted(CLEAN.splitlines()))
    assert "grouped by arm" in analysed(tmp_path, grouped.encode())[0].output
    assert "grouped by arm" not in analysed(tmp_path, CLEAN.encode())[0].output


def test_an_arms_name_stays_text_and_the_page_fetches_nothing(tmp_path):
    page = tmp_path / "report.html"
    result, _ = analysed(tmp_path, CLEAN.replace("hit", MARKUP).encode(), "--html", page)
    assert "\x1b" not in result.output
    assert "&lt;script&gt;" in page.read_text()
    tags = tags_of(page)
    assert "script" not in dict(tags)
    links = [each[name] for _, each in tags for name in ("src", "href") if name in each]
    assert {link[:5] for link in links} == {"data:", "#timi"}


@pytest.fixture
def mock():
    """Has only the chat route, knows no `ignore_eos`, and pads nothing."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.reply(404, "no")

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["content-length"])))
            server.paths.append(self.path)
            if reply := server.script.get(len(server.paths)):
                return None if reply == "hang up" else self.reply(*reply)
            if self.path != "/v1/chat/completions" or "ignore_eos" in body:
                return self.reply(400, "no")
            deltas = [{"role": "assistant"}, *({"content": "x" * n} for n in (1, 1, 9, 1))]
            events = [json.dumps({"choices": [{"delta": delta}]}) for delta in deltas]
            return self.reply(200, "".join(f"data: {each}\r\n\r\n" for each in [*events, "[DONE]"]))

        def reply(self, status, body, headers=()):
            self.send_response(status)
            for header in headers:
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body.encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.paths, server.script = [], {}
        server.args = ["--url", f"http://127.0.0.1:{server.server_port}", "--model", "m"]
        server.args += ["--victim-key-env", "A", "--observer-key-env", "B", "--channel", "size"]
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_another_server_is_probed_in_the_way_that_it_accepts(mock):
    mock.script[12] = (429, "slow down", [("retry-after", "0.2")])
    mock.script[15] = "hang up"
    result = probe(*mock.args, "--samples", 10)
    assert result.exit_code == 1, result.output
    assert "Sending 20 requests" in result.output
    assert "size: 20 of 20 requests" in result.output
    assert "waiting 0.2 s" in result.output
    assert len(mock.paths) == 2 * 4 + 20 + 2


def test_retry_after_may_be_a_date():
    assert 10**9 < _retry_after_s({"retry-after": formatdate(2**32, usegmt=True)}) < 2**32


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        ((500, MARKUP + KEYS["A"]), "answered 500"),
        ((429, MARKUP, [("x-should-retry", "false")]), "answered 429"),
        ((307, MARKUP, [("location", "/elsewhere")]), "answered 307"),
        ((200, f"data: {json.dumps({'error': MARKUP})}\n\n"), "A stream ended with"),
        ((200, "data: {broken\n\n"), "OpenAI's format"),
        ((200, MARKUP), "no tokens"),
    ],
)
def test_a_servers_failure_is_inconclusive_and_its_words_stay_text(mock, tmp_path, reply, cause):
    mock.script[10] = reply
    result = probe(*mock.args, "--html", page := tmp_path / "report.html")
    assert (result.exit_code, len(mock.paths)) == (2, 10)
    assert cause in result.output
    assert "\x1b" not in result.output
    assert KEYS["A"] not in result.output + page.read_text()
    assert not {"script", "img"} & dict(tags_of(page)).keys()


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["--channel", "cash"], "not one of cache"),
        (["--observer-key-env", "A"], "same key"),
        (["--observer-key-env", "UNSET_KEY"], "UNSET_KEY is not set"),
        (["--observer-key-env", KEYS["B"]], "of that name is not set"),
        (["--url", "127.0.0.1:8000"], "--url must look like"),
        (["--url", "http://me:secret@127.0.0.1"], "no password"),
        (["--json", "/no/such/folder/out.json"], "Cannot write"),
        (["--ca-file", "/no/such.pem"], "--ca-file"),
        (["--timings", "t.csv"], "Give either"),
    ],
)
def test_a_bad_argument_is_refused_before_anything_is_sent(mock, args, cause):
    result = probe(*mock.args, *args)
    assert (result.exit_code, mock.paths) == (2, [])
    assert cause in result.output


def test_there_is_no_default_target():
    assert probe().exit_code == 2


@pytest.mark.parametrize("transport", ["http", "grpc"])
async def test_one_service_key_can_act_as_both_tenants(redis_url, transport):
    keys = {"backend": {"key_sha256": hash_key(KEYS["A"]), "templates": ["trial"]}}
    plan = make_plan({"pace": "none"}, templates={"trial": {}}, service_keys=keys)
    async with connect(redis_url) as redis, (front := Front(plan, redis=redis)).listening() as at:
        url = at.http_url if transport == "http" else f"grpc://{at.grpc_address}"
        args = "--url", url, "--model", "m", "--victim-key-env", "A", "--observer-key-env", "A"
        args += "--channel", "cache", "--samples", 2, "--prompt-words", 8
        same, result = [
            await asyncio.to_thread(
                probe, *args, "--victim-tenant", "東京", "--observer-tenant", each
            )
            for each in ("東京", "trial 2")
        ]
    assert "have the same key" in same.stderr
    assert "Error" not in result.stderr
    assert {request.tenant for request in front.engine.requests} == {"東京", "trial 2"}


@pytest.mark.parametrize("scheme", ["http", "https", "grpc", "grpcs"])
@pytest.mark.slow
async def test_the_front_and_the_transport_are_probed_on_real_listeners(scheme, tmp_path):
    issue(tmp_path, "server")
    tls = {"cert_file": tmp_path / "server.pem", "key_file": tmp_path / "server.key"}
    tenants = {name: {"key_sha256": hash_key(key)} for name, key in KEYS.items()}
    front = Front(make_plan({"pace": "none"}, tenants))
    async with front.listening(tls=tls if scheme.endswith("s") else None) as at:
        url = f"{scheme}://{at.grpc_address}" if "grpc" in scheme else at.http_url
        options = ["--url", url, "--model", "m", "--ca-file", tmp_path / "ca.pem", "--samples", 2]
        options += ["--victim-key-env", "A", "--observer-key-env", "B"]
        options += ["--channel", "front,transport", "--json", out := tmp_path / "out.json"]
        await asyncio.to_thread(probe, *options)
    measured = {
        name: {feature for feature, value in result["samples"][0]["values"].items() if value}
        for name, result in json.loads(out.read_text())["channels"].items()
    }
    assert {"report_s", "refusal_s", "health_s", "headers_s"} < measured["front"]
    steps = {"connect_s": True, "tls_s": scheme.endswith("s"), "ping_s": "grpc" in scheme}
    assert measured["transport"] == {step for step, applies in steps.items() if applies}
    assert 'reason="invalid_field"} 8.0' in front.recorder.metrics.scrape().decode()


async def test_watched_streams_have_several_frames_however_many_tokens_a_frame_has(tmp_path):
    tenants = {name: {"key_sha256": hash_key(key)} for name, key in KEYS.items()}
    async with Front(make_plan({"pace": "none", "frame_tokens": 16}, tenants)).listening() as at:
        options = ["--url", at.http_url, "--model", "m", "--samples", 2, "--prompt-words", 24]
        options += ["--victim-key-env", "A", "--observer-key-env", "B"]
        options += ["--channel", "size,load,speculation", "--json", out := tmp_path / "out.json"]
        await asyncio.to_thread(probe, *options)
    for result in json.loads(out.read_text())["channels"].values():
        assert result["samples"]
        assert not any(None in sample["values"].values() for sample in result["samples"])
