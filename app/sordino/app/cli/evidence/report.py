"""`sordino report`: one page for a customer's security reviewer."""

import json
from collections.abc import Mapping
from datetime import UTC, datetime
from importlib.resources import files
from operator import itemgetter
from pathlib import Path

from jinja2 import Environment, StrictUndefined

from sordino.app.cli.evidence.log import exported, output_file, time_span
from sordino.app.cli.session import AdminSession, with_session
from sordino.app.config.schema import Pool
from sordino.app.protocol.errors import SetupError
from sordino.app.serving.reports import level_terms
from sordino.app.telemetry.reservations import count_stalls
from sordino.app.tenancy.policy import TenantPolicy
from sordino.evidence.records import Record
from sordino.evidence.report import SEAL_EVENT, figures, page_hash, sealed
from sordino.metering.bound.look import MICROBITS_PER_BIT
from sordino.metering.directory.entries import TenantEntry
from sordino.metering.log.keyring import LogKey, load_keyring
from sordino.metering.log.records import signed_line
from sordino.metering.log.signed_log import Log
from sordino.metering.presence import live_board


def report(
    config: Path,
    tenant: str,
    since: str | None,
    until: str | None,
    out: Path | None,
    beyond_share: bool = False,
) -> None:
    async def work(session: AdminSession) -> str:
        lines = [line async for line in exported(session, tenant, start, end, beyond_share)]
        entry = await session.registry.directory.tenant(tenant) or TenantEntry()
        if (policy := session.registry.policy(tenant, entry)) is None:
            raise SetupError(
                f"The config no longer gives {tenant!r} a budget, so there is no bound to report. "
                "`sordino log export --tenant` still gives its records."
            )
        key = load_keyring(session.config.secrets_path).current
        stalls = _stalls(policy, await live_board(session.redis).read())
        return await render(Log(session.redis), policy, session.pools, lines, key, stalls)

    start, end = time_span(since, until)
    if start and start > datetime.now(UTC):
        raise SetupError("--since: is in the future.")
    page = with_session(config, work, only_reads=True)
    with output_file(out) as file:
        file.write(page.encode())


def _stalls(tenant: TenantPolicy, notices: Mapping[str, Record]) -> dict[str, int]:
    """Count the stalls of each running pool in which the tenant has a reservation."""
    running = {each["pool"] for each in notices.values() if "clock" in each}
    return {
        seat.pool: sum(count_stalls(seat.pool, notices).values())
        for seat in tenant.seats
        if seat.reserved_share and seat.pool in running
    }


async def render(
    log: Log,
    tenant: TenantPolicy,
    pools: Mapping[str, Pool],
    lines: list[str],
    key: LogKey,
    stalls: Mapping[str, int] | None = None,
) -> str:
    digests = {json.loads(line).get("isolation") for line in lines} - {None}
    seal: Record = {
        "isolations": await log.isolations(sorted(digests)),
        "budget": {
            "bits": tenant.account.limits.microbits / MICROBITS_PER_BIT,
            "per_s": tenant.account.per_s,
            "granted_bits": tenant.granted_microbits / MICROBITS_PER_BIT,
        },
    }
    since = datetime.fromisoformat(figures(lines, seal).levels_since)
    seal["levels"] = await _levels_since(log, tenant, pools, since)
    source = (files(__package__) / "report.html").read_text("utf-8")
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    page = environment.from_string(source).render(
        found=figures(lines, seal), lines=lines, key=key.id, stalls=stalls or {}
    )
    # In ASCII with plain line breaks, so that no terminal, shell or mail changes what was signed.
    page = page.replace("\r", "&#13;").encode("ascii", "xmlcharrefreplace").decode() + "\n"
    return sealed(page, signed_line(seal | {"event": SEAL_EVENT, "sha256": page_hash(page)}, key))


async def _levels_since(
    log: Log, tenant: TenantPolicy, pools: Mapping[str, Pool], since: datetime
) -> Record:
    """Find the dearest terms of each pool's levels that the tenant could see, then or now.

    A call that leaves no record shows the level too, so its records may not name every pool.
    """
    members = [f"tenant:{tenant.name}"]
    if tenant.template is not None:
        members.append(f"template:{tenant.template}")
    levelled = [seat.pool for seat in tenant.seats if seat.is_gated and not seat.reserved_share]
    levels: Record = {pool: level_terms(pools[pool]) for pool in levelled}
    for pool, terms in await log.past_levels(members, since.timestamp()):
        levels[pool] = max(terms, levels.get(pool) or terms, key=itemgetter("adapt_bits"))
    return levels
