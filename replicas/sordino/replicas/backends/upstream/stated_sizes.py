"""Reads the sizes that a server states on its own pages."""

import json
import re
from collections.abc import Awaitable, Callable

# Gives a page's text, or nothing if the server lacks or hides that page.
Fetch = Callable[[str], Awaitable[str]]

_SGLANG = re.compile(r'"owned_by":\s*"sglang"')
_SGLANG_MARGIN_TOKENS = 5  # of its context that no prompt may fill, beside the first new token


async def context_tokens(fetch: Fetch) -> int | None:
    """Return the context within which it takes any prompt and `max_tokens`, if it states one.

    SGLang takes less than its list of models says: it keeps a margin, and more for draft tokens,
    and its cache may be smaller still. Its longest prompt allows for all three.
    """
    models = await fetch("/v1/models")
    sizes = re.findall(r'"(?:max_model_len|n_ctx)":\s*(\d+)', models)  # vLLM's, and llama.cpp's
    listed = min(map(int, sizes), default=None)
    if not _SGLANG.search(models):
        return listed
    if longest_prompt := await _sglang_size(fetch, "max_req_input_len"):
        return longest_prompt + 1
    return listed and listed - _SGLANG_MARGIN_TOKENS


async def kv_cache_tokens(fetch: Fetch) -> int | None:
    """Return the size of its cache, as vLLM or SGLang states it."""
    if size := re.search(r'kv_cache_size_tokens="(\d+)"', await fetch("/metrics")):
        return int(size[1])
    if _SGLANG.search(await fetch("/v1/models")):
        return await _sglang_size(fetch, "max_total_num_tokens")
    return None


async def _sglang_size(fetch: Fetch, name: str) -> int | None:
    """Read one number from SGLang's `/server_info`, which also has all its settings."""
    try:
        size = json.loads(await fetch("/server_info"))[name]
    except (KeyError, TypeError, ValueError):
        return None
    return size if type(size) is int and size > 0 else None
