"""What the live benchmarks share: the real service, synthetic prompts and timed calls."""

import asyncio
import contextlib
import functools
import json
import random
import re
import subprocess
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

import aiohttp
import psutil

from sordino.app.config.schema import Config
from sordino.app.launch.local import local_service
from sordino.client import AsyncClient, SordinoError
from tests.replicas.models import SMOLLM, download
from tests.server import config_of, key_of

MODEL = SMOLLM
FIRST_RELEASE = "ea24c19"
PROMPT_TOKENS, ANSWER_TOKENS = 128, 64
# The benchmarks measure the price, so no budget may cut a run short.
UNLIMITED = {"queries": 10**9, "tokens": 10**12, "bits": 10**9, "concurrent": 1000}


@contextlib.contextmanager
def running(tenants, pools, **sections):
    """Each tenant exists in every pool, as `POOL-NAME`."""
    tenants = {
        f"{pool}-{name}": {"pool": pool, "budget": UNLIMITED} | settings
        for pool in pools
        for name, settings in tenants.items()
    }
    with tempfile.TemporaryDirectory() as state_dir:
        config = config_of(MODEL, tenants, pools=pools, state_dir=state_dir, **sections)
        with local_service(Config.model_validate(config), Path(), print) as service:
            print({name: pool.pace for name, pool in service.policies.items()}, flush=True)
            yield service


@contextlib.contextmanager
def first_release():
    """The environment in which `sordino` runs version 0.1, taken from this clone's history."""
    roots = ["app", "metering", "protos", "replicas"]
    archive = subprocess.check_output(["git", "archive", FIRST_RELEASE, *roots])
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        yield {"PYTHONPATH": ":".join(f"{folder}/{root}" for root in roots)}


def processes(title):
    children = psutil.Process().children(recursive=True)
    return [child for child in children if title in " ".join(child.cmdline())]


def process(title):
    return processes(title)[0]


@contextlib.contextmanager
def cpu_of(*titles):
    """Fills a dict with the seconds of CPU that each process used."""
    used = {title: -sum(process(title).cpu_times()[:2]) for title in titles}
    yield used
    for title in titles:
        used[title] += sum(process(title).cpu_times()[:2])


@functools.cache
class Words:
    def __init__(self):
        vocab = json.loads(Path(download(MODEL), "vocab.json").read_text())
        self._ids = {f" {w[1:]}": n for w, n in vocab.items() if re.fullmatch("Ġ[a-z]{3,}", w)}
        self._words = list(self._ids)

    def prompt(self, tokens):
        """Unrelated to any other, and of exactly this many tokens: its text and its ids."""
        words = random.choices(self._words, k=tokens)
        return "".join(words), [self._ids[word] for word in words]


@dataclass
class Endpoint:
    """An OpenAI-compatible server. Answers are streamed, greedy and never cut short."""

    url: str
    key: str = "unused"

    @classmethod
    def of(cls, service, tenant):
        return cls(f"{service.http_url}/v1", key_of(tenant))

    async def complete(self, prompt, max_tokens=ANSWER_TOKENS, **options):
        """Its seconds and its usage. A list is a chat."""
        route, field = ("", "prompt") if isinstance(prompt, str) else ("/chat", "messages")
        body = {"model": MODEL, field: prompt, "max_tokens": max_tokens, "ignore_eos": True}
        body |= {"temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
        async with aiohttp.ClientSession(raise_for_status=True) as session:
            started_s = time.monotonic()
            response = await session.post(
                f"{self.url}{route}/completions",
                json=body | options,
                headers={"authorization": f"Bearer {self.key}"},
            )
            events = (await response.read()).split(b"\n\n")
            seconds = time.monotonic() - started_s
        usage = json.loads(events[-3].removeprefix(b"data:"))["usage"]
        assert usage["completion_tokens"] == max_tokens
        return seconds, usage

    async def tokens_per_s(self, prompts, **options):
        """Sends them all at once, as a static batch would take them."""
        started_s = time.monotonic()
        answers = await asyncio.gather(*(self.complete(prompt, **options) for prompt in prompts))
        tokens = sum(usage["completion_tokens"] for _, usage in answers)
        return tokens / (time.monotonic() - started_s)


@dataclass
class RequestContext:
    sent_s: float
    token_times_s: list = field(default_factory=list)
    ended_s: float | None = None
    usage: object = None
    error: SordinoError | None = None

    @property
    def first_token_s(self):
        return self.token_times_s[0] - self.sent_s

    @property
    def total_s(self):
        return self.ended_s - self.sent_s


class Users:
    """The tenants of one pool. On leaving, it cancels whatever they are still doing."""

    def __init__(self, service, pool):
        self.service, self.pool = service, pool
        self._clients = {}
        self._tasks = []

    async def call(self, name, prompt=PROMPT_TOKENS, max_tokens=ANSWER_TOKENS, log=None, tier=""):
        if name not in self._clients:
            key = key_of(f"{self.pool}-{name}")
            self._clients[name] = AsyncClient(self.service.grpc_address, key)
        text = prompt if isinstance(prompt, str) else Words().prompt(prompt)[0]
        call = RequestContext(time.monotonic())
        if log is not None:
            log.append(call)
        options = {"max_tokens": max_tokens, "ignore_eos": True, "temperature": 0}
        options["service_tier"] = tier
        try:
            async for response in self._clients[name].generate(text, **options):
                call.token_times_s.append(time.monotonic())
                call.usage = response.usage
        except SordinoError as error:
            call.error, call.usage = error, error.usage
        call.ended_s = time.monotonic()
        return call

    def start(self, work):
        self._tasks.append(task := asyncio.create_task(work))
        return task

    async def stop(self):
        """Returns once the engine is idle."""
        tasks, self._tasks = self._tasks, []
        for task in tasks:
            task.cancel()
        for outcome in await asyncio.gather(*tasks, return_exceptions=True):
            if isinstance(outcome, Exception):
                raise outcome
        while True:
            stats = await self.service.pools[self.pool].stats.remote()
            if not stats.running + stats.waiting:
                return
            await asyncio.sleep(0.2)

    async def __aenter__(self):
        return self

    async def __aexit__(self, *exc_info):
        await self.stop()
        for client in self._clients.values():
            await client.close()
