"""Replicas on the virtual clock: the real scheduler or queue, with steps of modelled length."""

import asyncio
import math
import random
import re
import tempfile
from contextlib import aclosing
from pathlib import Path

import pytest

from sordino.app.planning.simulation import STEP_NOISE
from sordino.replicas.protocol.deadlines import Load
from sordino.replicas.protocol.outputs import EngineOutput
from sordino.replicas.protocol.tokens import Token
from sordino.replicas.scheduler.costs import CostEstimate
from sordino.replicas.scheduler.forecast import LOAD_EVERY_S
from sordino.replicas.scheduler.scheduler import Scheduler
from sordino.replicas.scheduler.sequence import work_of
from sordino.replicas.scheduler.simulation import first_come_request
from tests.replicas.backends import modelled
from tests.replicas.backends.modelled import ModelledServer, backend_on
from tests.virtual_clock import now

TOKEN_ID = ord("x")


def answer_tokens(request):
    """A prompt that starts with "=N " is answered in N tokens, however many it may have."""
    stated = re.match(r"=(\d+) ", "".join(map(chr, request.prompt[:8])))
    return min(int(stated[1]) if stated else math.inf, request.sampling.max_tokens)


class BuiltinReplica:
    """Takes requests and cancellations between steps, as the engine's thread does."""

    def __init__(self, sheet, seed=0):
        self.scheduler = Scheduler(sheet.settings, b"secret", CostEstimate(sheet.costs))
        self._costs, self._random = sheet.costs, random.Random(seed)
        self._commands, self._outputs, self._stepping = [], {}, None
        self._load, self._load_at_s = Load(), -math.inf

    async def start(self):
        pass

    def load(self):
        return self._load

    def follow(self, change):
        self._between_steps(lambda: self.scheduler.follow(change))

    async def generate(self, request):
        outputs, received_s, added = asyncio.Queue(), now(), []
        tokens = answer_tokens(request)

        def add():
            added.append(self.scheduler.add(request, received_s))
            self._outputs[added[0]] = outputs, tokens

        self._between_steps(add)
        try:
            for _ in range(tokens):
                yield await outputs.get()
        finally:
            self._between_steps(lambda: self._remove(added[0]))

    def _between_steps(self, command):
        self._commands.append(command)
        self._stepping = self._stepping or asyncio.create_task(self._run())

    def _remove(self, seq):
        if self._outputs.pop(seq, None):
            self.scheduler.remove(seq)

    async def _run(self):
        while self._commands or not self.scheduler.idle:
            while self._commands:
                self._commands.pop(0)()
            if now() - self._load_at_s >= LOAD_EVERY_S:
                self._load, self._load_at_s = self.scheduler.load(now()), now()
            if not self.scheduler.idle:
                await self._step()
        self._load, self._stepping = Load(), None

    async def _step(self):
        plan = self.scheduler.plan(started_s := now())
        assert plan, "the scheduler is stuck"
        noise = self._random.uniform(1 - STEP_NOISE, 1 + STEP_NOISE)
        await asyncio.sleep(self._costs.work_s(work_of(plan)) * noise)
        sampled = {chunk.seq: (TOKEN_ID,) for chunk in plan if chunk.samples}
        self.scheduler.apply(plan, sampled, started_s, now())
        for seq in sampled:
            outputs, tokens = self._outputs[seq]
            is_last = seq.generated == tokens
            token = Token(TOKEN_ID, "x", "length" if is_last else None)
            outputs.put_nowait(EngineOutput(token, seq.cached_tokens))
            if is_last:
                self._remove(seq)


class _FirstComeServer(ModelledServer):
    """Works as vLLM does: in order of arrival, with a prefix cache and a limit on its blocks."""

    def __init__(self, sheet):
        super().__init__(cache_tokens=sheet.engine.kv_cache_tokens)
        self._engine = BuiltinReplica(sheet)

    async def events(self, prompt, sampling, salt, _adapter):
        await asyncio.sleep(self.call_s)
        request = first_come_request(prompt, sampling, salt)
        async with aclosing(self._engine.generate(request)) as outputs:
            async for output in outputs:
                self.heard_s, token = now(), output.token
                listed = {"token_logprobs": [-1], "top_logprobs": [{f"token_id:{token.id}": -1}]}
                choice = {"text": token.text, "token_ids": [token.id], "logprobs": listed}
                yield {"choices": [choice | {"finish_reason": token.finish_reason}]}
        details = {"cached_tokens": output.cached_tokens}
        yield {"choices": [], "usage": {"prompt_tokens_details": details}}


class QueuedReplica:
    """The upstream backend and its queue, before such a server."""

    def __init__(self, sheet):
        with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
            patch.setattr(modelled, "STEP_TOKENS", sheet.engine.max_step_tokens)
            sizes = sheet.engine.max_rows, sheet.engine.kv_cache_tokens
            self._backend = backend_on(_FirstComeServer(sheet), Path(folder), patch, *sizes)
        self.generate, self.load = self._backend.generate, self._backend.load

    async def start(self):
        await self._backend.capabilities()
        await self._backend.measure(8, 256)

    def follow(self, change):
        self._backend.follow(change)
