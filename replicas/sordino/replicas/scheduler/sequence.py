"""What the scheduler knows about a request and about its party, and the plan of a step."""

import math
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from sordino.metering.bound.schedule import Tier
from sordino.replicas.protocol.request import EngineRequest
from sordino.replicas.scheduler.costs import StepCosts, Work
from sordino.replicas.scheduler.ngram_proposer import NgramProposer
from sordino.replicas.scheduler.timetable import Timetable


class Standing(IntEnum):
    """A request's class. A lower one is served first, and may take the blocks of a higher."""

    WITHIN_SHARE = 0
    BEYOND_SHARE = 1  # of blocks, or of the time for rows
    GREEDY = 2  # its party asks for far more than the others, and there is not enough for all
    GREEDY_AND_BEYOND_SHARE = 3
    FLEX = 4


class Tenure(IntEnum):
    """A request's hold on room, beside requests of the other kind. It outranks `Standing`."""

    FIRM = 0  # paced and within the paced share, or in a pool with only one kind
    UNPACED = 1
    UNPACED_BORROWED = 2  # beyond its kind's share, while there is not enough for all
    PACED_BORROWED = 3


@dataclass(slots=True, eq=False, repr=False)
class Party:
    """A party's requests of one tier. Each tier has a share and a prompt clock of its own."""

    name: str
    tier: Tier
    is_paced: bool = True
    weight: int = 1
    seqs: dict["SequenceState", None] = field(default_factory=dict)  # oldest first
    prompt_clock_s: float = -math.inf  # the reading of its prompt clock
    last_round: int = 0  # the queue's round in which one of its prompts last ran
    greed: int = 0  # its place among the greedy parties, from 1 for the lightest


@dataclass(slots=True, eq=False, repr=False)
class SequenceState:
    """One request, as its queue keeps it."""

    request: EngineRequest
    party: Party
    arrival: int  # its place in the order of arrival
    tokens: list[int]  # the prompt, then the output
    timetable: Timetable  # one that is never due, in an unpaced pool
    computed: int = 0  # tokens whose keys and values are in its blocks
    blocks: list[int] = field(default_factory=list)
    keys: list[bytes] = field(default_factory=list)
    cached_tokens: int | None = None  # hits when it was first scheduled
    public_blocks: int = 0  # at its start, which take no room in the pool
    charged_tokens: int = 0  # of its pending prefill, on the party's prompt clock
    beyond_share: bool = False
    tenure: Tenure = Tenure.FIRM
    missed_steps: int = 0  # in a row, as an unpaced stream, for paced requests' sake
    has_yielded: bool = False  # it has been served after the others, so it may be late
    is_lost_cause: bool = False  # for that reason, its prompt cannot be ready in time
    proposer: NgramProposer | None = None  # where its next tokens may be drafted
    is_flex: bool = field(init=False)
    compartment: str | None = field(init=False)  # requests share a pass only if this is equal

    def __post_init__(self) -> None:
        self.is_flex = self.request.tier == "flex"
        self.compartment = self.request.tenant if self.request.sensitive else None

    @property
    def is_greedy(self) -> bool:
        return bool(self.party.greed) or self.is_lost_cause

    @property
    def standing(self) -> Standing:
        if self.is_flex:
            return Standing.FLEX
        if self.party.greed or self.is_lost_cause:
            return Standing.GREEDY_AND_BEYOND_SHARE if self.beyond_share else Standing.GREEDY
        return Standing.BEYOND_SHARE if self.beyond_share else Standing.WITHIN_SHARE

    @property
    def seniority(self) -> tuple[Tenure, Standing, int]:
        """The key by which requests are pre-empted. The greatest goes first."""
        return self.tenure, self.standing, self.arrival

    def outranks(self, other: "SequenceState") -> bool:
        """Say whether it may pre-empt the other in order to start."""
        return (self.tenure, self.standing) < (other.tenure, other.standing)

    @property
    def pending(self) -> int:
        """The number of its tokens that have yet to be computed."""
        return len(self.tokens) - self.computed

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def is_scoring(self) -> bool:
        """Whether each token of its prompt needs logits, so that none can come from the cache."""
        return self.request.sampling.scores_prompt and not self.generated

    @property
    def decoding(self) -> bool:
        """Whether its prompt is done, and only its newest token is left to compute."""
        return len(self.request.prompt) <= self.computed == len(self.tokens) - 1

    @property
    def uncomputed(self) -> int:
        """The tokens that are `pending`, less the hits of a request that has no blocks yet."""
        return self.pending if self.blocks else self.charged_tokens

    def row_s(self, costs: StepCosts) -> float:
        """Return what one more token of it adds to a step."""
        return costs.chunk_s(len(self.tokens), 1) + (costs.step_s if self.compartment else 0)

    def prefill_s(self, costs: StepCosts) -> float:
        """Return the engine time that the rest of its prompt needs."""
        tokens = self.uncomputed
        seconds = costs.chunk_s(len(self.tokens) - tokens, tokens)
        if self.is_scoring:
            seconds += costs.sample_s * tokens
        return seconds

    def append(self, token: int, now_s: float) -> None:
        """Take a sampled token, and move the due time on to the next."""
        self.tokens.append(token)
        if self.proposer:
            self.proposer.append(token)
        if self.request.deadlines:
            ends_frame = self.request.framing.ends_after(self.generated)
            self.timetable.advance(len(self.tokens), now_s, ends_frame)


class ScheduledChunk(NamedTuple):
    """The tokens of a request that one step computes."""

    seq: SequenceState
    start: int
    tokens: int
    samples: bool
    drafts: tuple[int, ...] = ()  # computed after its tokens, and each samples too
    scored: int = 0  # of its tokens, those whose logits score the prompt's next

    @property
    def draws(self) -> int:
        """The number of rows of logits that it needs."""
        return self.scored + self.samples + len(self.drafts)


class Filler(NamedTuple):
    """Dummy tokens, which use up the time that a reserved party leaves idle."""

    tokens: int
    has_own_pass: bool = False


def passes_of(plan: list[ScheduledChunk]) -> list[list[ScheduledChunk]]:
    """Group a plan's chunks by the forward pass that they share."""
    passes: dict[str | None, list[ScheduledChunk]] = {}
    for chunk in plan:
        passes.setdefault(chunk.seq.compartment, []).append(chunk)
    return list(passes.values())


def work_of(plan: list[ScheduledChunk]) -> Work:
    chunks = ((chunk.start, chunk.tokens + len(chunk.drafts), chunk.draws) for chunk in plan)
    return Work.of(chunks, passes=len({chunk.seq.compartment for chunk in plan}))
