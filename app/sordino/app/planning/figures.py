"""What a simulated run comes to."""

from dataclasses import dataclass

import numpy as np

from sordino.app.planning.simulation import Run
from sordino.metering.bound.look import MICROBITS_PER_BIT


@dataclass(frozen=True)
class Figures:
    requests: int
    refused: int
    slipped: int  # requests
    bits_per_million_tokens: float  # the tenants' own
    pool_bits_an_hour: float
    median_first_token_s: float
    p99_first_token_s: float
    median_request_s: float
    p99_request_s: float

    @classmethod
    def of(cls, run: Run) -> "Figures":
        served = run.served
        first_s, request_s = (
            np.percentile(times_s, [50, 99]).tolist()
            for times_s in ([each.first_s for each in served], [each.request_s for each in served])
        )
        tokens = sum(each.arrival.output_tokens for each in served)
        return cls(
            len(served) + len(run.refused),
            len(run.refused),
            sum(each.slips > 0 for each in served),
            sum(each.microbits for each in served) / tokens,
            run.pool_microbits / MICROBITS_PER_BIT * 3600 / run.seconds,
            *first_s,
            *request_s,
        )
