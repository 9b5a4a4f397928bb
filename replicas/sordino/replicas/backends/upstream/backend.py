"""A server that speaks OpenAI's completions route, as a backend."""

import asyncio
import logging
import math
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from sordino.replicas.backends.base import Capabilities
from sordino.replicas.backends.upstream import checks, limits_check, options_check
from sordino.replicas.backends.upstream.cache_check import private_cache
from sordino.replicas.backends.upstream.dispatch import Dispatcher, now
from sordino.replicas.backends.upstream.measurement import measure_costs
from sordino.replicas.backends.upstream.retokenise import Retokeniser
from sordino.replicas.backends.upstream.server import (
    Address,
    Event,
    RefusedError,
    Server,
    UpstreamError,
    cached_tokens_of,
    finish_reason_of,
    text_of,
)
from sordino.replicas.backends.upstream.synthetic import GREEDY, SyntheticCalls
from sordino.replicas.backends.upstream.token_ids import TokenReader
from sordino.replicas.backends.upstream.tokenizer_check import check_tokenizer
from sordino.replicas.backends.upstream.watch import Watch
from sordino.replicas.model.grammar import Grammars
from sordino.replicas.model.text import Vocabulary
from sordino.replicas.protocol.deadlines import LevelChange, Load
from sordino.replicas.protocol.outputs import EngineOutput, Outputs
from sordino.replicas.protocol.refusal import RequestRefusedError
from sordino.replicas.protocol.request import EngineRequest
from sordino.replicas.protocol.tokens import Token
from sordino.replicas.scheduler.costs import StepCosts
from sordino.replicas.scheduler.observed_costs import ObservedCosts
from sordino.replicas.scheduler.request_queue import EngineStats
from sordino.replicas.scheduler.sequence import SequenceState
from sordino.replicas.scheduler.server_queue import ServerLimits, ServerQueue

_log = logging.getLogger(__name__)

_LONG_PROMPT_TOKENS, _ROUNDS = 1024, 3


@dataclass(frozen=True)
class ServedModel:
    """All that is known here of a model that another program runs."""

    folder: str
    vocab_size: int
    eos_ids: tuple[int, ...]
    context_tokens: int


@dataclass(slots=True)
class _Call:
    request: EngineRequest
    seq: SequenceState
    replays: bool
    cached_tokens: int | None = None  # when its first part was sent

    @property
    def names(self) -> tuple[bytes, str]:
        """Return the names of its cache and its adapter."""
        return self.request.scope, self.request.adapter.id if self.request.adapter else ""


class UpstreamBackend:
    def __init__(self, address: Address, model: ServedModel, limits: ServerLimits) -> None:
        self.hardware = f"{address.url} {address.model}"
        file, eos_ids = Path(model.folder, "tokenizer.json"), frozenset(model.eos_ids)
        vocabulary, grammars = Vocabulary(file), Grammars.of(file, model.vocab_size, eos_ids)
        self._server, self._queue = Server(address, eos_ids), ServerQueue(limits)
        self._dispatcher = Dispatcher(self._queue)
        self._reader = TokenReader(vocabulary, model.vocab_size, eos_ids, grammars)
        self._retokeniser = Retokeniser(vocabulary, min(eos_ids, default=0))
        self._calls = SyntheticCalls(
            self._server, vocabulary, model.context_tokens, limits.max_rows
        )
        self._configured_context, self._vocabulary = model.context_tokens, vocabulary
        self._end_id = min(eos_ids, default=None)
        self._watch = Watch(self._calls, self._queue, address.stall_s)
        self._watching: asyncio.Task[None] | None = None
        self._trial_adapter = ""  # that its checks and measurements use, if it takes adapters
        # Until its checks, it is taken to do the least.
        self._has_ids = False
        self._own = self._promised = Capabilities(
            invariant=False,
            prefix_cache="shared",
            follows_schemas=False,
            grammars=False,
            logprobs=False,
            reproducible=False,
        )

    async def generate(self, request: EngineRequest) -> Outputs:
        if self.fault() and not (self._own.managed or request.deadlines):
            raise UpstreamError(self.fault())  # nobody here will mend it, so waiting is no use
        request = _cut_to(request, self._promised.answer_tokens)
        if self.fault() or not self._keeps_its_promise(request):
            return
        if field := _beyond(self._own, request):  # the front admitted it before the pool's checks
            raise RequestRefusedError(field)
        if not self._own.follows_schemas:  # the front checks the answer
            request = replace(request, sampling=replace(request.sampling, json_schema=""))
        try:
            async with aclosing(self._dispatcher.serve(request, self._outputs)) as outputs:
                async for output in outputs:
                    yield output
        except RefusedError as refusal:
            _log.error(
                "%s refused request %s, with %d prompt tokens and max_tokens %d: %s.",
                self._server.address.url,
                request.request_id,
                len(request.prompt),
                request.sampling.max_tokens,
                refusal,
            )
            raise RequestRefusedError(refusal.field) from None

    async def _outputs(self, request: EngineRequest, seq: SequenceState) -> Outputs:
        call = _Call(request, seq, self._must_replay(request))
        while (end := await self._dispatcher.turn(seq)) < len(seq.tokens) and not self.fault():
            answer = await self._calls.ask(request.prompt[:end], GREEDY, *call.names)
            self._note_hits(call, answer.events[-1])
            self._dispatcher.part_done(seq)
        if self.fault():
            return
        async with aclosing(self._events(call)) as events:
            async for token in self._tokens(call, events):
                yield EngineOutput(token, call.cached_tokens or 0)

    async def capabilities(self) -> Capabilities:
        calls, limits = self._calls, self._queue.limits
        await self._check_tokenizer()
        calls.context_tokens = await limits_check.context_tokens(calls)
        if most := await limits_check.most_answer_tokens(calls):
            _log.warning("%s takes no long max_tokens, so answers end at %d.", self.hardware, most)
            self._server.most_answer_tokens = most
        self._has_ids = has_ids = await checks.gives_token_ids(calls)
        logprobs = has_ids and await checks.gives_logprobs_by_id(calls)
        # Before the schema: vLLM keeps the library that its first such request needed.
        grammars = has_ids and await checks.follows_grammars(calls)
        schemas = grammars or await checks.follows_schemas(calls)
        gbnf = not grammars and await checks.follows_gbnf(calls)
        regexes = not grammars and await checks.follows_regexes(calls)
        taken = await limits_check.option_ranges(calls)
        calls.hottest = next((r.most for r in taken if r.name == "temperature"), calls.hottest)
        option_ranges = await options_check.honoured_ranges(calls, taken, self._end_id, has_ids)
        cache = await private_cache(calls)  # first, so that the rest see the server as tenants will
        fingerprint = await checks.invariant_fingerprint(calls, self._trial_adapter)
        self._queue.limits = limits._replace(
            kv_cache_tokens=await self._server.kv_cache_tokens() or limits.kv_cache_tokens,
            block_tokens=cache.block_tokens,
        )
        await self._measure(4, (32, 256), rounds=1)
        found = Capabilities(
            invariant=bool(fingerprint),
            prefix_cache=cache.kind,
            follows_schemas=schemas,
            grammars=grammars,
            logprobs=logprobs,
            option_ranges=option_ranges,
            follows_gbnf=gbnf,
            follows_regexes=regexes,
            answer_tokens=most,
        )
        if calls.context_tokens < self._configured_context:
            found = replace(found, context_tokens=calls.context_tokens)
        self._own = self._promised = self._vouched(found, fingerprint)
        return self._own

    def join(self, promised: Capabilities) -> None:
        self._promised, self._watching = promised, asyncio.create_task(self._keep_watch())
        if (own := self._own.answer_tokens) and own < (promised.answer_tokens or math.inf):
            _log.warning(
                "%s takes shorter answers than its pool's first server, and so gets only requests "
                "whose max_tokens is at most %d. Give all the servers one limit.",
                self.hardware,
                own,
            )

    async def measure(self, concurrency: int, context_tokens: int) -> StepCosts:
        lengths = context_tokens // 2, max(context_tokens, _LONG_PROMPT_TOKENS)
        return await self._measure(concurrency, lengths, _ROUNDS)

    @property
    def cache_tokens(self) -> float:
        """The size of the server's cache. It is infinite if neither it nor the config says."""
        return self._queue.limits.kv_cache_tokens

    async def purge(self, owner: str) -> int:
        """Purge nothing, since the protocol has no way to. The owner's salt is never sent again."""
        return 0

    def stats(self) -> EngineStats:
        return self._queue.stats()

    def load(self) -> Load:
        return self._queue.load(now())

    def follow(self, change: LevelChange | None) -> None:
        self._queue.follow(change)

    def fault(self) -> str:
        return self._watch.fault and f"{self._server.address.url} is down: {self._watch.fault}"

    def check_health(self) -> None:
        """Pass always.

        A new replica would not mend its server, so requests fail over and this one stays.
        """

    async def stop(self) -> None:
        if self._watching:
            self._watching.cancel()
            await asyncio.wait([self._watching])
        await self._server.close()

    async def _check_tokenizer(self) -> None:
        await check_tokenizer(self._calls, self._vocabulary)

    def _vouched(self, found: Capabilities, fingerprint: str) -> Capabilities:
        """Return what can be promised of a server that its owner may change after the check."""
        return replace(found, reproducible=False, managed=False)

    async def _keep_watch(self) -> None:
        while True:
            await self._watch.look()

    async def _measure(self, rows: int, lengths: tuple[int, int], rounds: int) -> StepCosts:
        step_tokens = self._queue.limits.max_step_tokens
        calls = self._calls.with_adapter(self._trial_adapter)
        costs = await measure_costs(calls, step_tokens, rows, lengths, rounds)
        self._queue.estimate = ObservedCosts(costs)
        return costs

    def _keeps_its_promise(self, request: EngineRequest) -> bool:
        """Say whether this server can do all that the pool has promised for a request.

        A pool's servers may differ. One that lacks what a request needs leaves it to another.
        """
        own, promised = self._own, self._promised
        if request.sampling.logprobs is not None and promised.invariant and not own.invariant:
            return False
        return not _beyond(own, request) or bool(_beyond(promised, request))

    def _must_replay(self, request: EngineRequest) -> bool:
        """Say whether the server must make a resumed request's earlier tokens again.

        As part of a prompt, they move no grammar, penalty or random number on.
        The repetition penalty is the exception, since it counts the prompt too.
        """
        sampling = request.sampling
        has_penalty = sampling.frequency_penalty or sampling.presence_penalty
        is_constrained = sampling.grammar or sampling.json_schema or sampling.gbnf or sampling.regex
        has_state = bool(has_penalty or is_constrained)
        return has_state or (self._own.reproducible and sampling.temperature > 0)

    def _tokens(self, call: _Call, events: AsyncIterator[Event]) -> AsyncIterator[Token]:
        if self._has_ids:
            return self._reader.tokens(call.request, events, call.replays)
        chunks = ((text_of(event), finish_reason_of(event)) async for event in events)
        if call.replays:
            return self._retokeniser.replayed_tokens(call.request, chunks)
        return self._retokeniser.tokens(call.request, chunks)

    async def _events(self, call: _Call) -> AsyncGenerator[Event, None]:
        request, has_begun = call.request, False
        given = () if call.replays else request.produced
        sampling = replace(
            request.sampling,
            max_tokens=request.sampling.max_tokens - len(given),
            min_tokens=max(0, request.sampling.min_tokens - len(given)),
        )
        events = self._server.events(request.prompt + given, sampling, *call.names)
        async with aclosing(events):
            async for event in events:
                if not has_begun:
                    has_begun = True
                    self._dispatcher.part_done(call.seq)
                if finish_reason_of(event) and self._queue.limits.block_tokens:
                    with suppress(UpstreamError):  # the count of hits follows the last token
                        self._note_hits(call, await anext(events, event))
                yield event
        raise UpstreamError("it ended the stream before the answer")

    def _note_hits(self, call: _Call, event: Event) -> None:
        if call.cached_tokens is None and (cached := cached_tokens_of(event)) is not None:
            call.cached_tokens = max(0, min(cached, len(call.request.prompt)))


def _cut_to(request: EngineRequest, answer_tokens: int | None) -> EngineRequest:
    """Give a request the pool's limit on answers, so that it ends alike on every server."""
    sampling = request.sampling
    if answer_tokens is None or sampling.max_tokens <= answer_tokens:
        return request
    least = min(sampling.min_tokens, answer_tokens)
    return replace(request, sampling=replace(sampling, max_tokens=answer_tokens, min_tokens=least))


def _beyond(server: Capabilities, request: EngineRequest) -> str:
    """Return the field of a request that asks for more than such a server can do, or nothing."""
    sampling = request.sampling
    if sampling.logprobs is not None and not server.logprobs:
        return "logprobs"
    if sampling.grammar and not server.grammars:
        return "response_format"
    if (sampling.gbnf and not server.follows_gbnf) or (
        sampling.regex and not server.follows_regexes
    ):
        return "structured_outputs"
    if server.context_tokens and len(request.prompt) + sampling.max_tokens > server.context_tokens:
        return "max_tokens"
    if server.answer_tokens and sampling.max_tokens > server.answer_tokens:
        return "max_tokens"
    exceeded = server.exceeded_range(sampling)
    return exceeded.name if exceeded else ""
