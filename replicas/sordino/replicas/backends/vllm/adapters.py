"""Hands adapters to vLLM, as a copy that was checked and written here: never a tenant's files."""

import asyncio
import itertools
import json
import shutil
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path

from safetensors.torch import save_file
from torch.nn import functional

from sordino.replicas.backends.upstream.server import Server, UpstreamError
from sordino.replicas.model.adapter import (
    CONFIG_FILE,
    WEIGHTS_FILE,
    Pair,
    Pairs,
    synthetic_pairs,
    tensor_name,
)
from sordino.replicas.protocol.adapters import AdapterLimits

TRIAL, _BLANK = "trial", "blank"

_LINGER_S = 5  # vLLM dies if it lacks the files of a request whose abort is still on its way


class AdapterCopy:
    """An adapter for the scheduler class. Its files last as long as this object."""

    _numbers = itertools.count(1)

    def __init__(self, pairs: Pairs, private: Path) -> None:
        self.number, self.folder = next(self._numbers), tempfile.mkdtemp(dir=private)
        weakref.finalize(self, shutil.rmtree, self.folder, ignore_errors=True)
        _save(Path(self.folder), pairs)


def blank_pairs(limits: AdapterLimits) -> Pairs:
    """Make an adapter of zeros, for requests to the bare model.

    Given no adapter, vLLM 0.32 on a CPU runs a request with whichever is in its last slot, and that
    is another tenant's.
    """
    layer, (a, b) = next(iter(synthetic_pairs(limits).items()))
    return {layer: Pair(0 * a, 0 * b)}


class VllmAdapters:
    """The adapters of a vLLM that is called through its API."""

    def __init__(self, server: Server, private: Path) -> None:
        self._server, self._private = server, private
        self._folders: dict[str, str] = {}  # vLLM reads them again whenever it likes

    async def start(self, limits: AdapterLimits) -> None:
        """Load an adapter for the checks, and the blank one."""
        await self.add(TRIAL, synthetic_pairs(limits))
        await self.add(_BLANK, blank_pairs(limits))
        self._server.model = _BLANK

    async def add(self, adapter_id: str, pairs: Pairs) -> None:
        folder = tempfile.mkdtemp(dir=self._private)
        try:
            await asyncio.to_thread(_save, Path(folder), pairs)
            await self._load(adapter_id, folder)
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        self._folders[adapter_id] = folder

    async def remove(self, adapter_id: str) -> None:
        folder = self._folders.pop(adapter_id)
        asyncio.get_running_loop().call_later(_LINGER_S, shutil.rmtree, folder, True)
        with suppress(UpstreamError):  # vLLM is restarting, and will not have the adapter
            await self._server.post("unload_lora_adapter", lora_name=adapter_id)

    async def add_all_again(self) -> None:
        """Load every adapter into a vLLM that has been restarted."""
        for adapter_id in list(self._folders):
            if folder := self._folders.get(adapter_id):
                await self._load(adapter_id, folder)

    async def _load(self, adapter_id: str, folder: str) -> None:
        with suppress(UpstreamError):  # a call that failed may have left the name behind
            await self._server.post("unload_lora_adapter", lora_name=adapter_id)
        await self._server.post("load_lora_adapter", lora_name=adapter_id, lora_path=folder)


def _save(folder: Path, pairs: Pairs) -> None:
    """Write an adapter in PEFT's format, padded to one rank and with a scale of 1.

    That leaves nothing to vLLM's reading of a config.
    """
    rank, tensors = max(len(pair.a) for pair in pairs.values()), {}
    for layer, (a, b) in pairs.items():
        tensors[tensor_name(layer, "A")] = functional.pad(a, (0, 0, 0, rank - len(a)))
        tensors[tensor_name(layer, "B")] = functional.pad(b, (0, rank - len(a)))
    save_file(tensors, folder / WEIGHTS_FILE)
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": list(pairs)}
    (folder / CONFIG_FILE).write_text(json.dumps(config))
