"""What a simulated run comes to."""

from dataclasses import dataclass

import numpy as np

from sordino.app.planning.runs import Run
from sordino.metering.bound.look import MICROBITS_PER_BIT


@dataclass(frozen=True)
class Figures:
    """The counts, charges and latencies by which one run is compared with another."""

    requests: int
    refused: int
    slipped: int  # requests
    bits_per_million_tokens: float  # the tenants' own
    pool_bits_an_hour: float
    median_first_token_s: float
    p99_first_token_s: float
    median_request_s: float
    p99_request_s: float
    median_token_s: float  # of each request's mean gap after its first token
    p99_token_s: float
    early_bits_per_million_tokens: float  # the part of the tenants' bits that was for early looks
    cached: float  # the part of the prompts' tokens for which the gate allowed no time

    @classmethod
    def of(cls, run: Run) -> "Figures":
        served = run.served
        median_first_s, p99_first_s = np.percentile([each.first_s for each in served], [50, 99])
        median_s, p99_s = np.percentile([each.request_s for each in served], [50, 99])
        median_token_s, p99_token_s = np.percentile([each.token_s for each in served], [50, 99])
        tokens = sum(each.arrival.output_tokens for each in served)
        prompt_tokens = sum(each.arrival.prompt_tokens for each in served)
        return cls(
            requests=run.requests,
            refused=len(run.refused),
            slipped=sum(each.slips > 0 for each in served),
            bits_per_million_tokens=sum(each.microbits for each in served) / tokens,
            pool_bits_an_hour=run.pool_microbits / MICROBITS_PER_BIT * 3600 / run.seconds,
            median_first_token_s=float(median_first_s),
            p99_first_token_s=float(p99_first_s),
            median_request_s=float(median_s),
            p99_request_s=float(p99_s),
            median_token_s=float(median_token_s),
            p99_token_s=float(p99_token_s),
            early_bits_per_million_tokens=sum(each.early_microbits for each in served) / tokens,
            cached=sum(each.cached_tokens for each in served) / prompt_tokens,
        )
