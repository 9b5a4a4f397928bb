"""The channels that an isolation report lists as outside the bound."""

from sordino.app.serving.reports.wording import Wording
from sordino.app.tenancy.policy import PoolPolicy, TenantPolicy

_UNPRICED_GROUP = (
    "The spending of your budget group's other members, which its refusals show, and their use of "
    "the thread that reads its requests."
)
_PRICED_GROUP = (
    "What members of your budget group learn of each other. Each pays for the group's answers from "
    "its own bits, but neither the group's bits nor a ceiling caps the sum, a member in an unpaced "
    "pool pays nothing, and all share the thread that reads their requests."
)


def gaps_of(tenant: TenantPolicy, pool: PoolPolicy, wording: Wording) -> list[str]:
    gaps = [
        wording.front_gap(),
        "How many connections others hold, to whoever takes an ingress to its limit: any caller "
        "over gRPC; over HTTP a flood, several keys, or one key once others hold half the limit.",
        "What the operator does: the total of its grants, when a new config takes effect, the sum "
        "of its budgets, the terms of any reservations, and roughly how many tenants it has, from "
        "your share of its log.",
        "While a new config is rolled out, replicas that run under the other one's speculation, "
        "public prefixes and nodes; and which config's replicas are alive, which the pace, this "
        "report and the last digits of their arithmetic follow. In a stream that moves between "
        "them, those digits show how far the first had run ahead of the gate.",
    ]
    if pool.shares_machine_with_front:
        gaps.append("Load that the engine puts on the front, with which it may share a machine.")
    on_the_wire = "number and times" if tenant.sensitive else "number, times and kinds"
    gaps.append(f"The {on_the_wire} of frames, and each request's size, as seen on the wire.")
    gaps += wording.timing_gaps()
    if len(tenant.seats) > 1:
        gaps.append(
            "What the reports of your other pools list here, since all share your balances."
        )
    gaps += pool.bound.unmet_assumptions
    if tenant.group:
        gaps.append(_PRICED_GROUP if tenant.pays_for_group_looks(pool) else _UNPRICED_GROUP)
    if not pool.capabilities.managed:
        gaps.append("Whatever else runs on the upstream's machines, which Sordino cannot see.")
    if not pool.capabilities.reproducible:
        what = "A vector" if pool.config.task == "embed" else "The text of an answer"
        server = "replica" if pool.capabilities.managed else "upstream"
        gaps.append(f"{what}, which can show which {server} made it, and where one failed.")
    if pool.capabilities.prefix_cache == "shared":
        gaps.append("Your prompts, which other tenants may be able to test for in its cache.")
    return gaps
