"""Decides whether a pool's requests are under the bound.

Replies, errors, isolation reports, spans and `sordino check` all ask here. A request's record keeps
the answer, and `sordino verify` counts that.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from sordino.app.config.schema import Pool


@dataclass(frozen=True)
class Bound:
    pool: Pool
    exposed_neighbours: Sequence[str]  # pools that may share its machine, with one side unpaced
    has_independent_outputs: bool  # they follow neither the batch nor the replica

    @property
    def holds(self) -> bool:
        return self.pool.is_gated and not self.unmet_assumptions

    @property
    def unmet_assumptions(self) -> list[str]:
        """List the channels that the proof assumes to be absent, and that this pool has."""
        channels = []
        if not self.has_independent_outputs:
            channels.append(
                "Output values, which can depend on other tenants' requests in the batch."
            )
        if self.exposed_neighbours:
            channels.append(
                "Another pool on the same machine, as far as the config tells: where one of the "
                "two is unpaced, its tenants can watch the other's load without a bound."
            )
        if not self.pool.is_exclusive:
            channels.append("Anyone who reaches the upstream directly, and so is not metered.")
        return channels
