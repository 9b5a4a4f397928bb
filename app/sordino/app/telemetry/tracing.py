"""OpenTelemetry, set up from the standard `OTEL_*` variables.

Nothing is made global or current: Ray would then add spans of its own, with its errors' text.
"""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.resources import SERVICE_NAME, Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import (
    BatchSpanProcessor,
    ConsoleSpanExporter,
    SpanExporter,
    SpanExportResult,
)
from opentelemetry.sdk.trace.sampling import ALWAYS_ON
from opentelemetry.trace import Span, SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from sordino.app.telemetry.otel_variables import tidy_otel_variables

_W3C = TraceContextTextMapPropagator()
# The exporter's thread shares the interpreter with the gate, so it works in small pieces.
_EXPORT_BATCH = 32
_SDKS_QUEUE = 2048  # spans. The SDK refuses a batch that is larger than its queue

_log = logging.getLogger(__name__)


class Tracing:
    def __init__(self, component: str, exporter: SpanExporter | None) -> None:
        self._provider = None
        self._tracer: trace.Tracer = trace.NoOpTracer()
        if exporter is None:
            return
        resource = Resource.create({"sordino.component": component})
        if str(resource.attributes[SERVICE_NAME]).startswith("unknown_service"):
            resource = resource.merge(Resource({SERVICE_NAME: "sordino"}))
        # The default would let a caller's `traceparent` hide its requests. Past the ingress, a
        # span is only started under one that was sampled.
        is_set = component == "ingress" and "OTEL_TRACES_SAMPLER" in os.environ
        self._provider = TracerProvider(None if is_set else ALWAYS_ON, resource)
        batch = int(os.environ.get("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", _EXPORT_BATCH))
        batch = min(batch, int(os.environ.get("OTEL_BSP_MAX_QUEUE_SIZE", _SDKS_QUEUE)))
        self._provider.add_span_processor(BatchSpanProcessor(exporter, max_export_batch_size=batch))
        self._tracer = self._provider.get_tracer("sordino")

    def start(self, name: str, traceparent: str) -> Span:
        if self._provider is None:
            return trace.INVALID_SPAN
        parent = _W3C.extract({"traceparent": traceparent}, Context())
        return self._tracer.start_span(name, parent, SpanKind.SERVER)

    @contextmanager
    def under(self, traceparent: str, name: str, attributes: Mapping[str, Any]) -> Iterator[Span]:
        span = self.start(name, traceparent) if traceparent else trace.INVALID_SPAN
        span.set_attributes(attributes)
        try:
            yield span
        except Exception as error:
            mark_failed(span, type(error).__name__)  # never its text, which may quote a prompt
            raise
        finally:
            span.end()

    def close(self) -> None:
        if self._provider:
            self._provider.shutdown()


def traceparent(span: Span) -> str:
    carrier: dict[str, str] = {}
    if span.is_recording():
        _W3C.inject(carrier, trace.set_span_in_context(span, Context()))
    return carrier.get("traceparent", "")


def mark_failed(span: Span, kind: str) -> None:
    span.set_attribute("error.type", kind)
    span.set_status(StatusCode.ERROR)


def configured_exporter() -> SpanExporter | None:
    """Make what the environment asks for, or None: nothing is sent anywhere by default."""
    for warning in tidy_otel_variables(os.environ):
        _log.warning(warning)
    by_default = "otlp" if _otlp_setting("ENDPOINT") else "none"
    names = os.environ.get("OTEL_TRACES_EXPORTER", by_default).split(",")
    exporters = [_exporter(name) for name in names if name != "none"]
    return _Several(exporters) if len(exporters) > 1 else next(iter(exporters), None)


def _exporter(name: str) -> SpanExporter:
    if name == "console":
        return ConsoleSpanExporter()
    if name == "otlp_proto_http" or (name == "otlp" and _otlp_protocol() != "grpc"):
        from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

        return over_http.OTLPSpanExporter()
    from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

    return over_grpc.OTLPSpanExporter()


def _otlp_protocol() -> str:
    """Return the protocol that is set, or else the one that the endpoint suggests.

    Most SDKs default to HTTP, so an endpoint that is plainly HTTP's often comes alone.
    """
    is_http = _otlp_setting("ENDPOINT").rstrip("/").endswith((":4318", "/v1/traces"))
    return _otlp_setting("PROTOCOL") or ("http/protobuf" if is_http else "grpc")


def _otlp_setting(name: str) -> str:
    own, common = f"OTEL_EXPORTER_OTLP_TRACES_{name}", f"OTEL_EXPORTER_OTLP_{name}"
    return os.environ.get(own) or os.environ.get(common, "")


class _Several(SpanExporter):
    def __init__(self, exporters: list[SpanExporter]) -> None:
        self._exporters = exporters

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        results = {each.export(spans) for each in self._exporters}
        has_failed = SpanExportResult.FAILURE in results
        return SpanExportResult.FAILURE if has_failed else SpanExportResult.SUCCESS

    def shutdown(self) -> None:
        for each in self._exporters:
            each.shutdown()
