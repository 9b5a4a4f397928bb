"""What telemetry is told of a request: one plain value, when it has ended."""

from dataclasses import dataclass
from typing import Literal

from sordino.app.release.summary import ReleaseSummary
from sordino.app.tenancy.policy import TenantPolicy
from sordino.evidence.records import Record
from sordino.replicas.protocol.sampling_params import SamplingParams


@dataclass(frozen=True, repr=False)
class Asked:
    model: str
    operation: Literal["chat", "text_completion", "embeddings"]
    prompt: tuple[int, ...]
    sampling: SamplingParams
    isolation: str  # as JSON. The record has its digest


@dataclass(frozen=True, repr=False)
class RequestEnded:
    record: Record  # for the signed log
    tenant: TenantPolicy | None
    asked: Asked | None  # None if it failed its checks
    release: ReleaseSummary | None = None  # None if it was never admitted
    unspent_microbits: int | None = None
