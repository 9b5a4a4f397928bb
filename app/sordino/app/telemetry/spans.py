"""What a request's span says: the GenAI conventions, and the exposure."""

import time
from collections.abc import Sequence
from typing import Any

from opentelemetry.trace import Span

from sordino.app.release.summary import ReleaseSummary
from sordino.app.telemetry.events import Asked, RequestEnded
from sordino.app.telemetry.tracing import mark_failed
from sordino.metering.bound.look import MICROBITS_PER_BIT
from sordino.replicas.protocol.outputs import EngineOutput

_MOST_TIMES = 256


def describe(span: Span, ended: RequestEnded, now_s: float) -> None:
    span.set_attribute("gen_ai.response.id", ended.record["request_id"])
    span.set_attribute("sordino.key_id", ended.record["key_id"])
    span.set_attribute("sordino.outcome", ended.record["event"])
    if ended.record.get("level") is not None:
        span.set_attribute("sordino.level", ended.record["level"])
    if "tier" in ended.record:
        span.set_attribute("sordino.tier", ended.record["tier"])
    if "waited_ms" in ended.record:
        span.set_attribute("sordino.waited_ms", ended.record["waited_ms"])
    if "choice_of" in ended.record:
        span.set_attribute("sordino.choice_of", ended.record["choice_of"])
    if ended.record["reason"]:
        mark_failed(span, ended.record["reason"])
    if tenant := ended.tenant:
        span.set_attributes({"sordino.tenant": tenant.name, "sordino.pool": tenant.pool})
        span.set_attribute("sordino.reserved", tenant.seat.reserved_share > 0)
    if ended.asked:
        _describe_asked(span, ended.asked)
    if ended.release:
        _describe_release(span, ended.release, now_s)
    if ended.unspent_microbits is not None:
        span.set_attribute("sordino.bits.left", ended.unspent_microbits / MICROBITS_PER_BIT)


def _describe_asked(span: Span, asked: Asked) -> None:
    span.update_name(f"{asked.operation} {asked.model}")
    span.set_attributes(
        {
            "gen_ai.operation.name": asked.operation,
            "gen_ai.provider.name": "sordino",
            "gen_ai.request.model": asked.model,
            "gen_ai.request.max_tokens": asked.sampling.max_tokens,
            "gen_ai.request.temperature": asked.sampling.temperature,
            "gen_ai.request.top_p": asked.sampling.top_p,
            "gen_ai.usage.input_tokens": len(asked.prompt),
        }
    )


def _describe_release(span: Span, release: ReleaseSummary, now_s: float) -> None:
    def in_ms(times_s: list[float]) -> list[float]:
        return [round(1000 * (each - release.arrival_s), 2) for each in times_s[:_MOST_TIMES]]

    usage = release.usage
    attributes: dict[str, Any] = {
        "gen_ai.usage.output_tokens": usage.completion_tokens,
        "gen_ai.usage.cache_read.input_tokens": usage.cached_tokens,
        "sordino.bounded": usage.bounded,
        "sordino.bits.charged": usage.bits_charged,
        "sordino.slips": usage.slips,
        "sordino.tokens.ready_ms": in_ms(release.ready_s),
        "sordino.tokens.released_ms": in_ms(release.released_s),
        "sordino.replica": release.replica,
        "sordino.failovers": release.failovers,
        **engine_attributes(release.outputs),
    }
    if "flat" not in release.causes:  # it passed a gate
        attributes["sordino.cache.expected_tokens"] = usage.cached_tokens
    if release.slacks_s:
        attributes["sordino.least_slack_ms"] = round(1000 * min(release.slacks_s), 2)
    if release.is_finished:
        reason = release.outputs[-1].token.finish_reason or "length"
        attributes["gen_ai.response.finish_reasons"] = [reason]
    span.set_attributes(attributes)
    for slip in release.slips:
        doing = slip.step._asdict() if slip.step else {}
        facts: dict[str, Any] = {f"step.{name}": value for name, value in doing.items()}
        bits = slip.microbits / MICROBITS_PER_BIT
        facts |= {"token": slip.token, "cause": slip.cause, "bits": bits}
        ago_s = now_s - release.released_s[slip.token] if slip.step else 0
        span.add_event("sordino.slip", facts, time.time_ns() - round(max(0, ago_s) * 1e9))


def engine_attributes(outputs: Sequence[EngineOutput]) -> dict[str, int]:
    steps = [each.step for each in outputs if each.step]
    return {
        "sordino.cache.true_tokens": outputs[-1].cached_tokens if outputs else 0,
        "sordino.batch.other_tenants": max((step.other_tenants for step in steps), default=0),
        "sordino.drafts_accepted": sum(step.drafted for step in steps),
    }
