"""What the scheduler knows about a job and about its party, and the plan of a step."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from sordino.replicas.costs import Work
from sordino.replicas.job import Job
from sordino.replicas.speculation import Lookup

# As at the gate: a slip doubles a stream's gap, and a run of punctual tokens halves it.
_WIDEST_GAP = 8
_PUNCTUAL_RUN = 16


@dataclass(slots=True, eq=False, repr=False)
class Party:
    """Exists only while it has requests."""

    requests: dict["Request", None] = field(default_factory=dict)  # oldest first
    prompt_clock: float = -math.inf
    last_turn: int = 0  # the step that last ran one of its prompts


@dataclass(slots=True, eq=False, repr=False)
class Request:
    job: Job
    party: Party
    arrival: int  # its place in the order of arrival
    tokens: list[int]  # the prompt, then the output
    due: float  # when the gate looks for its next token
    promised: float  # `due`, or later where the party's prompt clock says so
    computed: int = 0  # tokens whose keys and values are in its blocks
    blocks: list[int] = field(default_factory=list)
    keys: list[bytes] = field(default_factory=list)
    cached_tokens: int | None = None  # hits when it was first scheduled
    public_blocks: int = 0  # at its start, which take no room in the pool
    charged_tokens: int = 0  # of its pending prefill, on the party's prompt clock
    gap: int = 1  # between its dues, in units of token_s
    punctual_run: int = 0
    slipped: bool = False
    beyond_share: bool = False
    lookup: Lookup | None = None  # where its next tokens may be guessed

    @property
    def compartment(self) -> str | None:
        """Requests share a pass only if this is equal."""
        return self.job.tenant if self.job.sensitive else None

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.job.prompt)

    @property
    def decoding(self) -> bool:
        return len(self.job.prompt) <= self.computed == len(self.tokens) - 1

    def append(self, token: int, now: float) -> None:
        """Takes a sampled token, and moves the due time on to the next."""
        self.tokens.append(token)
        if self.lookup:
            self.lookup.append(token)
        if self.job.deadlines is None:
            return
        if now > self.due:
            self.slipped = True
            self.gap, self.punctual_run = min(2 * self.gap, _WIDEST_GAP), 0
        elif (run := self.punctual_run + 1) < _PUNCTUAL_RUN:
            self.punctual_run = run
        else:
            self.gap, self.punctual_run = max(self.gap // 2, 1), 0
        self.due = self.promised = max(self.due, now) + self.gap * self.job.deadlines.token_s


class Span(NamedTuple):
    """The tokens of a request that one step computes."""

    request: Request
    start: int
    tokens: int
    samples: bool
    guesses: tuple[int, ...] = ()  # computed after its tokens, and each samples too

    @property
    def draws(self) -> int:
        return self.samples + len(self.guesses)


def passes_of(plan: list[Span]) -> list[list[Span]]:
    passes: dict[str | None, list[Span]] = {}
    for span in plan:
        passes.setdefault(span.request.compartment, []).append(span)
    return list(passes.values())


def work_of(plan: list[Span]) -> Work:
    chunks = ((span.start, span.tokens + len(span.guesses), span.draws) for span in plan)
    return Work.of(chunks, len(passes_of(plan)))
