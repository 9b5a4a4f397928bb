"""Probes a tenant that should be hidden and one that should not, on one server, and counts stalls.

./run bench activity FOLDER unpaced|levels|trials [--samples N] [--control-samples N]
    [--recover N] [--channel front] [--channel transport] [--front-samples N]

Each victim's report is FOLDER/KIND-VICTIM.json and .html, and the summary is FOLDER/KIND.json.
"""

import argparse
import asyncio
import collections
import json
import time
from pathlib import Path

from sordino.app.probe import wording
from sordino.app.telemetry.reservations import clocks_of, count_stalls
from sordino.metering.bound.look import MICROBITS_PER_BIT
from sordino.metering.presence import EVERY_S, live_board
from sordino.metering.stall_ledger import bucket_key
from sordino.metering.store import connect
from tests.benchmarks.harness import UNLIMITED, running
from tests.benchmarks.probe import probe
from tests.server import key_of

POOL, SHARE = "shared", 0.25
# A cancelled prompt keeps its place on the prompt clock, and no burst may be refused for that.
LEVELS = {"pace": "auto", "adapt_bits": 2048, "max_wait_s": 3600}
POOLS = {"unpaced": {"pace": "none"}, "levels": LEVELS, "trials": LEVELS}


def victims_of(kind, burst):
    """The victim that should be hidden, and then the control."""
    # With a lane for each request, a burst is due at once, and so it needs a higher level.
    paced = {"prompt_lanes": burst}
    if kind == "trials":
        return {"unpaced": {"pace": "none"}, "trial": paced}
    # A reserved tenant's pace follows its slots and tiers, so it has no more than it needs.
    few = {"budget": UNLIMITED | {"concurrent": 3 * burst}, "tiers": ["default"]}
    return {"reserved": {"reserved_share": SHARE} | few, "unreserved": paced}


async def read_clock(redis_url):
    """The counts since the replica's start, and the bits that were bought for stalls."""
    await asyncio.sleep(EVERY_S)  # for a fresh notice
    counts = collections.Counter()
    async with connect(redis_url) as redis:
        notices = await live_board(redis).read()
        counts.update({f"stalls: {kind}": n for kind, n in count_stalls(POOL, notices).items()})
        for clock in clocks_of(POOL, notices).values():
            for own in clock["slices"].values():
                counts.update({"stalls: the party's own": own["stalls"]})
                counts.update({"given_s": own["given_s"], "used_s": own["used_s"]})
        async for key in redis.scan_iter(f"{bucket_key(POOL)}:*causes:*"):
            whose = "" if key.startswith(f"{bucket_key(POOL)}:causes:") else "the party's "
            for kind, microbits in (await redis.hgetall(key)).items():
                counts[f"bits: {whose}{kind}"] += int(microbits) / MICROBITS_PER_BIT
    return counts


def findings_of(report):
    found = {}
    for name, result in report["channels"].items():
        features = result["experiments"][0]["features"]
        found[name] = {
            **{key: result.get(key) for key in ("verdict", "feature", "auc", "p_value", "counts")},
            "smallest_shifts": {
                feature: wording.smallest(each, feature) for feature, each in features.items()
            },
        }
    if report["recovery"]:
        found["recovery"] = wording.recovered(report["recovery"])
    return found


def measure(service, args, name, victim, channels, samples, *more):
    """Run the probe once, and return its findings with the stalls meanwhile."""
    keys = key_of(f"{POOL}-{victim}"), key_of(f"{POOL}-observer")
    before, started_s = asyncio.run(read_clock(service.redis_url)), time.monotonic()
    report = probe(args.folder / name, service.http_url, *keys, channels, samples, *map(str, more))
    counts, seconds = asyncio.run(read_clock(service.redis_url)), time.monotonic() - started_s
    counts.subtract(before)
    result = findings_of(report) | {"seconds": round(seconds)}
    if given_s := counts.pop("given_s", 0):
        result["slice_used"] = round(counts.pop("used_s") / given_s, 3)
        result["meanwhile"] = {key: round(n, 1) for key, n in counts.items()}
        result["an_hour"] = {key: round(3600 * n / seconds, 1) for key, n in counts.items()}
    return result


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("kind", choices=POOLS)
    parser.add_argument("--samples", type=int, default=300, help="an arm, for the hidden victim")
    parser.add_argument("--control-samples", type=int, default=30)
    parser.add_argument("--burst", type=int, default=4)
    parser.add_argument("--prompt-words", type=int, default=96)
    parser.add_argument("--recover", type=int, help="requests in each victim's recovery run")
    parser.add_argument("--channel", action="append", choices=["front", "transport"])
    parser.add_argument("--front-samples", type=int, default=50, help="for those two channels")
    parser.add_argument("--pool", type=json.loads, default={}, help="more settings, as JSON")
    args = parser.parse_args()
    args.folder.mkdir(exist_ok=True, parents=True)
    victims = victims_of(args.kind, args.burst)
    hidden, control = victims
    more = ["--burst", args.burst, "--prompt-words", args.prompt_words]
    if args.recover:
        more += ["--recover", args.recover]
    runs = {
        f"{args.kind}-{hidden}": (hidden, ["activity"], args.samples, *more),
        f"{args.kind}-{control}": (control, ["activity"], args.control_samples, *more),
    }
    if args.channel:  # first, since these wait for the victim, whose bursts put its clock ahead
        runs = {f"{args.kind}-{hidden}-front": (hidden, args.channel, args.front_samples)} | runs
    results = {}
    with running(victims | {"observer": {}}, {POOL: POOLS[args.kind] | args.pool}) as service:
        for name, run in runs.items():
            results[name] = measure(service, args, name, *run)
            print(name, json.dumps(results[name], indent=1), flush=True)
            (args.folder / f"{args.kind}.json").write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
