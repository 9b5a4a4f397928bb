"""Penalties and grammars: what a request changes in its own logits."""

from collections import Counter
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait

import numpy as np
import torch
from llguidance import LLMatcher
from torch import Tensor

from sordino.replicas.model.grammar import Grammars
from sordino.replicas.protocol.request import EngineRequest

_USUAL_MASK_S = 0.001  # a step waits this long for masks, and then goes without their requests


class LogitsProcessor:
    """One request's. Masks are made on its party's thread, so a costly one delays no other."""

    def __init__(
        self, request: EngineRequest, grammars: Grammars | None, thread: ThreadPoolExecutor
    ) -> None:
        self.has_failed = False  # the grammar passed its limits, and the answer was cut short
        self.mask: Future[Tensor] | None = None  # of the tokens that may not come next
        self._sampling, self._grammars, self._thread = request.sampling, grammars, thread
        self._counts: Counter[int] = Counter()
        self._prompt = list(set(request.prompt)) if self._sampling.repetition_penalty != 1 else []
        self._matcher: LLMatcher | None = None
        self._bitmask: bytes | None = None
        self.advance(request.produced)

    def advance(self, tokens: Iterable[int]) -> None:
        self._counts.update(tokens := list(tokens))
        if self._sampling.grammar and self._grammars:
            self.mask = self._thread.submit(self._next_mask, self._grammars, tokens)

    @torch.inference_mode()
    def apply(self, logits: Tensor) -> None:
        if self._prompt:
            penalty, seen = (
                self._sampling.repetition_penalty,
                torch.tensor([*self._prompt, *self._counts]),
            )
            logits[seen] = torch.where((own := logits[seen]) > 0, own / penalty, own * penalty)
        frequency, presence = self._sampling.frequency_penalty, self._sampling.presence_penalty
        if self._counts and (frequency or presence):
            penalties = [presence + frequency * count for count in self._counts.values()]
            logits[list(self._counts)] -= logits.new_tensor(penalties)
        if self.mask:
            logits.masked_fill_(self.mask.result().to(logits.device)[: len(logits)], -torch.inf)

    def _next_mask(self, grammars: Grammars, tokens: list[int]) -> Tensor:
        self._matcher = self._matcher or grammars.matcher(self._sampling.grammar)
        # Masks count towards the grammar's limits, so a resumed request makes each earlier one too.
        if self._bitmask is None:
            self._bitmask = self._matcher.compute_bitmask()
        for token in tokens:
            self._matcher.consume_token(token)
            self._bitmask = self._matcher.compute_bitmask()
        bits = np.frombuffer(self._bitmask, np.uint8)
        allowed = np.unpackbits(bits, bitorder="little")
        if self._matcher.is_error():
            self.has_failed = True
            allowed[:] = 0
            allowed[grammars.tokenizer.eos_token] = 1
        return torch.from_numpy(allowed == 0)


class LogitsProcessors:
    """Those of an engine's requests, by any key."""

    def __init__(self, grammars: Grammars | None) -> None:
        self._grammars = grammars
        self._of: dict[object, LogitsProcessor] = {}
        self._threads: dict[str, ThreadPoolExecutor] = {}
        self._users: Counter[str] = Counter()
        self._drained: dict[str, Future[None]] = {}

    def get(self, key: object) -> LogitsProcessor | None:
        return self._of.get(key)

    def add(self, key: object, request: EngineRequest) -> None:
        if request.sampling.needs_logits_processor:
            thread = self._threads.setdefault(request.party, ThreadPoolExecutor(1, "grammar"))
            self._users[request.party] += 1
            self._drained.pop(request.party, None)
            self._of[key] = LogitsProcessor(request, self._grammars, thread)

    def remove(self, key: object, request: EngineRequest) -> None:
        if processor := self._of.pop(key, None):
            if processor.mask:
                processor.mask.cancel()
            self._users[request.party] -= 1
            if not self._users[request.party]:
                self._drained[request.party] = self._threads[request.party].submit(lambda: None)
        # A thread outlives its party's last mask, or cancelling would get the party a second one.
        for party in [party for party, marker in self._drained.items() if marker.done()]:
            del self._drained[party], self._users[party]
            self._threads.pop(party).shutdown(wait=False)

    def unready(self) -> set[object]:
        masks = {each.mask: key for key, each in self._of.items() if each.mask}
        return {masks[mask] for mask in wait(masks, _USUAL_MASK_S).not_done} if masks else set()
