"""`sordino usage`."""

import sys
import time
from collections.abc import AsyncIterator
from typing import Annotated

import typer

from sordino.app.cli.evidence.log import check_known, mention_former_holder
from sordino.app.cli.session import AdminSession, ConfigOption, JsonOption, with_session
from sordino.app.launch.console import out, print_json, print_table
from sordino.app.protocol.errors import SetupError
from sordino.app.tenancy.usage import COLUMNS, Row, Span, as_csv, reserved_members
from sordino.metering.ledger import Ledger
from sordino.metering.usage import UsageQuery

_RESERVED = "reserved_share_hours"


def usage(
    config: ConfigOption,
    tenant: Annotated[str | None, typer.Option(help="Only this one, or group:NAME.")] = None,
    since: Annotated[
        str,
        typer.Option(help="An age such as 7d, or an ISO 8601 time. Default: the month's start."),
    ] = "",
    until: Annotated[str, typer.Option(help="The same. Usage from then on is left out.")] = "",
    period: Annotated[str, typer.Option(help="A row for each hour, day or month.")] = "total",
    json: JsonOption = False,
    csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
) -> None:
    """Show usage for billing, by tenant, model and tier. Times are in UTC, and in whole hours."""

    async def read(session: AdminSession) -> tuple[Span, list[Row]]:
        span = Span.of(time.time(), since, until, period)
        groups = {each.party for each in reserved_members(session.registry.spec) if each.group}
        if tenant is not None and tenant not in groups:
            await check_known(session, tenant)
            await mention_former_holder(session, tenant)
        return span, [row async for row in _rows(Ledger(session.redis), span, tenant)]

    if json and csv:
        raise SetupError("Give --json or --csv, not both.")
    span, rows = with_session(config, read, only_reads=True)
    if json:
        print_json(span.ends | {"rows": rows})
    elif csv:
        sys.stdout.buffer.write(as_csv(rows).encode())
    else:
        heading = "From {since} until {until}".format(**span.ends)
        out.print(heading if rows else f"{heading}: none.")
        left_out = {"period"} if period == "total" else set()
        if not any(row[_RESERVED] for row in rows):
            left_out.add(_RESERVED)
        rows = [row | {_RESERVED: round(row[_RESERVED], 4)} for row in rows]
        print_table(rows, *(each for each in COLUMNS if each not in left_out))


async def _rows(ledger: Ledger, span: Span, tenant: str | None) -> AsyncIterator[Row]:
    after: str | None = ""
    while after is not None:
        page = await ledger.usage(UsageQuery(span.hours, tenant, after=after))
        for row in span.rows(page):
            yield row
        after = page.next_after
