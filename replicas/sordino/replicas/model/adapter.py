"""Reads a LoRA adapter as PEFT saves it. A tenant made the files, so nothing in them is trusted."""

import hashlib
import math
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from sordino.replicas.model.checkpoint import UnsupportedModelError, read_json
from sordino.replicas.model.lora_config import AdapterError, LoraConfig, shown
from sordino.replicas.protocol.adapters import AdapterLimits, AdapterRef, LinearLayer

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"

_MOST_CONFIG_BYTES = 2**18
_MOST_HEADER_BYTES = 2**22
_MOST_WEIGHT = 60_000  # float16 holds it
_TENSOR = re.compile(r"base_model\.model\.(.+)\.lora_([AB])\.weight")
_HUB_SNAPSHOT = re.compile(r"/models--([\w.-]+)/snapshots/[^/]+/?$")


class Pair(NamedTuple):
    """Adds b(a(x)) to a layer's output. PEFT's scale is in `b`."""

    a: Tensor  # [rank, input]
    b: Tensor  # [output, rank]


Pairs = dict[str, Pair]  # by layer


@dataclass(frozen=True)
class AdapterFacts:
    digest: str
    rank: int  # the highest
    parameters: int


def read_adapter(folder: str, limits: AdapterLimits) -> tuple[Pairs, AdapterFacts]:
    pairs = dict(_read(Path(folder), limits, is_new=False))
    return pairs, _facts(pairs.items())


def read_unchanged(adapter: AdapterRef, limits: AdapterLimits) -> Pairs:
    """Read an adapter's weights, and raise if they are not those that were added."""
    pairs, facts = read_adapter(adapter.path, limits)
    if facts.digest != adapter.digest:
        raise AdapterError("its files have changed since it was added")
    return pairs


def inspect_adapter(folder: str, limits: AdapterLimits) -> AdapterFacts:
    """Check an adapter that is to be added. Only one layer is in memory at a time."""
    return _facts(_read(Path(folder), limits, is_new=True))


def check_base_model(folder: str, model: str, other_names: Iterable[str]) -> None:
    """Raise unless the adapter says that it was trained on `model`, by one of its names.

    Its shapes cannot show that: a model and its fine-tunes all have the same.
    """
    try:
        base = read_json(Path(folder, CONFIG_FILE)).get("base_model_name_or_path")
    except UnsupportedModelError as error:
        raise AdapterError(str(error)) from None
    if not (isinstance(base, str) and base and base.isprintable()):
        raise AdapterError(
            f"{CONFIG_FILE} does not say which model it was trained on. If that is {model}, write "
            "so in its base_model_name_or_path"
        )
    if _identity(base) not in map(_identity, (model, *other_names)):
        raise AdapterError(
            f"it was trained on {shown(base)}, and the pool serves {model}. If those are the same "
            f"weights, give the pool `adapters: {{base_models: [{shown(base)}]}}`"
        )


def _identity(name: str) -> str:
    """Return one spelling for a hub model and its copies in a cache, and one for a folder."""
    if snapshot := _HUB_SNAPSHOT.search(name):
        return snapshot[1].replace("--", "/").lower()
    if name.startswith("/"):
        return os.path.realpath(name)
    return os.path.normpath(name).lower()  # the hub ignores case


def synthetic_pairs(limits: AdapterLimits, seed: int = 0) -> Pairs:
    """Make the dearest adapter that the pool takes, for checks and measurements."""

    def small(*shape: int) -> Tensor:
        return (torch.rand(shape, generator=source) - 0.5) / math.sqrt(shape[1])

    source, rank = torch.Generator().manual_seed(seed), limits.max_rank
    return {name: Pair(small(rank, ins), small(outs, rank)) for name, outs, ins in limits.layers}


def tensor_name(layer: str, half: str) -> str:
    return f"base_model.model.{layer}.lora_{half}.weight"


def _facts(pairs: Iterable[tuple[str, Pair]]) -> AdapterFacts:
    digest, rank, parameters = hashlib.sha256(), 0, 0
    for name, (a, b) in pairs:
        for part in (f"{name} {len(a)}".encode(), a.numpy().data, b.numpy().data):
            digest.update(part)
        rank, parameters = max(rank, len(a)), parameters + a.numel() + b.numel()
    return AdapterFacts(digest.hexdigest(), rank, parameters)


def _read(folder: Path, limits: AdapterLimits, is_new: bool) -> Iterator[tuple[str, Pair]]:
    try:
        _check_files(folder)
        config = LoraConfig(read_json(folder / CONFIG_FILE), limits)
        # Not mapped: a file that shrank under the map would kill the process.
        with safe_open(folder / WEIGHTS_FILE, framework="pt", backend="pread") as file:
            config.check_nothing_is_missing(layers := _changed_layers(file.keys(), limits))
            if is_new:
                config.check_peft_would_agree(layers)
            for layer in layers:
                rank, scale = config.rank_and_scale(layer.name)
                a = _matrix(file, tensor_name(layer.name, "A"), rank, layer.inputs)
                b = _matrix(file, tensor_name(layer.name, "B"), layer.outputs, rank) * scale
                if not all(each.abs().max() <= _MOST_WEIGHT for each in (a, b)):
                    problem = f"NaN, infinity or a number over {_MOST_WEIGHT:,}"
                    raise AdapterError(f"its weights for {layer.name} hold {problem}")
                yield layer.name, Pair(a, b)
    except SafetensorError as error:
        raise AdapterError(f"{WEIGHTS_FILE} is damaged: {shown(str(error))}") from None
    except UnsupportedModelError as error:
        raise AdapterError(str(error)) from None
    except RecursionError:
        raise AdapterError(f"{CONFIG_FILE} is nested too deeply") from None
    except OSError as error:
        raise AdapterError(f"cannot read {folder}: {error.strerror or error}") from None


def _check_files(folder: Path) -> None:
    if not folder.is_dir():
        raise AdapterError(f"there is no folder {folder}")
    if not (folder / CONFIG_FILE).is_file():
        raise AdapterError(f"{folder} has no {CONFIG_FILE}")
    if not (weights := folder / WEIGHTS_FILE).is_file():
        raise AdapterError(f"{folder} has no {WEIGHTS_FILE}. Pickles, such as .bin, are never read")
    for name in (CONFIG_FILE, WEIGHTS_FILE):
        check_link(folder, name)
    if (folder / CONFIG_FILE).stat().st_size > _MOST_CONFIG_BYTES:
        raise AdapterError(f"{CONFIG_FILE} has more than {_MOST_CONFIG_BYTES:,} bytes")
    with weights.open("rb") as file:
        start = file.read(9)
    if start[8:] != b"{":
        raise AdapterError(f"{WEIGHTS_FILE} is damaged: it does not begin as safetensors do")
    # The library would parse one of 100 MB, and hold up every other thread meanwhile.
    if int.from_bytes(start[:8], "little") > _MOST_HEADER_BYTES:
        raise AdapterError(f"{WEIGHTS_FILE} has a header of more than {_MOST_HEADER_BYTES:,} bytes")


def check_link(folder: Path, name: str) -> None:
    """Refuse a link that leads out of the folder, except to the `blobs` of the hub's cache.

    An archive can hold a link to another tenant's adapter.
    """
    folder = folder.resolve()
    blobs = [each.parent / "blobs" for each in folder.parents if each.name == "snapshots"]
    if not any(map((folder / name).resolve().is_relative_to, (folder, *blobs[:1]))):
        raise AdapterError(f"{name} is a link that leads out of its folder")


def _changed_layers(tensors: list[str], limits: AdapterLimits) -> list[LinearLayer]:
    known, names = {layer.name for layer in limits.layers}, set(tensors)
    for name in tensors:
        if not (match := _TENSOR.fullmatch(name)):
            raise AdapterError(f"it holds {shown(name)}, which is no LoRA matrix")
        if match[1] not in known:
            raise AdapterError(
                f"it changes {shown(match[1])}. This model has no such layer, or it is an "
                "embedding, the output layer or an expert, which an adapter cannot change"
            )
        if (other := tensor_name(match[1], "B" if match[2] == "A" else "A")) not in names:
            raise AdapterError(f"it lacks {other}")
    if not tensors:
        raise AdapterError(f"{WEIGHTS_FILE} holds no weights")
    return [layer for layer in limits.layers if tensor_name(layer.name, "A") in names]


def _matrix(file: safe_open, name: str, *shape: int) -> Tensor:
    stored = file.get_slice(name)
    if (found := tuple(stored.get_shape())) != shape:
        raise AdapterError(
            f"{name} has shape {found[:4]}, but this model and the adapter's rank imply {shape}"
        )
    if stored.get_dtype() not in ("F32", "F16", "BF16"):
        raise AdapterError(f"{name} is {stored.get_dtype()}, not F32, F16 or BF16")
    matrix: Tensor = file.get_tensor(name).float()
    return matrix
