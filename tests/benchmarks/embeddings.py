"""Inputs a second over HTTP, unpaced, against sentence-transformers in this process.

It runs before Sordino starts and again after it has stopped, and keeps the better of its turns.
"""

import statistics
import time
from pydoc_data.topics import topics

import numpy as np
import openai
from sentence_transformers import SentenceTransformer

from tests.benchmarks.harness import running
from tests.replicas.models import MINILM, download
from tests.server import key_of

REPEATS = 3
PARAGRAPHS = [" ".join(each.split()) for each in "".join(topics.values()).split("\n\n")]
SENTENCES = [each for text in PARAGRAPHS for each in text.split(". ") if 30 < len(each) < 200]
# Each is a list of calls.
LOADS = {
    "one sentence a call": [[each] for each in SENTENCES[:200]],
    "32 sentences": [SENTENCES[at : at + 32] for at in range(0, 640, 32)],
    "512 sentences": [SENTENCES[:512], SENTENCES[512:1024]],
    "128 paragraphs": [[each for each in PARAGRAPHS if 300 < len(each) < 600][:128]],
}


def rates(name, embed):
    embed(SENTENCES[:64])
    medians, vectors = [], []
    for calls in LOADS.values():
        runs = []
        for _ in range(REPEATS):
            started_s, made = time.monotonic(), [embed(call) for call in calls]
            runs.append(sum(map(len, calls)) / (time.monotonic() - started_s))
        medians.append(statistics.median(runs))
        vectors += made
    print(name, *(f"{rate:.0f}" for rate in medians), flush=True)
    return medians, np.concatenate(vectors)


def main():
    def ours(texts):
        cut = {"truncate_prompt_tokens": -1}
        reply = sdk.embeddings.create(model=MINILM, input=texts, extra_body=cut)
        return [each.embedding for each in reply.data]

    reference = SentenceTransformer(download(MINILM), device="cpu")
    before, expected = rates("sentence-transformers", reference.encode)
    with running({"a": {}}, {"p": {"model": MINILM, "task": "embed", "pace": "none"}}) as service:
        sdk = openai.OpenAI(base_url=f"{service.http_url}/v1", api_key=key_of("p-a"))
        own, vectors = rates("Sordino", ours)
    theirs = map(max, before, rates("sentence-transformers", reference.encode)[0])
    for name, a, b in zip(LOADS, own, theirs, strict=True):
        print(f"{name:<22}{a:7.0f}{b:7.0f}  {a / b:.2f}")
    print(f"The least cosine of {len(vectors)}: {(vectors * expected).sum(1).min():.7f}")


if __name__ == "__main__":
    main()
