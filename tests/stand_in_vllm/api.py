"""The stand-in's HTTP API. A built-in engine of its own answers the calls."""

import asyncio
import contextlib
import json
import os
from dataclasses import fields, replace

from aiohttp import web

from sordino.replicas.engine.worker import EngineWorker
from sordino.replicas.model.adapter import read_adapter
from sordino.replicas.model.text import Vocabulary
from sordino.replicas.protocol.adapters import AdapterRef
from sordino.replicas.protocol.request import EngineRequest
from sordino.replicas.protocol.sampling_params import SamplingOptions, SamplingParams
from sordino.replicas.protocol.settings import EngineSettings
from tests.stand_in_vllm import KV_CACHE_TOKENS, PAUSED, TOKENS_BEFORE_A_PAUSE


class StandIn:
    def __init__(self, args, core):
        self.args, self.core, self.running = args, core, 0
        self.limits, self.adapters = args.limits, {}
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

    def app(self):
        app = web.Application()
        app.router.add_post("/v1/completions", self.complete)
        if self.args.updates_adapters:
            app.router.add_post("/v1/load_lora_adapter", self.load)
            app.router.add_post("/v1/unload_lora_adapter", self.unload)
        app.router.add_get("/version", page('{"version": "stand-in"}'))
        models = {"data": [{"max_model_len": self.args.max_model_len}]}
        app.router.add_get("/v1/models", page(json.dumps(models)))
        cache = f'vllm:cache_config_info{{kv_cache_size_tokens="{KV_CACHE_TOKENS}"}} 1.0'
        app.router.add_get("/metrics", page(cache))
        return app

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
        if self.core:
            self.core.take_a_call()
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
        noise = 1e-6 * self.running * (not self.args.is_invariant)
        listed = {self.ids[each.utf8]: each.logprob for each in token.alternatives}
        listed = {token.id: token.logprob.logprob} | listed
        top = {f"token_id:{n}": max(value - noise, -9999) for n, value in listed.items()}
        return {"token_logprobs": [top[f"token_id:{token.id}"]], "top_logprobs": [top]}


def page(text):
    async def answer(_):
        return web.Response(text=text)

    return answer
