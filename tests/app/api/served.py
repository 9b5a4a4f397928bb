"""Real listeners in front of the real SmolLM2, or of an upstream that says what it is told to."""

import contextlib
import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import httpx
import openai

from sordino.app.inputs.model_files import find_model
from sordino.app.inputs.prompts import PromptEncoder
from sordino.client import AsyncClient
from tests.app.front import Front, make_plan
from tests.replicas.models import SMOLLM, download


def smollm_with(folder, template=None, **files):
    """`files` are changes to its JSON files, by their stems."""
    shutil.copytree(download(SMOLLM), folder, copy_function=os.symlink)
    files |= {"tokenizer_config": {"chat_template": template}} if template else {}
    for stem, changes in files.items():
        fields = json.loads((path := folder / f"{stem}.json").read_text()) | changes
        path.unlink()
        path.write_text(json.dumps(fields))
    return str(folder)


def encoder_of(folder):
    model = find_model(folder, Path())
    return PromptEncoder(folder, model.vocab_size, model.eos_ids)


@contextlib.asynccontextmanager
async def serving(engine, encoder, pool=None, tenant=None, **policy):
    plan = make_plan(
        {"pace": "none", "query_bits": 0} | (pool or {}),
        {"a": tenant or {}},
        longest_token_bytes=encoder.longest_token_bytes,
    )
    plan.pools["shared"] = replace(plan.pools["shared"], **policy)
    front = Front(plan, engine, encoder=encoder)
    async with front.listening() as at, AsyncClient(at.grpc_address, "a") as front.grpc:
        front.url, headers = f"{at.http_url}/v1", {"authorization": "Bearer a"}
        async with (
            openai.AsyncOpenAI(base_url=front.url, api_key="a", max_retries=0) as front.sdk,
            httpx.AsyncClient(base_url=at.http_url, headers=headers, timeout=300) as front.http,
        ):
            yield front
