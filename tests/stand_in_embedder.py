"""A server for `/v1/embeddings`, whose vectors are random numbers that follow from the tokens.

Tests run it on their own loop, with its faults chosen. As a program, it is `vllm serve` in pooling
mode, and its vectors follow the batch if a file named `variant` lies in the model's folder.
"""

import argparse
import asyncio
import base64
import contextlib
import json
import sys
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from aiohttp import web
from tokenizers import Tokenizer

COMMAND = [sys.executable, "-P", __file__]  # or its folder's modules would hide others
CANARY, VARIANT = "canary-of-the-server", "variant"
WIDTH, CALL_S, TOKEN_S = 384, 2e-4, 2e-5


def vector_of(ids, width=WIDTH):
    return np.random.default_rng(list(ids)).standard_normal(width).astype("<f4")


def unit(vector):
    return vector / np.linalg.norm(vector)


@dataclass
class StandInEmbedder:
    folder: Path
    width: int = WIDTH
    context_tokens: int = 256
    too_long: str = "stated"  # or "refused", or "cut"
    cache: str = "off"  # or "salted", or "shared"
    noise: str = ""  # what its last bits follow: "call", "other calls" or "repeats"
    always_normalises: bool = False
    sends_lists: bool = False
    shifts_ids: bool = False  # as another tokenizer would
    call_s: float = CALL_S
    token_s: float = TOKEN_S
    spoil: object = None  # is given a call's body, and may return the response to send
    bodies: list = field(default_factory=list)
    url: str = ""

    def __post_init__(self):
        self._tokenizer = Tokenizer.from_file(str(Path(self.folder, "tokenizer.json")))
        self._tokenizer.no_padding()
        self._cached, self._running = set(), 0

    def app(self):
        app = web.Application()
        app.router.add_post("/v1/embeddings", self._embed)
        app.router.add_get("/v1/models", self._models)
        app.router.add_get("/version", self._version)
        return app

    @contextlib.asynccontextmanager
    async def listening(self):
        await (runner := web.AppRunner(self.app(), shutdown_timeout=0.01)).setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
        try:
            yield self
        finally:
            await runner.cleanup()

    async def _version(self, _):
        return web.json_response({"version": "stand-in"})

    async def _models(self, _):
        stated = {"max_model_len": self.context_tokens} if self.too_long == "stated" else {}
        return web.json_response({"data": [stated]})

    async def _embed(self, call):
        self.bodies.append(body := await call.json())
        if self.spoil and (spoilt := self.spoil(body)) is not None:
            return spoilt
        inputs = [self._ids(each) for each in body["input"]]
        if max(map(len, inputs)) > self.context_tokens and self.too_long != "cut":
            return web.json_response({"error": {"message": CANARY}}, status=400)
        inputs = [each[: self.context_tokens] for each in inputs]
        salt = body.get("cache_salt") if self.cache == "salted" else None
        missed = [each for each in inputs if (salt, each) not in self._cached]
        if self.cache != "off":
            self._cached.update((salt, each) for each in inputs)
        self._running += 1
        await asyncio.sleep(self.call_s + self.token_s * sum(map(len, missed)))
        counts = {"call": len(inputs), "other calls": self._running}
        counts["repeats"] = 1 + len(inputs) - len(set(inputs))
        self._running -= 1
        is_noisy = counts.get(self.noise, 1) > 1
        data = [
            {"index": index, "embedding": self._sent(each, body, is_noisy)}
            for index, each in enumerate(inputs)
        ]
        usage = {"prompt_tokens": sum(map(len, inputs))}
        return web.json_response({"data": data[::-1], "usage": usage})

    def _ids(self, given):
        if isinstance(given, str):
            return tuple(each + self.shifts_ids for each in self._tokenizer.encode(given).ids)
        return tuple(given)

    def _sent(self, ids, body, is_noisy):
        vector = vector_of(ids, self.width)
        if self.always_normalises or body["use_activation"]:
            vector = unit(vector)
        if is_noisy:
            vector[0] *= 1 + 1e-6
        return vector.tolist() if self.sends_lists else base64.b64encode(vector).decode()


def main():
    parser = argparse.ArgumentParser("vllm")
    parser.add_argument("serve", choices=["serve"])
    parser.add_argument("model", type=Path)
    parser.add_argument("--runner", choices=["pooling"], required=True)
    parser.add_argument("--pooler-config", type=json.loads)
    for flag in ("--max-model-len", "--max-num-batched-tokens", "--port"):
        parser.add_argument(flag, type=int)
    parser.add_argument("--uds")
    args, _ = parser.parse_known_args()
    if (args.max_num_batched_tokens or args.max_model_len) < args.max_model_len:
        sys.exit("ValueError: a step must hold an input")
    noise = "call" if (args.model / VARIANT).exists() else ""
    # Slow enough for the check of its cache to see the work on a busy machine's real clock.
    server = StandInEmbedder(
        args.model, context_tokens=args.max_model_len, noise=noise, token_s=2e-4
    )
    where = {"path": args.uds} if args.uds else {"host": "127.0.0.1", "port": args.port}
    web.run_app(server.app(), shutdown_timeout=0, **where)


if __name__ == "__main__":
    main()
