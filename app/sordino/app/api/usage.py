"""GET /v1/usage: a tenant's own, or with the admin key everyone's, a page at a time."""

import time
from functools import partial

from starlette.responses import JSONResponse, Response

from sordino.app.api.http.exchange import HttpExchange
from sordino.app.protocol.errors import invalid, ledger_errors
from sordino.app.serving.enquiries import enquiry
from sordino.app.serving.path import RequestPath
from sordino.app.tenancy.usage import Row, Span, as_csv
from sordino.metering.usage import UsageQuery

_SPAN = ("since", "until", "period")


async def route(path: RequestPath, exchange: HttpExchange) -> Response:
    """Answer with a tenant's own usage, or with one page of everyone's for the admin key."""
    request, caller = exchange.request, await path.access.identify(exchange.headers)
    is_admin, given = caller.holder.role == "admin", request.query_params
    known = [*_SPAN, "format"]
    if is_admin:
        known += ["tenant", "after"]
    if given.keys() - known:  # a misspelt one would give a wrong bill
        raise invalid("query", f"takes only {', '.join(known)}")
    if (form := given.get("format", "json")) not in ("json", "csv"):
        raise invalid("format", "must be json or csv")
    asked = {name: given.get(name, "") for name in _SPAN}
    if not is_admin:
        async with enquiry(path, exchange.headers, exchange.call) as own:
            return await own.usage(partial(_response, form), **asked)
    exchange.call.trust()
    span = Span.of(time.time(), **asked)
    with ledger_errors():
        query = UsageQuery(span.hours, given.get("tenant"), after=given.get("after", ""))
        page = await path.meter.usage(query)
    link = page.next_after and f"?{request.url.include_query_params(after=page.next_after).query}"
    return await path.offload.report(
        "", page.size_bytes, lambda: _response(form, span, span.rows(page), link)
    )


def _response(form: str, span: Span, rows: list[Row], link: str | None = None) -> Response:
    headers = {"link": f'<{link}>; rel="next"'} if link else {}
    if form == "csv":
        return Response(as_csv(rows), headers=headers, media_type="text/csv")
    return JSONResponse(span.ends | {"rows": rows, "next": link}, headers=headers)
