"""What tracing and the signed log cost, and how often probing detection errs.

./run bench telemetry [cost] [verify] [alarms]
"""

import asyncio
import os
import pydoc_data.topics
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import grpc
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from tokenizers import Tokenizer

from sordino.app.telemetry.detection import Detector
from sordino.evidence.records import Export, line_hash
from sordino.metering.log.keyring import LogKey
from sordino.metering.log.records import signed_line
from sordino.v1 import inference_pb2 as pb
from sordino.v1.inference_pb2_grpc import InferenceServiceStub
from tests.benchmarks.harness import ANSWER_TOKENS, MODEL, PROMPT_TOKENS, Words, cpu_of, running
from tests.e2e.cluster.nodes import collector
from tests.replicas.models import download
from tests.server import SORDINO, key_of

FRONT = ("sordino:ingress", "sordino:meter", "valkey-server")


def cost():
    """Traced and untraced batches take turns on one service, by the caller's sampling flag.

    The log cannot be turned off, so all the CPU that the front uses stands as a bound on it.
    """

    async def batch(stub, sampled):
        async def call():
            sampling = pb.Sampling(max_tokens=ANSWER_TOKENS, ignore_eos=True, temperature=0)
            request = pb.GenerateRequest(prompt=Words().prompt(PROMPT_TOKENS)[0], sampling=sampling)
            parent = f"00-{random.getrandbits(128):032x}-{1:016x}-0{sampled}"
            metadata = [("authorization", f"Bearer {key_of('p-a')}"), ("traceparent", parent)]
            await stub.Complete(request, metadata=metadata)

        started_s = time.monotonic()
        await asyncio.gather(*(call() for _ in range(16)))
        return time.monotonic() - started_s

    async def turns(address):
        async with grpc.aio.insecure_channel(address) as channel:
            stub, ratios = InferenceServiceStub(channel), []
            await batch(stub, 1)
            with cpu_of(*FRONT) as used:
                started_s = time.monotonic()
                for turn in range(8):
                    took_s = {flag: await batch(stub, flag) for flag in (turn % 2, 1 - turn % 2)}
                    ratios.append(took_s[1] / took_s[0])
                whole_s = (time.monotonic() - started_s) * os.cpu_count()
        print("traced over untraced:", [round(ratio, 3) for ratio in sorted(ratios)])
        print(f"median {statistics.median(ratios):.3f}")
        print({title: f"{seconds / whole_s:.2%} of the machine" for title, seconds in used.items()})

    with collector() as (endpoint, spans):
        os.environ["OTEL_EXPORTER_OTLP_ENDPOINT"] = endpoint
        os.environ["OTEL_TRACES_SAMPLER"] = "parentbased_always_on"
        os.environ["OTEL_BSP_SCHEDULE_DELAY"] = "200"  # so that a batch pays for its own spans
        with running({"a": {}}, {"p": {"pace": "none"}}) as service:
            asyncio.run(turns(service.grpc_address))
        print(len(spans), "spans for", 9 * 16, "traced requests")


def verify():
    key = LogKey.new()
    with tempfile.TemporaryDirectory() as folder:
        pem = key.public_key.public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)
        (public := Path(folder, "key.pem")).write_bytes(pem)
        for count in (1000, 100_000):
            previous, export = "", Export()
            with (path := Path(folder, "log.jsonl")).open("w") as file:
                for n in range(count):
                    facts = {"event": "served", "tenant": "t", "as long as a real one": "x" * 600}
                    record = facts | {"seq": n + 1, "tenant_seq": n + 1, "previous": previous}
                    previous = line_hash(line := signed_line(record, key))
                    export.add(line, record)
                    print(line, file=file)
                end = export.summary | {"tenant": None, "since": None, "at": "now"}
                print(signed_line(end, key), file=file)
            started_s = time.monotonic()
            # Through a small parent, since a child starts with its parent's peak memory.
            command = [sys.executable, "-c", PEAK, SORDINO, "log", "verify", path]
            subprocess.run([*command, "--public-key", public], check=True)
            print(f"{path.stat().st_size / 1e6:.0f} MB in {time.monotonic() - started_s:.1f} s")


PEAK = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True);"
    "print('peak', resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss // 1000, 'MB')"
)


def alarms():
    """Synthetic tenants, whose text is Python's own manual. Each sends 200 requests in 200 s."""
    tokenizer = Tokenizer.from_file(f"{download(MODEL)}/tokenizer.json")
    manual = re.sub(r"\s+", " ", " ".join(pydoc_data.topics.topics.values()))
    sentences = list({each + "." for each in manual.split(". ") if 30 < len(each) < 300})
    words, rng = sorted(set(re.findall(r"\b[a-z]{4,}\b", manual))), random.Random(0)
    sentences.sort()

    def text(count):
        return " ".join(rng.choices(sentences, k=count))

    def chat():
        while True:
            history = system
            for _ in range(rng.randint(1, 8)):
                yield (history := f"{history}\nUser: {text(1)}\nAssistant:"), rng.randint(1, 200)
                history += text(1)

    def retrieval():
        passages = [text(3) for _ in range(20)]
        while True:
            prompt = f"{system} {' '.join(rng.sample(passages, 2))} Question: {text(1)}"
            yield prompt, rng.choice([1, 2, 40])

    def labelling(item):
        while True:
            yield f"{system}\nText: {item()}\nLabel:", 1

    def search():
        known = system
        while True:
            for _ in range(40):
                yield f"{known} {rng.choice(words)} and so on and so on", 1
            known += f" {rng.choice(words)}"

    traffic = {
        "chat": chat,
        "retrieval": retrieval,
        "classifying sentences": lambda: labelling(lambda: text(1)),
        "classifying 2 to 6 words": lambda: labelling(
            lambda: " ".join(rng.choices(words, k=rng.randint(2, 6)))
        ),
        "classifying single words": lambda: labelling(lambda: rng.choice(words)),
        "a prefix search": search,
    }
    for name, requests in traffic.items():
        flagged = 0
        for _ in range(100):
            system, detector, sent = text(2), Detector(), requests()
            texts, answers = zip(*(next(sent) for _ in range(200)), strict=True)
            prompts = (each.ids for each in tokenizer.encode_batch_fast(texts))
            pairs = enumerate(zip(prompts, answers, strict=True))
            flagged += any(detector.note_request("t", *pair, at_s) for at_s, pair in pairs)
        print(f"{name}: {flagged} of 100 tenants flagged")


if __name__ == "__main__":
    for part in sys.argv[1:] or ("cost", "verify", "alarms"):
        {"cost": cost, "verify": verify, "alarms": alarms}[part]()
