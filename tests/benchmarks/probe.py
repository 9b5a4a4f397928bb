"""Runs `sordino probe` on each set-up, and keeps its reports in a folder.

./run bench probe FOLDER [SETUP ...] [--peer URL] [--first-release] [--over SCHEME]
"""

import argparse
import contextlib
import json
import os
import subprocess
import tempfile
from pathlib import Path

from sordino.app.probe.channels import DEFAULT_CHANNELS
from tests.benchmarks.harness import MODEL, UNLIMITED, first_release
from tests.certificates import issue
from tests.server import SORDINO, config_of, key_of, serving, write_config

# The cache is small, so that the victim's 8 prompts of 48 words overflow it.
ENGINE = {"kv_cache_tokens": 384}
PACE = {"first_ms": 350, "prompt_token_ms": 3.5, "token_ms": 45}
# `front` and `transport` time no token, so a tighter pace only shortens their trials.
QUICK = {"first_ms": 200, "prompt_token_ms": 2.5, "token_ms": 25}
POOLS = {
    "paced": {"pace": PACE, "speculation": "ngram", "engine": ENGINE},
    "quick": {"pace": QUICK, "engine": ENGINE},
    "unpaced": {"pace": "none", "speculation": "ngram", "engine": ENGINE},
}
TENANTS = {
    "victim": {"guaranteed_cache_tokens": 0, "prompt_lanes": 2},
    "observer": {"guaranteed_cache_tokens": 64},
}
# Each run's pool, what it changes for the victim and for the observer, and its channels.
RUNS = {
    "paced": ("paced", {}, {}, [name for name in DEFAULT_CHANNELS if name != "cache"]),
    # Without a guaranteed share, a paced victim's own repeat is no sooner, and the control fails.
    "paced-cache": ("paced", {"guaranteed_cache_tokens": 64}, {}, ["cache"]),
    "front": ("quick", {}, {}, ["front"]),
    "transport": ("quick", {}, {}, ["transport"]),
    "sensitive": ("paced", {"sensitive": True}, {}, ["size"]),
    "unpaced": ("unpaced", {}, {}, DEFAULT_CHANNELS),
    "grouped": ("unpaced", {"cache_group": "all"}, {"cache_group": "all"}, ["cache", "order"]),
    "unguaranteed": ("unpaced", {}, {"guaranteed_cache_tokens": 0}, ["eviction"]),
}


def probe(report, url, victim, observer, channels, samples, *more):
    command = [SORDINO, "probe", "--url", url, "--model", MODEL, "--prompt-words", "48"]
    command += ["--victim-key-env", "VICTIM", "--observer-key-env", "OBSERVER"]
    command += ["--channel", ",".join(channels), "--samples", str(samples), *more]
    command += ["--json", report.with_suffix(".json"), "--html", report.with_suffix(".html")]
    subprocess.run(command, env=os.environ | {"VICTIM": victim, "OBSERVER": observer})
    return json.loads(report.with_suffix(".json").read_text())


@contextlib.contextmanager
def serving_with(tenants, pool, args):
    """The URL to probe, and the options that it needs."""
    tenants = {name: {"budget": UNLIMITED} | own for name, own in tenants.items()}
    config, more = config_of(MODEL, tenants, pools={"shared": pool}), []
    with (
        tempfile.TemporaryDirectory() as folder,
        first_release() if args.first_release else contextlib.nullcontext({}) as env,
    ):
        if args.over.endswith("s"):
            issue(Path(folder), "server")
            config["listen"]["tls"] = {"cert_file": "server.pem", "key_file": "server.key"}
            more = ["--ca-file", f"{folder}/ca.pem"]
        with serving(write_config(Path(folder), config), **env) as server:
            is_grpc = args.over.startswith("grpc")
            yield f"{args.over}://{server.grpc_address}" if is_grpc else server.http_url, more


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("runs", nargs="*", help=", ".join(RUNS))
    parser.add_argument("--peer", help="the URL of another server, probed in place of Sordino")
    parser.add_argument("--samples", type=int, default=100)
    parser.add_argument("--channel", action="append")
    parser.add_argument("--first-release", action="store_true", help="probe version 0.1")
    parser.add_argument("--over", choices=["http", "https", "grpc", "grpcs"], default="http")
    args = parser.parse_args()
    args.folder.mkdir(exist_ok=True)
    if args.peer:
        channels = args.channel or DEFAULT_CHANNELS
        probe(args.folder / "peer", args.peer, "sk-victim", "sk-observer", channels, args.samples)
        return
    for name in args.runs or RUNS:
        pool, victim, observer, channels = RUNS[name]
        tenants = {"victim": TENANTS["victim"] | victim, "observer": TENANTS["observer"] | observer}
        with serving_with(tenants, POOLS[pool], args) as (url, more):
            keys, channels = map(key_of, tenants), args.channel or channels
            probe(args.folder / name, url, *keys, channels, args.samples, *more)


if __name__ == "__main__":
    main()
