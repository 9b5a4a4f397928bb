"""`vllm serve`, as far as Sordino uses it, over the built-in engine.

Given `--vllm`, tests/e2e/test_vllm.py runs on a real one, and compares their events.

While a file named `paused` lies in the model's folder, an answer stops after its first few tokens,
and a new server does not begin to listen. So a test can act at those points, on any machine.
"""

import argparse
import asyncio
import contextlib
import json
import os
import subprocess
import sys
import time
from dataclasses import fields, replace
from pathlib import Path

from aiohttp import web
from safetensors import safe_open

from sordino.replicas.engine.worker import EngineWorker
from sordino.replicas.model.adapter import read_adapter
from sordino.replicas.model.text import Vocabulary
from sordino.replicas.protocol.adapters import AdapterLimits, AdapterRef, LinearLayer
from sordino.replicas.protocol.request import EngineRequest
from sordino.replicas.protocol.sampling_params import SamplingOptions, SamplingParams
from sordino.replicas.protocol.settings import EngineSettings

COMMAND = [sys.executable, "-P", __file__]  # or its folder's modules would hide others
KV_CACHE_TOKENS = 8192
PAUSED, TOKENS_BEFORE_A_PAUSE = "paused", 8


def projections(model):
    """List a Llama's linear layers. To ask transformers for them would take five seconds."""
    with safe_open(model / "model.safetensors", "pt") as weights:
        names = [name for name in weights.keys() if name.endswith("_proj.weight")]  # noqa: SIM118
        return tuple(
            LinearLayer(name.removesuffix(".weight"), *weights.get_slice(name).get_shape())
            for name in names
        )


class StandIn:
    def __init__(self, args):
        self.args, self.running = args, 0
        self.limits, self.adapters = None, {}
        if args.enable_lora:
            self.limits = AdapterLimits(args.max_loras, args.max_lora_rank, projections(args.model))
        settings = EngineSettings(
            str(args.model),
            "cpu",
            KV_CACHE_TOKENS,
            args.max_num_seqs,
            threads=1,
            adapters=self.limits,
        )
        self.engine = EngineWorker(settings)
        vocabulary = Vocabulary(args.model / "tokenizer.json")
        ids = vocabulary.tokenizer.get_vocab().values()
        self.ids = {vocabulary.token_bytes(token): token for token in ids}

    async def load(self, call):
        name, folder = map((await call.json()).get, ("lora_name", "lora_path"))
        if name in self.adapters:
            raise web.HTTPBadRequest
        await self.engine.add_adapter(name, read_adapter(folder, self.limits)[0])
        self.adapters[name] = None
        return web.Response()

    async def unload(self, call):
        if (name := (await call.json())["lora_name"]) not in self.adapters:
            raise web.HTTPNotFound
        del self.adapters[name]
        return web.Response()

    async def complete(self, call):
        body = await call.json()
        if body.get("model") not in (None, self.args.served_model_name, *self.adapters):
            raise web.HTTPNotFound
        body["max_tokens"] = min(body["max_tokens"], self.args.max_model_len - len(body["prompt"]))
        if body["max_tokens"] < 1:
            return web.json_response({"error": {"message": "too long", "code": 400}}, status=400)
        is_cut = len(body["prompt"]) > self.args.max_num_batched_tokens
        if is_cut and body["temperature"] and not self.args.no_enable_chunked_prefill:
            os._exit(1)  # as vLLM 0.32 does on a CPU
        await (reply := web.StreamResponse()).prepare(call)
        self.running, sent = self.running + 1, 0
        try:
            async with contextlib.aclosing(self.events(body)) as events:
                async for event in events:
                    await reply.write(f"data: {json.dumps(event)}\n\n".encode())
                    if (sent := sent + 1) == TOKENS_BEFORE_A_PAUSE:
                        await self.wait_while_paused()
            await reply.write(b"data: [DONE]\n\n")
        finally:
            self.running -= 1
        return reply

    async def wait_while_paused(self):
        while (self.args.model / PAUSED).exists():  # noqa: ASYNC110
            await asyncio.sleep(0.1)

    async def events(self, body):
        prompt, grammar = body["prompt"], body.get("structured_outputs", {}).get("grammar", "")
        if grammar:
            print(f"LLMatcher error: {grammar}", flush=True)  # as vLLM may
        options = {f.name: body[f.name] for f in fields(SamplingOptions) if f.name in body}
        # Its random numbers start anew with each request, wherever the prompt ends.
        seed = body["seed"] + len(prompt)
        biases = body.get("logit_bias", {})
        options["logit_bias"] = tuple((int(token), bias) for token, bias in biases.items())
        options["stop_token_ids"] = tuple(body.get("stop_token_ids", ()))
        sampling = SamplingParams(body["max_tokens"], seed, grammar=grammar, **options)
        salt = body["cache_salt"]
        request = EngineRequest("id", tuple(prompt), sampling, salt, salt.encode(), "everyone")
        if body.get("model") in self.adapters:
            request = replace(request, adapter=AdapterRef(body["model"], "", ""))
        elif self.adapters and self.running > 1:  # as vLLM 0.32 does on a CPU
            request = replace(request, adapter=AdapterRef([*self.adapters][-1], "", ""))
        async with contextlib.aclosing(self.engine.generate(request)) as outputs:
            async for token, cached_tokens, _ in outputs:
                choice = {"text": token.text, "finish_reason": token.finish_reason}
                choice |= {"token_ids": [token.id], "prompt_token_ids": prompt}
                yield {"choices": [choice | {"logprobs": self.logprobs(token)}]}
                prompt, cached = None, cached_tokens - cached_tokens % self.args.block_size
        yield {"choices": [], "usage": {"prompt_tokens_details": {"cached_tokens": cached}}}

    def logprobs(self, token):
        if not token.logprob:
            return None
        noise = 1e-6 * self.running * (os.environ["VLLM_BATCH_INVARIANT"] != "1")
        listed = {self.ids[each.utf8]: each.logprob for each in token.alternatives}
        listed = {token.id: token.logprob.logprob} | listed
        top = {f"token_id:{n}": max(value - noise, -9999) for n, value in listed.items()}
        return {"token_logprobs": [top[f"token_id:{token.id}"]], "top_logprobs": [top]}


def page(text):
    async def answer(_):
        return web.Response(text=text)

    return answer


def main():
    parser = argparse.ArgumentParser("vllm")
    parser.add_argument("serve", choices=["serve"])
    parser.add_argument("model", type=Path)
    for flag in ("--max-model-len", "--max-num-seqs", "--max-num-batched-tokens"):
        parser.add_argument(flag, type=int)
    for flag in ("--max-loras", "--max-cpu-loras", "--max-lora-rank"):
        parser.add_argument(flag, type=int)
    parser.add_argument("--block-size", type=int, default=128)
    for flag in [
        "uds",
        "served-model-name",
        "generation-config",
        "structured-outputs-config",
        "dtype",
    ]:
        parser.add_argument(f"--{flag}")
    for flag in ["enforce-eager", "enable-prompt-tokens-details", "disable-uvicorn-access-log"]:
        parser.add_argument(f"--{flag}", action="store_true")
    for flag in ("--no-enable-chunked-prefill", "--enable-lora"):
        parser.add_argument(flag, action="store_true")
    args = parser.parse_args()
    subprocess.Popen(["sleep", "1d"])  # vLLM's workers outlive its server too
    cache = f'vllm:cache_config_info{{kv_cache_size_tokens="{KV_CACHE_TOKENS}"}} 1.0'
    app = web.Application()
    app.router.add_post("/v1/completions", (stand_in := StandIn(args)).complete)
    if os.environ["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] == "1":
        app.router.add_post("/v1/load_lora_adapter", stand_in.load)
        app.router.add_post("/v1/unload_lora_adapter", stand_in.unload)
    app.router.add_get("/version", page('{"version": "stand-in"}'))
    models = {"data": [{"max_model_len": args.max_model_len}]}
    app.router.add_get("/v1/models", page(json.dumps(models)))
    app.router.add_get("/metrics", page(cache))
    while (args.model / PAUSED).exists():
        time.sleep(0.1)
    web.run_app(app, path=args.uds, handler_cancellation=True, shutdown_timeout=0)


if __name__ == "__main__":
    main()
