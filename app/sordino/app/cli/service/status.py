"""`sordino status`: what runs, as it reports itself in Redis."""

from pathlib import Path
from typing import Any

from sordino.app.cli.service.status_reservations import print_reservations, read_reservations
from sordino.app.cli.session import AdminSession, with_session
from sordino.app.config.schema import Pool
from sordino.app.launch.console import out, print_json, print_table
from sordino.app.tenancy.policy import TenantPolicy
from sordino.app.tenancy.tenants import look_up
from sordino.app.tenancy.usage import reserved_shares
from sordino.app.tenancy.views import amounts
from sordino.metering.bound.look import MICROBITS_PER_BIT
from sordino.metering.bound.schedule import LEVELS
from sordino.metering.ledger import Ledger
from sordino.metering.levels.board import LevelBoard, LevelState
from sordino.metering.levels.prices import level_prices
from sordino.metering.presence import flag_board, live_board
from sordino.replicas.pool.routing import placement
from sordino.replicas.pool.scaling import is_short_of_slack
from sordino.replicas.protocol.request import cache_owner

Json = dict[str, Any]

_WAITING_S = 1  # on its prompt clock
_FLAGS = {
    "prefix_search": "sent many near-identical prompts with tiny answers, as a prefix search does",
    "fast_burn": "spent its bits unusually fast",
}
_LIMITS = {
    "lanes": "waits on its own prompt clock: more prompt_lanes would help, and more replicas not",
    "share": "waits on its own prompt clock: a larger reserved_share would help",
    "replicas": "is in a pool that is short of replicas",
}


def status(path: Path, json: bool, tenants: list[str]) -> None:
    report = with_session(path, lambda session: read_status(session, tenants), only_reads=True)
    if json:
        print_json(report)
    else:
        _print(report)
        if not tenants:
            out.print("Idle tenants made at run time are left out: name one with --tenant.")


async def read_status(session: AdminSession, asked_for: list[str]) -> Json:
    """Read the state of the ingresses, pools and tenants.

    A tenant that was made at run time is shown only if it is busy, flagged or asked for.
    """
    live, flags = await live_board(session.redis).read(), await flag_board(session.redis).read()
    pools = {
        name: _pool(pool, {n: each for n, each in live.items() if each.get("pool") == name})
        for name, pool in session.pools.items()
    }
    ledger, shares = Ledger(session.redis), reserved_shares(session.registry.spec)
    for name, pool in session.pools.items():
        pools[name]["levels"] = None
        if pool.adapts:
            state = await LevelBoard(session.redis).read(name, level_prices(pool.adapt_bits))
            pools[name]["levels"] = _levels(pool, state)
        pools[name]["reservations"] = (
            await read_reservations(ledger, name, pool, shares[name], live)
            if name in shares
            else None
        )
    busy = [name for each in live.values() for name in each.get("tenants", ())]
    seen = [*session.registry.spec.tenants, *busy, *(flag["tenant"] for flag in flags.values())]
    tenants = {}
    entries = {name: await look_up(session.registry, name) for name in asked_for}
    for name, entry in (entries or await session.registry.entries(dict.fromkeys(seen))).items():
        if policy := session.registry.policy(name, entry):
            own_flags = [flag["flag"] for flag in flags.values() if flag["tenant"] == name]
            figures = await _tenant(policy, pools, ledger)
            tenants[name] = {"state": entry.state, **figures, "flags": own_flags}
    ingresses = {name: each for name, each in live.items() if "grpc_address" in each}
    return {"ingresses": ingresses, "pools": pools, "tenants": tenants}


def _pool(pool: Pool, replicas: Json) -> Json:
    streams, jobs, tight = (
        sum(r[n] for r in replicas.values()) for n in ("streams", "jobs", "tight")
    )
    is_gated = pool.mode == "gated"
    if is_gated:  # it keeps up for as long as it has slack, however many streams are waiting
        is_short = is_short_of_slack(jobs, tight)
    else:
        is_short = streams > len(replicas) * pool.replicas.target_streams
    return {
        "paced": is_gated,
        "min": pool.size.min,
        "max": pool.size.most,
        "target_streams": pool.replicas.target_streams,
        "streams": streams,
        "is_short": is_short,
        "replicas": replicas,
    }


def _levels(pool: Pool, state: LevelState) -> Json:
    return {
        "level": state.level,
        "refusal_chance": LEVELS[state.level].refusal,
        "adapt_bits": pool.adapt_bits,
        "bits_left": state.balance / MICROBITS_PER_BIT,
        "needed": {name: load.need for name, load in state.loads.items()},
    }


async def _tenant(tenant: TenantPolicy, pools: Json, ledger: Ledger) -> Json:
    own = [pools[name] for name in tenant.pools]
    statement = await ledger.statement(tenant.account)
    owner, limited_by = cache_owner(tenant.name, tenant.cache_group), None
    shared = [pools[seat.pool] for seat in tenant.seats if not seat.reserved_share]
    if statement.running and any(pool["is_short"] for pool in shared):
        limited_by = "replicas"
    elif statement.prompt_delay_s >= _WAITING_S:
        limited_by = "share" if tenant.is_reserved else "lanes"
    return {
        "pool": tenant.pool,
        "pools": tenant.pools,
        "paced": tenant.seat.is_gated,
        "reserved_share": max(seat.reserved_share for seat in tenant.seats),
        "replicas": [
            replica
            for pool in own
            for replica in placement(
                owner, statement.load, pool["target_streams"], pool["replicas"]
            )
        ],
        "running": statement.running,
        "load": statement.load,
        "prompt_delay_s": statement.prompt_delay_s,
        "limited_by": limited_by,
        "limits": amounts(tenant.account.limits),
        "remaining": amounts(statement.remaining),
    }


def _print(report: Json) -> None:
    if not report["ingresses"]:
        out.print("No ingress is running.", style="yellow")
    for name, each in report["ingresses"].items():
        out.print(f"Ingress {name} on {each['host']}: {each['grpc_address']}, {each['http_url']}")
    for name, pool in report["pools"].items():
        out.print(
            f"\nPool {name}, {'paced' if pool['paced'] else 'unpaced'}: {len(pool['replicas'])} "
            f"replicas ({pool['min']} to {pool['max']}), {pool['streams']} streams",
            style="bold",
        )
        if levels := pool["levels"]:
            refusing = f", refusing {levels['refusal_chance']:.0%} of requests"
            out.print(
                f"Level {levels['level']} of {len(LEVELS) - 1}"
                f"{refusing if levels['refusal_chance'] else ''}; {levels['bits_left']:.0f} of "
                f"{levels['adapt_bits']:g} adapt_bits left"
            )
        if pool["reservations"]:
            print_reservations(pool["reservations"])
        rows = [{"replica": n, **each, **each["engine"]} for n, each in pool["replicas"].items()]
        # Another server's blocks are not known, and zeros would look like a full cache.
        has_blocks = any(n for row in rows for name, n in row.items() if name.endswith("_blocks"))
        blocks = ("cached_blocks", "free_blocks") if has_blocks else ()
        print_table(rows, "replica", "host", "streams", "waiting", *blocks)
        for row in (each for each in rows if each.get("fault")):
            out.print(f"Replica {row['replica']} serves nothing. {row['fault']}.", style="red")
    out.print("\nTenants, and what they have left", style="bold")
    rows = [
        each
        | {"tenant": name, "pool": " ".join(each["pools"]), "replicas": " ".join(each["replicas"])}
        | {n: f"{left:.0f}/{each['limits'][n]:.0f}" for n, left in each["remaining"].items()}
        for name, each in report["tenants"].items()
    ]
    columns = "tenant", "state", "pool", "replicas", "running", "load", "queries", "tokens", "bits"
    print_table(rows, *columns)
    for name, each in report["tenants"].items():
        if each["limited_by"]:
            out.print(f"Tenant {name} {_LIMITS[each['limited_by']]}.", style="yellow")
        for flag in each["flags"]:
            out.print(f"Flagged in the last hour: {name} {_FLAGS[flag]}.", style="red")
