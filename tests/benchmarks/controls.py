"""What each isolation control and each shared resource costs or saves, as ratios within one run."""

import argparse
import asyncio
import statistics
import time
from dataclasses import replace

import psutil
import torch

from sordino.replicas.executor.cpu.matmul import Linear
from sordino.replicas.executor.cpu.thread_pool import ThreadPool
from sordino.replicas.model.checkpoint import inspect_checkpoint
from sordino.replicas.protocol.settings import EngineSettings
from tests.benchmarks.harness import ANSWER_TOKENS, MODEL, PROMPT_TOKENS, Endpoint, Words, running
from tests.replicas.models import download, make_request, start, together
from tests.replicas.scheduler import traffic
from tests.replicas.scheduler.test_scheduler import Driver

PREFIX_TOKENS, QUESTION_TOKENS = 512, 16
TENANTS = [str(n) for n in range(16)]
PASSAGE = (
    "The ferry leaves the north pier at seven each morning, calls at both islands, and is back "
    "before the tide turns. Bicycles travel free, but cars must be booked a day ahead. In winter "
    "the second crossing is often cancelled, and tickets are then refunded at the harbour office."
)
REPEATING = [f"{PASSAGE}\n\n{PASSAGE}\n\nThe ferry"]
NOT_REPEATING = [
    "Write a short story about a lighthouse keeper who finds a strange map.\n\n",
    "The history of the printing press begins",
    "Explain to a child why the moon changes shape.\n\n",
]


async def compare(title, rounds, **arms):
    """The arms take turns. Prints each one's median, and its median ratio to the first arm."""
    samples = {name: [] for name in arms}
    for turn in range(rounds):
        for name in reversed(arms) if turn % 2 else arms:
            samples[name].append(await arms[name]())
    print(f"\n{title}")
    base = next(iter(samples.values()))
    for name, values in samples.items():
        ratio = statistics.median(a / b for a, b in zip(values, base, strict=True))
        print(f"  {name:<22}{statistics.median(values):10.2f}  ({ratio:.3f})", flush=True)


async def prefixes(service, public):
    words, (one, *_) = Words(), (tenants := [Endpoint.of(service, f"plain-{t}") for t in TENANTS])

    def fresh(tokens=PREFIX_TOKENS):
        return words.prompt(tokens)[0]

    async def first_token_ms(prefix, cached_tokens):
        seconds, usage = await one.complete(prefix + fresh(QUESTION_TOKENS), max_tokens=1)
        assert usage["prompt_tokens_details"]["cached_tokens"] == cached_tokens
        return 1000 * seconds

    await one.complete((own := fresh()) + " a", max_tokens=1)
    await compare(
        f"First token after a {PREFIX_TOKENS}-token prefix and {QUESTION_TOKENS} new tokens, ms",
        rounds=7,
        cold=lambda: first_token_ms(fresh(), 0),
        cached=lambda: first_token_ms(own, PREFIX_TOKENS),
        public=lambda: first_token_ms(public, PREFIX_TOKENS),
    )

    async def rate(callers, system):
        chats = [
            [
                {"role": "system", "content": system},
                {"role": "user", "content": fresh(PROMPT_TOKENS)},
            ]
            for _ in callers
        ]
        started_s = time.monotonic()
        await asyncio.gather(*(c.complete(chat) for c, chat in zip(callers, chats, strict=True)))
        return len(chats) * ANSWER_TOKENS / (time.monotonic() - started_s)

    await one.complete([{"role": "system", "content": own}], max_tokens=1)
    await compare(
        f"16 chats with one {PREFIX_TOKENS}-token system prompt, tokens a second",
        rounds=3,
        one_tenant_cached=lambda: rate([one] * 16, own),
        sixteen_public=lambda: rate(tenants, public),
        sixteen_not_public=lambda: rate(tenants, fresh()),
    )


async def speculation(service):
    plain, guessing = (Endpoint.of(service, f"{pool}-0") for pool in ("plain", "ngram"))

    async def one_by_one(endpoint, prompts, **options):
        # A new salt each time, so that the prompt's own cost is always counted.
        options |= {"seed": 1, "cache_salt": str(time.time())}
        seconds = [(await endpoint.complete(prompt, **options))[0] for prompt in prompts]
        return len(prompts) * ANSWER_TOKENS / sum(seconds)

    for title, prompts, temperature in [
        ("repeats its prompt", REPEATING, 0),
        ("does not repeat", NOT_REPEATING, 0.8),
    ]:
        await compare(
            f"Text that {title}, one stream, tokens a second",
            rounds=7,
            plain=lambda p=prompts, t=temperature: one_by_one(plain, p, temperature=t),
            ngram=lambda p=prompts, t=temperature: one_by_one(guessing, p, temperature=t),
        )

    def many(endpoint):
        options = {"temperature": 0.8, "seed": 1, "cache_salt": str(time.time())}
        return endpoint.tokens_per_s([f"{n}. {NOT_REPEATING[n % 3]}" for n in range(16)], **options)

    await compare(
        "Text that does not repeat, 16 streams, tokens a second",
        rounds=5,
        plain=lambda: many(plain),
        ngram=lambda: many(guessing),
    )


async def memory(service):
    """Fills the whole KV pool first, since its pages count only once they are touched."""
    settings, shape = EngineSettings(""), inspect_checkpoint(download(MODEL))
    filler = Endpoint.of(service, "plain-0")
    while (await service.pools["plain"].stats.remote()).free_blocks > 4:
        await filler.tokens_per_s([Words().prompt(255)[0] for _ in range(16)], max_tokens=2)
    tokens = settings.kv_cache_tokens + 2 * PREFIX_TOKENS
    pool = tokens * shape.layers * 2 * shape.kv_heads * shape.head_size * 4
    weights = sum(path.stat().st_size for path in shape.weight_files)
    (replica,) = [p for p in psutil.Process().children(True) if "pool-plain" in str(p.cmdline())]
    with open(f"/proc/{replica.pid}/status") as status:  # noqa: ASYNC230, PTH123
        peak = next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM"))
    print(
        f"\nReplica's peak memory {peak / 1e9:.2f} GB: weights {weights / 1e9:.2f}, KV pool "
        f"{pool / 1e9:.2f}, the rest {(peak - weights - pool) / 1e9:.2f}"
    )


async def own_passes():
    """On the engine alone: no config lets a sensitive tenant share an unpaced pool."""

    async def rate(worker, sensitive):
        requests = [
            make_request(Words().prompt(PROMPT_TOKENS)[1], ANSWER_TOKENS, t) for t in TENANTS
        ]
        requests[:sensitive] = [
            replace(request, sensitive=True) for request in requests[:sensitive]
        ]
        started_s = time.monotonic()
        await together(worker, requests)
        return len(requests) * ANSWER_TOKENS / (time.monotonic() - started_s)

    with start(download(MODEL)) as worker:
        await compare(
            "16 tenants with a stream each, by how many are sensitive, tokens a second",
            rounds=3,
            **{str(count): lambda count=count: rate(worker, count) for count in (0, 1, 4, 16)},
        )


async def invariant_products():
    """Invariance has no switch, so this sets our products against torch's, which are not."""
    weights = [torch.randn(3072, 576).bfloat16() for _ in range(30)]
    threads, wide = ThreadPool(torch.get_num_threads()), [weight.float() for weight in weights]
    ours = [Linear(threads, weight) for weight in weights]

    async def ms(layers, rows):
        inputs, started_s = torch.randn(rows, 576), time.perf_counter()
        for layer in layers:
            layer(inputs)
        return 1000 * (time.perf_counter() - started_s)

    stock = [lambda x, weight=weight: torch.nn.functional.linear(x, weight) for weight in wide]
    for rows in (1, 16, 256):
        await compare(
            f"30 linear layers of 576 by 3,072 on {rows} rows, ms",
            rounds=15,
            torch=lambda rows=rows: ms(stock, rows),
            invariant=lambda rows=rows: ms(ours, rows),
        )


async def scheduler():
    async def ms_a_step(queued, is_paced):
        driver = Driver(blocks=2048, speculation=True)
        arrivals = [(0.0, traffic.request(f"tenant{n % (queued // 2)}")) for n in range(queued)]
        for _, request in traffic.paced(arrivals) if is_paced else arrivals:
            driver.add(request)
        started_s = time.process_time()
        for _ in range(50):
            driver.step()
        return 1000 * (time.process_time() - started_s) / 50

    for is_paced in (False, True):
        await compare(
            f"Scheduler's ms a step by requests queued, {'paced' if is_paced else 'unpaced'}",
            rounds=15,
            **{str(n): lambda n=n, p=is_paced: ms_a_step(n, p) for n in (32, 100, 320)},
        )


ALONE = {"scheduler": scheduler, "invariance": invariant_products, "sensitive": own_passes}
SERVED = ("prefixes", "speculation", "memory")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=[*ALONE, *SERVED], default=[*ALONE, *SERVED])
    parts = parser.parse_args().parts
    for name in ALONE.keys() & parts:
        asyncio.run(ALONE[name]())
    if not set(SERVED) & set(parts):
        return
    public = Words().prompt(PREFIX_TOKENS)[0]
    pools = {
        "plain": {"pace": "none", "public_prefixes": [public]},
        "ngram": {"pace": "none", "speculation": "ngram"},
    }
    with running({name: {} for name in TENANTS}, pools) as service:

        async def served():
            if "prefixes" in parts:
                await prefixes(service, public)
            if "speculation" in parts:
                await speculation(service)
            if "memory" in parts:
                await memory(service)

        asyncio.run(served())


if __name__ == "__main__":
    main()
