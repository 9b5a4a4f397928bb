"""Everything real that a tenant's answers pass through, on a virtual clock: two engines, failover,
the request path, the ledger's scripts and the signed log. Ids and dates are made repeatable.
"""

import asyncio
import contextlib
import hashlib
import json
import shutil
import time
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from types import SimpleNamespace

from safetensors.torch import load_file, save_file

from sordino.app.cli.evidence.report import render
from sordino.app.inputs.prompts import PromptEncoder
from sordino.app.serving.context import RequestContext
from sordino.app.serving.tasks import repeating
from sordino.metering.ledger import Ledger
from sordino.metering.log.export import export
from sordino.metering.log.keyring import Keyring
from sordino.metering.log.retention import Retention
from sordino.metering.log.signed_log import Log
from sordino.metering.presence import flag_board
from sordino.metering.store import connect
from sordino.replicas.engine.core import Engine
from sordino.replicas.engine.ticket import Ticket
from sordino.replicas.model.adapter import synthetic_pairs
from sordino.replicas.pool.failover import resuming
from sordino.replicas.protocol.settings import EngineSettings
from tests.app.front import LOG_KEY, EmptyDirectory, Front, at_once, make_plan
from tests.metering.levels import held
from tests.metering.test_ledger_against_model import TEST_CLOCK
from tests.replicas.adapters import limits_of
from tests.replicas.models import SMOLLM, download, save_tiny
from tests.virtual_clock import now, run

VOCAB_SIZE, EOS = 49_152, 2
TIERS = ["priority", "default", "flex"]
ROOMY = {"budget": {"bits": 10**6, "concurrent": 100}, "tiers": TIERS}
TENANTS = {"observer": {"budget": {"queries": 6, "per": "366d"}}, "n0": ROOMY, "n1": ROOMY}
SLOW_PACE = {"pace": {"first_ms": 2000, "prompt_token_ms": 1, "token_ms": 100}, "front_ms": 30}
LEVELLED = {
    "pace": {"first_ms": 400, "prompt_token_ms": 5, "token_ms": 100},
    "adapt_bits": 2048,
    "front_ms": 30,
    "frame_tokens": 3,
    "engine": {"kv_cache_tokens": 4096},
}
# In seconds: a rise before a first token, one within a stream, a fall, and a level that refuses.
LEVEL_CHANGES = ((0, 0), (1.28, 2), (22.48, 4), (40, 1), (79, 12), (90, 0))
PATTERN = {"type": "string", "pattern": "^[a-z]*[a-m][a-z]{16}$"}  # its lexer outgrows its limit
SCHEMA = {"type": "json_schema", "json_schema": {"schema": PATTERN}}
LONG = "The ferry leaves at nine and returns at five. " * 8
CALLS = [
    {"prompt": LONG, "max_tokens": 12, "seed": 1, "logprobs": 3},
    {"prompt": LONG, "max_tokens": 40, "temperature": 0, "logprobs": 0},  # loops, so drafts hit,
    {"prompt": "Hi", "max_tokens": 10**6},
    {"prompt": "Hi", "max_tokens": 60, "seed": 2, "response_format": SCHEMA},
    {"prompt": "Hi", "max_tokens": 20, "seed": 3, "frequency_penalty": 1, "stop": ["never"]},
    {"prompt": LONG + "So", "max_tokens": 8, "seed": 4, "min_p": 0.1, "top_p": 0.9},
    {"prompt": LONG, "max_tokens": 30, "seed": 5, "leaves_after_s": 2.5},
    {"prompt": "Hi", "max_tokens": 1, "seed": 6},
]


@dataclass(frozen=True)
class Secret:
    """What a tenant must not be able to tell."""

    neighbours: tuple[int, ...] = ()  # how many of their requests run beside each of its own
    evicts: bool = False  # its cached blocks are gone before each request
    replica: int = 0  # the second drafts tokens, and cuts its steps otherwise
    dies_after: int | None = None  # tokens, each time
    first_token_s: float = 0.001  # how long the engine takes over a prompt
    load_s: float = 0  # how long a request waits for its adapter
    redis_s: float = 0  # how long each call to Redis takes
    refusals: int = 0  # of a neighbour's, before the observer's first call
    level_changes: tuple[tuple[float, int], ...] = LEVEL_CHANGES  # the pool pays for these


CHAT = {"prompt": None, "messages": [{"role": "user", "content": LONG}]}
TOOLS = [
    {
        "function": {
            "name": "find",
            "parameters": {
                "properties": {"q": {"enum": ["a", "b"]}},
                "required": ["q"],
                "additionalProperties": False,
            },
        }
    }
]
# In place of CALLS: a prompt's logprobs, a parser that holds text back, and the Responses API.
AGENTS_CALLS = [
    {"prompt": LONG, "max_tokens": 2, "seed": 1, "logprobs": 2, "echo": True},
    {"prompt": LONG, "max_tokens": 0, "logprobs": 1, "echo": True},
    {"prompt": "Hi", "max_tokens": 9, "seed": 2, "repetition_penalty": 2, "more_prompts": ["So"]},
    CHAT | {"max_tokens": 9, "seed": 3, "reasoning_effort": "low"},
    CHAT
    | {
        "max_tokens": 90,
        "seed": 4,
        "tools": TOOLS,
        "tool_choice": "required",
        "parallel_tool_calls": False,
    },
]
UNANSWERED = [{"role": "user", "content": "Hi"}, {"role": "tool", "tool_call_id": "none"}]
BEGUN = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Well"}]
# In place of CALLS: vLLM's fields, a stop that spares a thought, a broken call and a refused chat.
STEERED_CALLS = [
    {"prompt": "Hi", "max_tokens": 30, "seed": 1, "min_tokens": 9, "logit_bias": {str(EOS): 100}},
    {"prompt": "Hi", "max_tokens": 30, "top_p": 0, "min_tokens": 8}
    | {"logit_bias": {"500": 100}, "stop_token_ids": [500]},
    {"prompt": "Hi", "max_tokens": 30, "seed": 2, "structured_outputs": {"regex": "[a-f]{24}"}},
    CHAT | {"max_tokens": 9, "seed": 3, "messages": BEGUN, "continue_final_message": True},
    CHAT | {"max_tokens": 12, "seed": 4, "reasoning_effort": "low", "stop": list("aeiou")},
    AGENTS_CALLS[-1] | {"max_tokens": 24},
    CHAT | {"max_tokens": 9, "messages": UNANSWERED},
]
# In place of CALLS: answers with no limit, of which the second uses up the budget of tokens.
OPEN_ENDED_CALLS = [
    {"prompt": "Hi", "max_tokens": None, "seed": 1, "min_tokens": 40, "logit_bias": {str(EOS): 99}},
    {"prompt": "Hi", "max_tokens": None, "seed": 2, "ignore_eos": True},
]
RACE = []  # in place of CALLS: see `race`
RACE_GAP_S = 0.004
TEMPLATE = (
    "{% for m in messages %}{{ m.content }}{% for c in m.tool_calls or [] %}<call>"
    "{{ c.function | tojson }}</call>{% endfor %}<|im_end|>{% endfor %}"
    "{{ '<think>' if reasoning_effort }}"
)


def load(folder):
    """A random model with a real vocabulary, whose long tokens make a grammar costly."""
    ids = {"vocab_size": VOCAB_SIZE, "eos_token_id": EOS, "bos_token_id": EOS}
    save_tiny(folder, tie_word_embeddings=True, **ids)
    weights = load_file(folder / "model.safetensors")
    for name in weights:
        if "o_proj" in name or "down_proj" in name:
            weights[name] *= 0.03  # so that the likeliest token is the last one again
    save_file(weights, folder / "model.safetensors")
    shutil.copy(Path(download(SMOLLM), "tokenizer.json"), folder)
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    engines = [
        Engine(EngineSettings(str(folder), "cpu", threads=1)),
        Engine(EngineSettings(str(folder), "cpu", threads=2, max_step_tokens=17, speculation=True)),
    ]
    pairs = [synthetic_pairs(limits_of(folder), n) for n in range(len(TENANTS))]
    loras = dict(zip(TENANTS, map(engines[0].runner.load_lora, pairs), strict=True))
    return SimpleNamespace(
        engines=engines, loras=loras, encoder=PromptEncoder(str(folder), VOCAB_SIZE, [EOS])
    )


class Replicas:
    def __init__(self, loaded, secret):
        self.outputs, self.failovers = [], 0
        self._engines, self._loras, self._secret = loaded.engines, loaded.loras, secret

    def generate(self, request):
        return resuming(self._attempt, request)

    async def _attempt(self, request):
        engine = self._engines[(self._secret.replica + len(request.route.failed)) % 2]
        if self._secret.evicts:
            engine.purge(request.owner)
        results, sent, lora = deque(), 0, request.adapter and self._loras[request.tenant]
        if lora and not request.produced:
            await asyncio.sleep(self._secret.load_s)
        engine.submit(ticket := Ticket(request, time.monotonic(), results.append, lora))
        try:
            while sent != self._secret.dies_after:
                await asyncio.sleep(0.001 if sent else self._secret.first_token_s)
                while not results:
                    engine.step()
                    for each, result in engine.take_results():
                        each.deliver(result)
                if request.tenant == "observer":
                    self.outputs.append(results[0])
                yield results.popleft()
                sent += 1
            self.failovers += 1
            raise ConnectionError
        finally:
            engine.cancel(ticket)


class Elsewhere:
    """Runs real I/O on a loop of its own, in order, each `delay_s` after it was asked for."""

    def __init__(self, target, wait, delay_s):
        self._target, self._wait, self._delay_s = target, wait, delay_s
        self._in_order = asyncio.Lock()

    def __getattr__(self, name):
        if not callable(method := getattr(self._target, name)):
            return method

        async def call(*args):
            due_s = now() + self._delay_s
            async with self._in_order:
                if self._delay_s:
                    await asyncio.sleep(due_s - now())
                return self._wait(method(*args))

        return call


class SlowDirectory(EmptyDirectory):
    def __init__(self, delay_s):
        self._delay_s = delay_s

    async def run(self, script, args):
        await asyncio.sleep(self._delay_s)
        return await super().run(script, args)


class VirtualDate(datetime):
    elapsed_s = 0

    @classmethod
    def now(cls, _zone):
        return datetime.fromtimestamp(1_800_000_000 + cls.elapsed_s, UTC)


def observe(
    loaded,
    redis_url,
    monkeypatch,
    secret,
    pool=SLOW_PACE,
    has_tiers=False,
    calls=CALLS,
    budget=None,
):
    """All that the observer can get, by kind, and the replicas, to show what really happened."""

    def wait(work):
        async def at_this_time():
            await redis.set("test:elapsed_us", round(VirtualDate.elapsed_s * 1e6))
            return await work

        VirtualDate.elapsed_s = now()
        return thread.submit(runner.run, at_this_time()).result()

    def repeatable_context(caller, headers, timer, *more):
        """Its id follows its arrival. A request's choices come at one instant."""
        VirtualDate.elapsed_s, arrival_s = now(), round(timer.from_s, 6)
        ids_at[arrival_s] += 1
        ctx = RequestContext(caller, headers, timer, *more)
        digest = hashlib.sha256(f"{arrival_s} {ids_at[arrival_s]}".encode()).hexdigest()
        ctx.request_id = ctx.facts["request_id"] = digest[:32]
        return ctx

    ids_at = Counter()

    async def neighbour(after_s, number):
        await asyncio.sleep(after_s + number / 10_000)
        fields = {"seed": number, "service_tier": TIERS[number // 2 % 3 if has_tiers else 1]}
        await front.call(5 if number % 3 else 10**6, f"n{number % 2}", LONG, model=model, **fields)

    async def flex(number):
        await asyncio.sleep(1.06 + 0.11 * number)
        return await front.call(4, "observer", LONG, seed=number, service_tier="flex")

    async def race():
        """The observer is refused, and then its requests end all around the journal's flush."""

        async def call_at(at_s, tenant, max_tokens):
            await asyncio.sleep(at_s)
            return await front.call(max_tokens, tenant, "Hi", seed=1)

        others = [call_at(1.1 + n, "n0", 10**6) for n in range(secret.refusals)]
        own = [call_at(10 + n * RACE_GAP_S, "observer", 1) for n in range(12)]
        own.append(call_at(11.7, "observer", 10**6))
        return (await asyncio.gather(*own, *others))[: len(own)]

    async def play():
        wait(redis.flushall())
        stores = [Elsewhere(each, wait, secret.redis_s) for each in (log, flags)]
        # As an ingress does. The directory is left to go stale, so that calls wait for Redis.
        flushing = repeating(0.5, partial(front.recorder.journal.flush, *stores))
        seen, tenant = {"calls": [], "reports": [], "usage": []}, front.plan.tenants["observer"]
        running, batch = [], [asyncio.create_task(flex(n)) for n in range(5 * has_tiers)]
        if calls is RACE:
            seen["calls"] = await race()
        for turn, fields in enumerate(calls):
            count = secret.neighbours[turn % len(secret.neighbours)] if secret.neighbours else 0
            others = [asyncio.create_task(neighbour(0.9985, n)) for n in range(count)]
            await asyncio.sleep(1)
            fields = dict(
                fields,
                model=model,
                tenant="observer",
                service_tier=TIERS[turn % 2 if has_tiers else 1],
            )
            leaves_after_s = fields.pop("leaves_after_s", 15)
            seen["calls"].append(await front.call_and_leave(leaves_after_s, **fields))
            seen["reports"] += [
                await front.report(kind, "observer") for kind in ("budget", "isolation")
            ]
            seen["usage"].append(await front.usage("observer", period="hour"))
            running += others
            await asyncio.sleep(20 * (turn + 1) - now())
        await asyncio.gather(*running, asyncio.sleep(1000 - now()))
        seen["flex"] = await asyncio.gather(*batch)
        flushing.cancel()
        wait(log.seal(LOG_KEY, Retention(10**9, 10**9)))
        seen["export"] = wait(lines())
        seen["page"] = wait(
            render(
                log,
                tenant,
                {n: p.config for n, p in front.plan.pools.items()},
                seen["export"],
                LOG_KEY,
            )
        )
        return seen

    async def lines():
        return [line async for line in export(log, Keyring(b"", (LOG_KEY,)), "observer")]

    monkeypatch.setattr("sordino.app.serving.intake.RequestContext", repeatable_context)
    for module in ("inputs.answers.parser", "api.openai.responses.reply"):
        monkeypatch.setattr(
            f"sordino.app.{module}.secrets", SimpleNamespace(token_hex=lambda _: "id")
        )
    monkeypatch.setattr("sordino.app.api.openai.responses.reply.time", SimpleNamespace(time=int))
    monkeypatch.setattr("sordino.app.serving.context.datetime", VirtualDate)
    monkeypatch.setattr("sordino.metering.log.export.datetime", VirtualDate)
    monkeypatch.setattr("sordino.replicas.scheduler.costs.CostEstimate.observe", lambda *_: None)
    monkeypatch.setattr("sordino.app.inputs.tenant_executor.TenantExecutor.run", at_once)
    for engine in loaded.engines:
        for name in TENANTS:
            engine.purge(f"tenant:{name}")
    with ThreadPoolExecutor(1) as thread, contextlib.ExitStack() as stack:
        runner, redis = asyncio.Runner(), connect(redis_url)
        stack.callback(lambda: thread.submit(runner.close).result())
        stack.callback(lambda: thread.submit(runner.run, redis.aclose()).result())
        ledger, log, flags = Ledger(redis, TEST_CLOCK), Log(redis, TEST_CLOCK), flag_board(redis)
        # With no guarantee, a repeated prompt gets an early look.
        unbacked = {"observer": TENANTS["observer"] | {"guaranteed_cache_tokens": 0}}
        tenants = TENANTS | unbacked if pool is LEVELLED else TENANTS
        if calls is RACE or budget:
            tenants = tenants | {"observer": {"budget": {"per": "366d"} | (budget or {})}}
        if has_tiers:
            own = {"tiers": TIERS, "budget": {"concurrent": 1, "per": "366d"}}
            tenants = tenants | {"observer": tenants["observer"] | own}
        if model := "own" if "adapters" in pool else None:
            tenants = {n: each | {"adapters": {model: {"path": n}}} for n, each in tenants.items()}
        plan = make_plan(pool | {"flex_wait_s": 50}, tenants)
        replicas = Replicas(loaded, secret)
        front = Front(
            plan,
            replicas,
            lambda _: Elsewhere(ledger, wait, secret.redis_s),
            encoder=loaded.encoder,
            scripts=SlowDirectory(secret.redis_s),
        )
        front.path.ledger.offset_s += 1_800_000_000
        front.path.pools.levels["shared"].learn(held(*secret.level_changes), 10**6)
        return run(play()), replicas
