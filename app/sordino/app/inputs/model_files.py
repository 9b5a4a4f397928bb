"""Finds or downloads the model that a config names."""

import glob
import hashlib
import os
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from huggingface_hub import errors, snapshot_download

from sordino.app.config.schema import Pool
from sordino.app.protocol.errors import ApiError, SetupError
from sordino.app.protocol.request import Request, parse
from sordino.replicas.model import checkpoint
from sordino.replicas.model.embedder import Embedder, inspect_embedder
from sordino.replicas.model.outline import outline
from sordino.replicas.protocol.request import BLOCK_TOKENS

# No pickles, no code, and none of the other formats that repositories keep in subfolders.
_WANTED = ["*.json", "*.txt", "*.jinja"]
_WEIGHTS = ["model*.safetensors", "[0-9]*_Dense/*.safetensors"]
# Of the subfolders, additional_chat_templates/ is wanted, and numbered ones, such as 1_Pooling/.
_UNWANTED = [f"[!0-9]*/*.{kind}" for kind in ("json", "txt", "safetensors")]
# vLLM runs offline, and reads more. It runs a model's code only with --trust-remote-code.
# tokenizer.json is there already, but the hub warns if nothing matches.
_FOR_VLLM = ["tokenizer.json", "*.model", "tokenizer.model.*", "*.tiktoken", "*.py"]
_VLLM_WEIGHTS = "*.safetensors", "*.bin", "*.pt"  # it loads the first kind that is there
_TRAINING_STATE = ["training_args.bin", "optimizer.*", "scheduler.pt", "scaler.pt"]
ALL_INPUTS = 2**31  # their tokens together are limited by the pool alone
_SAMPLING = {
    name: name for name in ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
} | {"max_new_tokens": "max_tokens"}
_SAMPLES, _SAMPLE_BYTES = 64, 16_384


@dataclass(frozen=True)
class Model:
    folder: str
    context_tokens: int
    vocab_size: int
    eos_ids: tuple[int, ...]
    id: str  # a hub model's commit, or a digest of a folder
    hub_name: str | None = None  # set if each node must get its own copy
    backend: str = "builtin"  # that runs it
    embedder: Embedder | None = None
    defaults: tuple[tuple[str, float], ...] = field(
        default=(), repr=False, compare=False
    )  # if its pool asks for them
    # Other names that its pool's adapters may give it.
    base_models: tuple[str, ...] = field(default=(), repr=False, compare=False)

    @property
    def adapter_bases(self) -> tuple[str, ...]:
        """Return the names that an adapter may give it, beside its name in the config."""
        return self.base_models if self.hub_name else (self.folder, *self.base_models)

    def sampling_defaults(self) -> tuple[tuple[str, float], ...]:
        """Return the defaults in its generation_config.json, under a request's names."""
        try:
            given = checkpoint.optional_json(Path(self.folder, "generation_config.json"))
            found = {
                own: given[name] for name, own in _SAMPLING.items() if given.get(name) is not None
            }
            if given.get("do_sample") is False:
                found["temperature"] = 0
            parse(Request, found)
        except (ApiError, checkpoint.UnsupportedModelError) as error:
            raise SetupError(
                f"sampling_defaults: the model's generation_config.json cannot be used: {error}"
            ) from None
        return tuple(found.items())

    def context_within(self, kv_cache_tokens: int) -> int:
        return min(self.context_tokens, kv_cache_tokens // BLOCK_TOKENS * BLOCK_TOKENS)

    def context_in(self, pool: Pool) -> int:
        stated = None if self.embedder else pool.stated_context_tokens  # which limits one input
        most = self.context_within(pool.engine.kv_cache_tokens)
        return min(most, stated or most)

    def folder_here(self, weights: bool) -> str:
        """Return its folder on this node of a cluster, downloading or checking it first."""
        if self.hub_name:
            return _download(self.hub_name, self.id, weights, self.backend)
        if not Path(self.folder).is_dir():
            raise SetupError(f"model: there is no folder {self.folder} on this node.")
        is_snapshot = Path(self.folder).match(f"snapshots/{self.id}")
        if not is_snapshot and _inspect(self.folder, self.folder, self.backend).id != self.id:
            raise SetupError(f"model: {self.folder} on this node is not the one that was deployed.")
        return self.folder


def local_folder(name: str, base: Path) -> Path | None:
    """Return the folder that `name` means, or None if it names a model on the hub."""
    # Unlike Path's methods, these raise for no name.
    folder = base / os.path.expanduser(name)  # noqa: PTH111
    if os.path.isdir(folder):  # noqa: PTH112
        return folder.resolve()
    if name.startswith(("/", ".", "~")):
        raise SetupError(f"model: there is no folder {folder}.")
    return None


def find_model(name: str, base: Path, on_cluster: bool = False, backend: str = "builtin") -> Model:
    """Find and inspect a model. On a cluster, only replicas download a hub model's weights."""
    if local := local_folder(name, base):
        return _inspect(name, str(local), backend)
    name, _, revision = name.partition("@")
    weights = not (on_cluster or backend == "upstream")
    folder = _download(name, revision or None, weights, backend)
    model = _inspect(name, folder, backend, weights)
    return replace(model, id=Path(folder).name, hub_name=name if on_cluster else None)


def _inspect(name: str, folder: str, backend: str, weights: bool = True) -> Model:
    """Read what serving a model takes. Only the built-in engine must understand its layers."""
    try:
        if backend == "builtin":
            found = checkpoint.inspect_checkpoint(folder, weights)
            context, vocab, ends = found.context_tokens, found.vocab_size, found.eos_ids
            files = found.weight_files
        else:
            context, vocab, ends = outline(Path(folder))
            files = (
                tuple(sorted(Path(folder).glob("*.safetensors"))) if backend != "upstream" else ()
            )
        embedder = inspect_embedder(Path(folder)) if backend == "embedder" else None
        if embedder:
            files += tuple(Path(folder, each.weights) for each in embedder.dense)
    except checkpoint.UnsupportedModelError as error:
        raise SetupError(f"model: {name} cannot be served: {error}") from None
    digest = _digest(Path(folder), files, embedder)
    context = ALL_INPUTS if embedder else context
    return Model(
        folder=folder,
        context_tokens=context,
        vocab_size=vocab,
        eos_ids=tuple(sorted(ends)),
        id=digest,
        backend=backend,
        embedder=embedder,
    )


def _digest(folder: Path, weight_files: Iterable[Path], embedder: Embedder | None) -> str:
    """Identify a model by its settings and samples of its weights, as all could take minutes."""
    digest = hashlib.sha256(repr(embedder).encode() if embedder else b"")
    for path in filter(Path.is_file, (folder / "config.json", folder / "tokenizer.json")):
        digest.update(path.read_bytes())
    for path in filter(Path.is_file, weight_files):
        with path.open("rb") as file:
            for n in range(_SAMPLES):
                offset = n * path.stat().st_size // _SAMPLES
                digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, offset))
    return digest.hexdigest()


def _download(name: str, revision: str | None, weights: bool, backend: str) -> str:
    folder = _fetch(name, revision, _WANTED + _WEIGHTS if weights else _WANTED, _UNWANTED)
    if weights and backend == "vllm":
        _complete_for_vllm(name, Path(folder))
    return folder


def _complete_for_vllm(name: str, folder: Path) -> None:
    """Add the other files that vLLM may read to a snapshot, with one set of weights.

    A repository often has its weights twice, so other names are tried only if the usual ones fail.
    """
    commit, unwanted = folder.name, ["*/*", *_TRAINING_STATE]
    _fetch(name, commit, _FOR_VLLM, unwanted)
    if shards := _listed_shards(name, folder):
        _fetch(name, commit, [glob.escape(shard) for shard in shards], [])
    if not any(folder.glob("model*.safetensors")) and not any(
        (folder / s).exists() for s in shards
    ):
        for kind in _VLLM_WEIGHTS:
            _fetch(name, commit, [kind], unwanted)
            if any(folder.glob(kind)):
                return


def _listed_shards(name: str, folder: Path) -> list[str]:
    try:
        index = checkpoint.optional_json(folder / "model.safetensors.index.json")
    except checkpoint.UnsupportedModelError as error:
        raise SetupError(f"model: {name} cannot be served: {error}") from None
    listed = index.get("weight_map")
    return sorted(set(map(str, listed.values()))) if isinstance(listed, dict) else []


def _fetch(name: str, revision: str | None, wanted: list[str], unwanted: list[str]) -> str:
    try:
        return str(
            snapshot_download(
                name, revision=revision, allow_patterns=wanted, ignore_patterns=unwanted
            )
        )
    except errors.GatedRepoError:
        cause = "it is gated on the hub; accept its terms there and set HF_TOKEN"
    except errors.RevisionNotFoundError:
        cause = "the hub has no such revision of it"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        cause = "it is neither a folder nor a model on the hub (a private one needs HF_TOKEN)"
    except errors.LocalEntryNotFoundError:
        cause = "it is neither a folder nor in the local cache, and the hub did not supply it"
    except OSError as error:
        cause = str(error).strip().splitlines()[0]
    raise SetupError(f"model: cannot get {name}: {cause}.")
