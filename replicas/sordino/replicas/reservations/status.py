"""What a replica on a model clock says of itself, as of a step's stamp."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from sordino.metering.bound.reserved.model_clock import ModelClock
from sordino.replicas.pool.scaling import REPORTED_TENANTS
from sordino.replicas.reservations.lanes import Lane
from sordino.replicas.reservations.slices import SlicedScheduler


@dataclass(frozen=True)
class SliceStatus:
    """One reserved party's use of its slice. It is for the operator alone."""

    streams: int
    served: int  # this and the rest since the replica's start
    given_s: float
    used_s: float
    stalls: int  # of its own inputs and jobs


@dataclass(frozen=True)
class ClockStatus:
    """All but `slices` is about unreserved work, so scaling and a calibration may read it."""

    figures: dict[str, float] = field(  # as `Demand` gives them
        default_factory=lambda: {"streams": 0, "jobs": 0, "tight": 0}
    )
    tenants: dict[str, int] = field(default_factory=dict)
    served: int = 0
    caution: int = 0
    stalls: dict[str, int] = field(default_factory=dict)  # since the start, by what was late
    is_paused: bool = False  # it cannot pay for its steps
    slices: dict[str, SliceStatus] = field(default_factory=dict)


def status_of(
    clock: ModelClock, lanes: Mapping[str, Lane], scheduler: SlicedScheduler, *, is_paused: bool
) -> ClockStatus:
    common, now_s = lanes[""], clock.start_s
    return ClockStatus(
        figures=common.demand.figures(now_s),
        tenants=dict(common.demand.by_tenant(now_s).most_common(REPORTED_TENANTS)),
        served=common.served,
        caution=clock.steps.caution_at(now_s),
        stalls={
            "step": clock.steps.stalls,
            "input": common.inputs.stalls,
            "job": common.jobs.stalls,
        },
        is_paused=is_paused,
        slices={
            party: SliceStatus(
                streams=int(lanes[party].demand.figures(now_s)["streams"]),
                served=lanes[party].served,
                given_s=own.given_s,
                used_s=own.used_s,
                stalls=lanes[party].inputs.stalls + lanes[party].jobs.stalls,
            )
            for party, own in scheduler.slices.items()
        },
    )
