"""A server that works as vLLM does, in order of arrival, on the virtual clock."""

import asyncio
from dataclasses import dataclass, field

from sordino.replicas.backends.upstream import backend
from sordino.replicas.backends.upstream.server import Address
from sordino.replicas.scheduler.costs import StepCosts, Work
from sordino.replicas.scheduler.server_queue import ServerLimits
from tests.replicas.models import EOS, byte_level_tokenizer
from tests.virtual_clock import now

COSTS = StepCosts(step_s=0.01, token_s=1e-4, sample_s=1e-4, key_s=1e-7, pair_s=1e-9)
STEP_TOKENS = 512


@dataclass(eq=False)
class Call:
    prompt: tuple
    blocks: list  # a hash for each whole block, of the salt and of all up to its end
    computed: int
    left: int
    tokens: asyncio.Queue = field(default_factory=asyncio.Queue)


class ModelledServer:
    def __init__(self, block=16, salted=True, reports=True, call_s=0.002, cache_tokens=None):
        self.block, self.salted, self.reports, self.call_s = block, salted, reports, call_s
        self.address, self.cache_tokens = Address("modelled", "m", 30), cache_tokens
        self.heard_s, self.most_calls, self.prompts = 0, 0, []
        self.slowness, self.decode_error = 1, 0
        self.may_cache, self.obeys = True, True  # a call that asks it to cache nothing
        self.noise_s, self.evicts, self.hides_hits = (lambda: 0), (lambda: False), False
        self._cached, self._calls, self._stepping = set(), [], None

    async def events(self, prompt, sampling, salt, _adapter):
        await asyncio.sleep(self.call_s + self.noise_s())
        self.prompts.append(prompt)
        salt = salt * self.salted
        if self.evicts() or (self.obeys and not self.may_cache):
            self._cached.clear()
        blocks = self._block_hashes(prompt, salt)
        ends = range(self.block, len(prompt), self.block)
        hits = max((n for n in ends if blocks[n // self.block - 1] in self._cached), default=0)
        self._calls.append(call := Call(prompt, blocks, hits, sampling.max_tokens))
        self.most_calls = max(self.most_calls, len(self._calls))
        self._stepping = self._stepping or asyncio.create_task(self._step())
        try:
            for left in reversed(range(sampling.max_tokens)):
                await call.tokens.get()
                self.heard_s, reason = now(), None if left else "length"
                logprob = -1 - self.decode_error * (left < sampling.max_tokens - 1)
                listed = {"token_logprobs": [logprob], "top_logprobs": [{"token_id:70": logprob}]}
                choice = {"text": "g", "token_ids": [70], "logprobs": listed}
                yield {"choices": [choice | {"finish_reason": reason}]}
            details = {"cached_tokens": 0 if self.hides_hits else hits} if self.reports else None
            yield {"choices": [], "usage": {"prompt_tokens_details": details}}
        finally:
            call.left = 0

    async def context_tokens(self):
        return 2**20

    async def detokenize(self, tokens):
        return byte_level_tokenizer().decode(tokens)

    async def kv_cache_tokens(self):
        return self.cache_tokens

    def _block_hashes(self, prompt, salt):
        hashes = [salt]
        for end in range(self.block, len(prompt) + 1, self.block):
            hashes.append(hash((hashes[-1], prompt[end - self.block : end])))
        return hashes[1:]

    async def _step(self):
        while calls := [call for call in self._calls if call.left > 0]:
            room, chunks = STEP_TOKENS, {}
            for call in calls:
                if tokens := min(room, max(1, len(call.prompt) - call.computed)):
                    chunks[call], room = (call.computed, tokens, 1), room - tokens
            await asyncio.sleep(self.slowness * COSTS.work_s(Work.of(chunks.values())))
            for call, (start, tokens, _) in chunks.items():
                call.computed += tokens
                self._cached.update(call.blocks[start // self.block : call.computed // self.block])
                if call.computed >= len(call.prompt):
                    call.left -= 1
                    call.tokens.put_nowait(None)
            self._calls = [call for call in self._calls if call.left > 0]
        self._stepping = None


def backend_on(server, folder, monkeypatch, max_rows=64, context_tokens=16_000):
    byte_level_tokenizer().save(str(folder / "tokenizer.json"))
    monkeypatch.setattr(backend, "Server", lambda *_: server)
    model = backend.ServedModel(str(folder), EOS + 1, (EOS,), context_tokens)
    return backend.UpstreamBackend(server.address, model, ServerLimits(max_rows, STEP_TOKENS))
