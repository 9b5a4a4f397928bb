"""Runs `sordino probe` on each set-up, and keeps its reports in a folder.

./run bench probe FOLDER [SETUP ...] [--peer URL]
"""

import argparse
import json
import os
import subprocess
from pathlib import Path

from sordino.app.probe.channels import DEFAULT_CHANNELS
from tests.benchmarks.harness import MODEL, running
from tests.server import SORDINO, key_of

# The cache is small, so that the victim's 8 prompts of 48 words overflow it.
ENGINE = {"kv_cache_tokens": 384}
PACE = {"first_ms": 350, "prompt_token_ms": 3.5, "token_ms": 45}
POOLS = {
    "paced": {"pace": PACE, "speculation": "ngram", "engine": ENGINE},
    "unpaced": {"pace": "none", "speculation": "ngram", "engine": ENGINE},
}
TENANTS = {
    "victim": {"guaranteed_cache_tokens": 0, "prompt_lanes": 2},
    "observer": {"guaranteed_cache_tokens": 64},
}
# Each run's pool, what it changes for the victim and for the observer, and its channels.
RUNS = {
    "paced": ("paced", {}, {}, [*DEFAULT_CHANNELS[1:], "front"]),
    # Without a guaranteed share, a paced victim's own repeat is no sooner, and the control fails.
    "paced-cache": ("paced", {"guaranteed_cache_tokens": 64}, {}, ["cache"]),
    "sensitive": ("paced", {"sensitive": True}, {}, ["size"]),
    "unpaced": ("unpaced", {}, {}, [*DEFAULT_CHANNELS, "front"]),
    "grouped": ("unpaced", {"cache_group": "all"}, {"cache_group": "all"}, ["cache", "order"]),
    "unguaranteed": ("unpaced", {}, {"guaranteed_cache_tokens": 0}, ["eviction"]),
}


def probe(report, url, victim, observer, channels, samples):
    command = [SORDINO, "probe", "--url", url, "--model", MODEL, "--prompt-words", "48"]
    command += ["--victim-key-env", "VICTIM", "--observer-key-env", "OBSERVER"]
    command += ["--channel", ",".join(channels), "--samples", str(samples)]
    command += ["--json", report.with_suffix(".json"), "--html", report.with_suffix(".html")]
    subprocess.run(command, env=os.environ | {"VICTIM": victim, "OBSERVER": observer})
    return json.loads(report.with_suffix(".json").read_text())


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("runs", nargs="*", help=", ".join(RUNS))
    parser.add_argument("--peer", help="the URL of another server, probed in place of Sordino")
    parser.add_argument("--samples", type=int, default=100)
    parser.add_argument("--channel", action="append")
    args = parser.parse_args()
    args.folder.mkdir(exist_ok=True)
    if args.peer:
        channels = args.channel or [*DEFAULT_CHANNELS, "front"]
        probe(args.folder / "peer", args.peer, "sk-victim", "sk-observer", channels, args.samples)
        return
    for name in args.runs or RUNS:
        pool, victim, observer, channels = RUNS[name]
        tenants = {"victim": TENANTS["victim"] | victim, "observer": TENANTS["observer"] | observer}
        with running(tenants, {pool: POOLS[pool]}) as service:
            keys = [key_of(f"{pool}-{tenant}") for tenant in tenants]
            url = f"{service.http_url}/v1"
            probe(args.folder / name, url, *keys, args.channel or channels, args.samples)


if __name__ == "__main__":
    main()
