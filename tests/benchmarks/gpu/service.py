"""The whole service on the model: `sordino serve`, its cost sheet, and the probe.

Ray starts only through Sordino's own launcher, which reports no usage and asks no cloud who it is.
"""

import asyncio
import contextlib
import json
import os
import random
import shutil
import subprocess
import time
from dataclasses import asdict
from typing import NamedTuple

import aiohttp

from sordino.app.cli.planning.calibrate import measured_costs
from sordino.app.config.schema import Config
from sordino.app.probe.canaries import words
from sordino.client import Client
from tests.server import SORDINO, config_of, key_of, serving, write_config

# The checks measure the price, so no budget may cut a run short.
UNLIMITED = {"queries": 10**9, "tokens": 10**12, "bits": 10**9, "concurrent": 1000}
POOLS = {"paced": {"pace": "auto", "adapt_bits": 2048}, "unpaced": {"pace": "none"}}
# No flood could overflow a GPU's cache in time for `eviction`. For `speculation`, a random model
# copies nothing.
CHANNELS = ("cache", "load", "order", "values", "size", "front")


def configure(job, pools, tenants):
    """Return a config, and its own empty folder."""
    shutil.rmtree(folder := job.work / job.step, ignore_errors=True)
    folder.mkdir()
    engine = {"device": job.device, "low_priority": False}
    pools = {name: pool | {"engine": engine} for name, pool in pools.items()}
    tenants = {name: {"budget": UNLIMITED} | own for name, own in tenants.items()}
    state_dir = str(folder / "state")
    return config_of(job.model, tenants, pools=pools, state_dir=state_dir), folder


@contextlib.contextmanager
def keeping_logs(job, folder):
    """If the block fails, the service's logs go home with the results."""
    try:
        yield
    except BaseException:
        kept = ["tar", "-czhf", job.out / "service-logs.tar.gz", "-C", folder / "state", "logs"]
        subprocess.run(kept, check=False)
        raise


@contextlib.contextmanager
def served(job, pools, tenants):
    config, folder = configure(job, pools, tenants)
    started_s = time.monotonic()
    with keeping_logs(job, folder), serving(write_config(folder, config)) as server:
        print(server.output)
        job.report("ready", seconds=time.monotonic() - started_s)
        yield server


class Answer(NamedTuple):
    first_s: float
    total_s: float
    text: str
    usage: dict


async def over_http(url, model, tenant, prompt, **options):
    """Stream one completion, on a connection of its own. A refusal or a failure raises."""
    body = {"model": model, "prompt": prompt, "ignore_eos": True, **options}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    headers = {"authorization": f"Bearer {key_of(tenant)}"}
    async with aiohttp.ClientSession(raise_for_status=True) as session:
        started_s = time.monotonic()
        response = await session.post(f"{url}/v1/completions", json=body, headers=headers)
        while not (first := await response.content.readline()).startswith(b"data:"):
            if not first:
                raise aiohttp.ClientPayloadError("the stream had no event")
        first_s = time.monotonic() - started_s
        lines = (first + await response.content.read()).splitlines()
        total_s = time.monotonic() - started_s
    events = [json.loads(line[5:]) for line in lines if line.startswith(b"data: {")]
    if "error" in events[-1]:
        raise aiohttp.ClientPayloadError(events[-1]["error"]["message"])
    text = "".join(choice["text"] for event in events for choice in event["choices"])
    return Answer(first_s, total_s, text, events[-1]["usage"])


def check_serving(job):
    """Both pools share the one GPU."""
    prompt = words(job.size(1000, 100), random.Random(0))
    options = {"max_tokens": 64, "temperature": 1, "top_p": 0.9, "seed": 7}
    texts = set()
    with served(job, POOLS, {name: {"pool": name} for name in POOLS}) as server:
        for pool in POOLS:
            with Client(server.grpc_address, key_of(pool)) as client:
                started_s = time.monotonic()
                frames = list(client.generate(prompt, ignore_eos=True, **options))
                seconds, usage = time.monotonic() - started_s, frames[-1].usage
            job.report(f"{pool}, gRPC", total_s=seconds, slips=usage.leakage.slips)
            answer = asyncio.run(over_http(server.http_url, job.model, pool, prompt, **options))
            slips = answer.usage["leakage"]["slips"]
            job.report(f"{pool}, HTTP", first_s=answer.first_s, total_s=answer.total_s, slips=slips)
            counts = {usage.completion_tokens, answer.usage["completion_tokens"]}
            job.check(f"{pool}: both transports give every token", counts == {64})
            texts |= {"".join(frame.text for frame in frames), answer.text}
    job.check("all four answers are the same text", len(texts) == 1 and all(texts))


def measure_costs(job):
    """As `sordino calibrate --costs` does, but without its simulations, which need no GPU."""
    config, folder = configure(job, {"paced": POOLS["paced"]}, {"tenant": {}})
    sheet = measured_costs(Config.model_validate(config), folder, "paced")
    (job.out / "costs.json").write_text(sheet.model_dump_json(indent=1) + "\n")
    job.report("costs", **asdict(sheet.costs), cache_tokens=sheet.engine.kv_cache_tokens)


def run_probe(job, pool):
    """A leak fails the step only where none is expected. An unpaced pool is meant to show some."""
    # A fixed pace, as in the figures for the CPU.
    pools = {"shared": {"pace": "auto" if pool == "paced" else "none"}}
    report_file = job.out / f"probe-{pool}.json"
    report_file.unlink(missing_ok=True)
    with served(job, pools, {"victim": {"prompt_lanes": 2}, "observer": {}}) as server:
        options = {
            "--url": server.http_url,
            "--model": job.model,
            "--victim-key-env": "VICTIM",
            "--observer-key-env": "OBSERVER",
            "--channel": ",".join(CHANNELS),
            "--samples": job.size(24, 3),
            "--prompt-words": job.size(1000, 48),
            "--json": report_file,
        }
        keys = {"VICTIM": key_of("victim"), "OBSERVER": key_of("observer")}
        command = [SORDINO, "probe", *(str(word) for pair in options.items() for word in pair)]
        subprocess.run(command, env=os.environ | keys, check=False)  # its status is its verdict
    channels = json.loads(report_file.read_text())["channels"]
    verdicts = {name: channels[name]["verdict"] for name in CHANNELS}
    job.report(f"probe, {pool}", **verdicts)
    closed = {"cache", "values"} | ({"load", "order", "front"} if pool == "paced" else set())
    job.check(
        "no leak was found in a closed channel", all(verdicts[name] != "leak" for name in closed)
    )
