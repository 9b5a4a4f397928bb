"""What a request's span says: the GenAI conventions, and the exposure."""

import time
from collections.abc import Sequence
from typing import Any

from opentelemetry.trace import Span

from sordino.app.order import Order
from sordino.app.release import Release
from sordino.metering.budget import MICROBITS_PER_BIT
from sordino.replicas.job import Token
from sordino.replicas.routing import Route

_MOST_TIMES = 256


def describe_order(span: Span, order: Order, model: str) -> None:
    operation = "text_completion" if order.request.messages is None else "chat"
    span.update_name(f"{operation} {model}")
    span.set_attributes(
        {
            "gen_ai.operation.name": operation,
            "gen_ai.provider.name": "sordino",
            "gen_ai.request.model": model,
            "gen_ai.request.max_tokens": order.sampling.max_tokens,
            "gen_ai.request.temperature": order.sampling.temperature,
            "gen_ai.request.top_p": order.sampling.top_p,
            "gen_ai.usage.input_tokens": len(order.prompt),
        }
    )


def describe_release(
    span: Span, release: Release, route: Route, arrival_s: float, now_s: float
) -> None:
    def since_arrival_ms(times_s: list[float]) -> list[float]:
        return [round(1000 * (each - arrival_s), 2) for each in times_s[:_MOST_TIMES]]

    usage = release.usage()
    attributes: dict[str, Any] = {
        "gen_ai.usage.output_tokens": usage.completion_tokens,
        "gen_ai.usage.cache_read.input_tokens": usage.cached_tokens,
        "sordino.bounded": usage.bounded,
        "sordino.bits.charged": usage.bits_charged,
        "sordino.slips": usage.slips,
        "sordino.tokens.ready_ms": since_arrival_ms(release.ready_times_s),
        "sordino.tokens.released_ms": since_arrival_ms(release.release_times_s),
        "sordino.replica": route.replica or "",
        "sordino.failovers": len(route.failed),
        **engine_attributes(release.tokens),
    }
    if usage.bounded:
        attributes["sordino.cache.expected_tokens"] = usage.cached_tokens
    if release.slacks_s:
        attributes["sordino.least_slack_ms"] = round(1000 * min(release.slacks_s), 2)
    if release.is_finished:
        attributes["gen_ai.response.finish_reasons"] = [
            release.tokens[-1].finish_reason or "length"
        ]
    span.set_attributes(attributes)
    for slip in release.slips():
        doing = slip.step._asdict() if slip.step else {}
        facts: dict[str, Any] = {
            "token": slip.token,
            "cause": slip.cause,
            "bits": slip.microbits / MICROBITS_PER_BIT,
        }
        ago_s = now_s - release.release_times_s[slip.token] if slip.step else 0
        span.add_event(
            "sordino.slip",
            facts | {f"step.{name}": value for name, value in doing.items()},
            time.time_ns() - round(max(0, ago_s) * 1e9),
        )


def engine_attributes(tokens: Sequence[Token]) -> dict[str, int]:
    steps = [token.step for token in tokens if token.step]
    return {
        "sordino.cache.true_tokens": tokens[0].cached_tokens if tokens else 0,
        "sordino.batch.other_tenants": max((step.other_tenants for step in steps), default=0),
        "sordino.drafts_accepted": sum(step.drafted for step in steps),
    }
