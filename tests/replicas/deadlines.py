"""Due times at a pace that a test states in seconds."""

from sordino.metering.bound.schedule import Pace, Schedule
from sordino.replicas.protocol.deadlines import Deadlines


def due_in(first_due_s, token_s, first_s, prompt_token_s=0, prompt_lanes=1, **terms):
    """`terms` are those of a Schedule: its tier, and whether it adapts."""
    pace = Pace(1000 * first_s, 1000 * prompt_token_s, 1000 * token_s)
    schedule = Schedule(pace, **terms)
    return Deadlines(first_due_s=first_due_s, schedule=schedule, prompt_lanes=prompt_lanes)
