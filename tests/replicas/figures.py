"""Prints the simulated figures of docs/engine.md: `python -m tests.replicas.figures`."""

from tests.replicas import traffic
from tests.replicas.traffic import honest, late_tokens, paced, requests_per_s, run

SEEDS = range(10)
NOISES = (0.0, 0.3)


def report(name, arrivals_by_seed):
    tokens = sum(
        each.sampling.max_tokens
        for arrivals in arrivals_by_seed
        for _, each in arrivals
        if each.tenant.startswith("honest")
    )
    late = [
        sum(late_tokens(a, run(a, noise, seed)) for seed, a in enumerate(arrivals_by_seed))
        for noise in NOISES
    ]
    print(f"{name}: {late} late of {tokens} honest tokens")


def flooded(flood, seed):
    others = honest(0.3, 80, seed)
    expected_cached = ["flood"] if flood is traffic.evicted_prompts else []
    return paced(others + flood(others[-1][0], seed), expected_cached=expected_cached)


def main():
    print(f"unpaced capacity: {traffic.capacity():.2f} requests/s; step noise {NOISES}")
    for load in (0.5, 0.65, 0.8):
        report(f"load {load}", [paced(honest(load, 200, seed)) for seed in SEEDS])
    for flood in (traffic.evicted_prompts, traffic.trial_accounts, traffic.many_streams):
        report(flood.__name__, [flooded(flood, seed) for seed in SEEDS])
    for name, arrivals in (("at once", traffic.backlog()), ("Poisson", honest(1.5, 300, 0))):
        kept = requests_per_s(run(paced(arrivals, lanes=16))) / requests_per_s(run(arrivals))
        print(f"saturated, {name}: {kept:.3f} of unpaced throughput")


if __name__ == "__main__":
    main()
