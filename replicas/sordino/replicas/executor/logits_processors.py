"""Biases, penalties, `min_tokens` and grammars: what a request changes in its own logits."""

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
        self,
        request: EngineRequest,
        grammars: Grammars | None,
        eos_ids: frozenset[int],
        thread: ThreadPoolExecutor,
    ) -> None:
        self.has_failed = False  # the grammar passed its limits, and the answer was cut short
        self.mask: Future[Tensor] | None = None  # of the tokens that may not come next
        sampling = request.sampling
        self._sampling, self._grammars, self._thread = sampling, grammars, thread
        self._counts: Counter[int] = Counter()
        self._generated = 0
        self._prompt = list(set(request.prompt)) if sampling.repetition_penalty != 1 else []
        self._own_stop_ids = [*sampling.stop_token_ids, *sampling.end_ids]
        self._stop_ids = [*eos_ids, *self._own_stop_ids]
        self._biased_ids = torch.tensor([token for token, _ in sampling.logit_bias])
        self._biases = torch.tensor([bias for _, bias in sampling.logit_bias], dtype=torch.float32)
        self._matcher: LLMatcher | None = None
        self._bitmask: bytes | None = None
        self.advance(request.produced)

    def advance(self, tokens: Iterable[int]) -> None:
        self._counts.update(tokens := list(tokens))
        self._generated += len(tokens)
        if self._sampling.grammar and self._grammars:
            self.mask = self._thread.submit(self._next_mask, self._grammars, tokens, self._may_stop)

    @property
    def has_mask(self) -> bool:
        """Whether the mask for its next token is ready, if it needs one."""
        return self.mask is None or self.mask.done()

    @torch.inference_mode()
    def apply(self, logits: Tensor) -> None:
        """Change one row of logits in place, in vLLM's order: biases, penalties, and then masks."""
        if self._sampling.logit_bias:
            self._biased_ids = self._biased_ids.to(logits.device)
            self._biases = self._biases.to(logits.device)
            logits[self._biased_ids] += self._biases
        self._penalise(logits)
        if self.mask:
            logits.masked_fill_(self.mask.result().to(logits.device)[: len(logits)], -torch.inf)
        elif not self._may_stop:
            logits[self._stop_ids] = -torch.inf

    @property
    def _may_stop(self) -> bool:
        return self._generated >= self._sampling.min_tokens

    def _penalise(self, logits: Tensor) -> None:
        if self._prompt:
            penalty = self._sampling.repetition_penalty
            seen = torch.tensor([*self._prompt, *self._counts])
            logits[seen] = torch.where((own := logits[seen]) > 0, own / penalty, own * penalty)
        frequency, presence = self._sampling.frequency_penalty, self._sampling.presence_penalty
        if self._counts and (frequency or presence):
            penalties = [presence + frequency * count for count in self._counts.values()]
            logits[list(self._counts)] -= logits.new_tensor(penalties)

    def _next_mask(self, grammars: Grammars, tokens: list[int], may_stop: bool) -> Tensor:
        self._matcher = self._matcher or grammars.matcher(self._sampling.grammar)
        # Masks count towards the grammar's limits, so a resumed request makes each earlier one too.
        if self._bitmask is None:
            self._bitmask = self._matcher.compute_bitmask()
        for token in tokens:
            self._matcher.consume_token(token)
            self._bitmask = self._matcher.compute_bitmask()
        bits = np.frombuffer(self._bitmask, np.uint8)
        allowed, eos = np.unpackbits(bits, bitorder="little"), grammars.tokenizer.eos_token
        if self._matcher.is_error():
            self.has_failed = True
            allowed[:] = 0
            allowed[eos] = 1
            return torch.from_numpy(allowed == 0)
        if allowed[eos]:  # where the answer may end, the request's own stop tokens may end it
            allowed[self._own_stop_ids] = 1
        if not may_stop:
            going_on = allowed.copy()
            going_on[self._stop_ids] = 0
            if going_on.any():  # or else the grammar has the last word
                allowed = going_on
        return torch.from_numpy(allowed == 0)


class LogitsProcessors:
    """Those of an engine's requests, by any key."""

    def __init__(self, grammars: Grammars | None, eos_ids: frozenset[int]) -> None:
        self._grammars, self._eos_ids = grammars, eos_ids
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
            self._of[key] = LogitsProcessor(request, self._grammars, self._eos_ids, thread)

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
