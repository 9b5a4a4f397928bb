"""The standard OTEL variables, as people write them."""

import contextlib
import io
import os
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer
from unittest import mock

import pytest
from opentelemetry.sdk.trace.export import ConsoleSpanExporter

from sordino.app.telemetry import tracing
from sordino.app.telemetry.tracing import Tracing, configured_exporter
from tests.e2e.cluster.nodes import collector

UNSAMPLED = f"00-{'1' * 32}-{'2' * 16}-00"


@contextlib.contextmanager
def http_collector():
    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            posts.append(self.rfile.read(int(self.headers["content-length"])))
            self.send_response(200)
            self.end_headers()

    posts, server = [], HTTPServer(("127.0.0.1", 0), Receiver)
    threading.Thread(target=server.serve_forever, args=[0.01]).start()
    with server:
        yield f"http://127.0.0.1:{server.server_port}", posts
        server.shutdown()


def where_a_span_goes(lines):
    """`lines` are as in an env file, without `OTEL_`. GRPC and HTTP stand for two collectors."""
    console = io.StringIO()
    with (
        collector() as (grpc_url, spans),
        http_collector() as (http_url, posts),
        mock.patch.dict(os.environ),
        mock.patch.object(
            tracing, "ConsoleSpanExporter", partial(ConsoleSpanExporter, out=console), create=True
        ),
    ):
        for line in lines:
            name, _, value = line.partition("=")
            os.environ[f"OTEL_{name}"] = value.format(GRPC=grpc_url, HTTP=http_url)
        own = Tracing("ingress", configured_exporter())
        own.start("a request", UNSAMPLED).end()
        own.close()
    places = {"console": "a request" in console.getvalue(), "grpc": spans, "http": posts}
    return " ".join(name for name, has_it in places.items() if has_it)


TO_GRPC, TO_HTTP = "EXPORTER_OTLP_ENDPOINT={GRPC}", "EXPORTER_OTLP_ENDPOINT={HTTP}"


@pytest.mark.parametrize(
    ("lines", "places"),
    [
        ([], ""),
        ([TO_GRPC], "grpc"),
        (["TRACES_EXPORTER=console"], "console"),
        (["TRACES_EXPORTER=logging"], "console"),
        (["TRACES_EXPORTER=OTLP", TO_GRPC], "grpc"),
        (['TRACES_EXPORTER="otlp" ', 'EXPORTER_OTLP_ENDPOINT="{GRPC}"'], "grpc"),
        (["TRACES_EXPORTER=otlp, Console", TO_GRPC], "console grpc"),
        (["TRACES_EXPORTER=zipkin,otlp", TO_GRPC], "grpc"),
        (["TRACES_EXPORTER=otlp_proto_http", TO_HTTP], "http"),
        (["TRACES_EXPORTER=None", TO_GRPC], ""),
        (["TRACES_EXPORTER= ", TO_GRPC], "grpc"),
        (["SDK_DISABLED=TRUE", TO_GRPC], ""),
        (["EXPORTER_OTLP_PROTOCOL=gRPC", TO_GRPC], "grpc"),
        (["EXPORTER_OTLP_PROTOCOL=http", TO_HTTP], "http"),
        (["EXPORTER_OTLP_TRACES_PROTOCOL=http/json", TO_HTTP], "http"),
        (["EXPORTER_OTLP_TRACES_ENDPOINT={HTTP}/v1/traces"], "http"),
        (["EXPORTER_OTLP_TRACES_ENDPOINT=", TO_GRPC], "grpc"),
        (["EXPORTER_OTLP_COMPRESSION=none", TO_GRPC], "grpc"),
        (["EXPORTER_OTLP_COMPRESSION=GZIP", TO_GRPC], "grpc"),
        (["EXPORTER_OTLP_TIMEOUT=10s", TO_GRPC], "grpc"),
        (["EXPORTER_OTLP_HEADERS=Authorization=Basic abc==", TO_GRPC], "grpc"),
        (["RESOURCE_ATTRIBUTES=team=a,,odd", "SERVICE_NAME=", TO_GRPC], "grpc"),
        (["BSP_MAX_QUEUE_SIZE=16", TO_GRPC], "grpc"),
        (["BSP_MAX_EXPORT_BATCH_SIZE=5000", TO_GRPC], "grpc"),
        (["TRACES_SAMPLER=Always_Off", TO_GRPC], ""),
        (["TRACES_SAMPLER=", TO_GRPC], "grpc"),
    ],
)
def test_a_span_goes_where_they_mean_it_to(lines, places, caplog):
    assert where_a_span_goes(lines) == places
    assert "is ignored" not in caplog.text


@pytest.mark.parametrize(
    ("line", "places"),
    [
        ("TRACES_EXPORTER=jaeger", ""),
        ("EXPORTER_OTLP_PROTOCOL=thrift", "grpc"),
        ("EXPORTER_OTLP_COMPRESSION=zstd", "grpc"),
        ("BSP_MAX_QUEUE_SIZE=0", "grpc"),
        ("BSP_SCHEDULE_DELAY=5s", "grpc"),
        ("ATTRIBUTE_VALUE_LENGTH_LIMIT=-1", "grpc"),
        ("SPAN_ATTRIBUTE_COUNT_LIMIT=unlimited", "grpc"),
        # The SDK would fall back on one that lets a caller hide its requests, as this one asks.
        ("TRACES_SAMPLER=jaeger_remote", "grpc"),
    ],
)
def test_a_value_that_cannot_be_used_is_named_and_ignored(line, places, caplog):
    assert where_a_span_goes([line, TO_GRPC]) == places
    assert f"OTEL_{line} is not supported, and is ignored" in caplog.text
