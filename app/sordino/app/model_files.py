"""Finds or downloads the model that a config names."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import errors, snapshot_download

from sordino.app.errors import SetupError
from sordino.replicas.checkpoint import Checkpoint, UnsupportedModelError, inspect_checkpoint

# No pickles, no code, and none of the other formats that repositories keep in subfolders.
_WANTED, _WEIGHTS = ["*.json", "*.txt", "*.jinja"], ["model*.safetensors"]
_UNWANTED = ["*/*"]
_SAMPLES, _SAMPLE_BYTES = 64, 16_384


@dataclass(frozen=True)
class Model:
    folder: str
    context_tokens: int
    vocab_size: int
    id: str  # a hub model's commit, or a digest of a folder
    hub_name: str | None = None  # set if each node must get its own copy

    def folder_here(self, weights: bool) -> str:
        """For use on any node of a cluster."""
        if self.hub_name:
            return _download(self.hub_name, weights, self.id)
        if not Path(self.folder).is_dir():
            raise SetupError(f"model: there is no folder {self.folder} on this node.")
        if not Path(self.folder).match(f"snapshots/{self.id}") and (
            _folder_id(_inspect(self.folder, self.folder, weights=True)) != self.id
        ):
            raise SetupError(f"model: {self.folder} on this node is not the one that was deployed.")
        return self.folder


def local_folder(name: str, base: Path) -> Path | None:
    """The folder that `name` means, or None if it names a model on the hub."""
    folder = base / Path(name).expanduser()
    if folder.is_dir():
        return folder.resolve()
    if name.startswith(("/", ".", "~")):
        raise SetupError(f"model: there is no folder {folder}.")
    return None


def find_model(name: str, base: Path, on_cluster: bool = False) -> Model:
    """On a cluster, only the replicas download a hub model's weights."""
    if local := local_folder(name, base):
        folder, checkpoint = str(local), _inspect(name, str(local), weights=True)
        return Model(
            folder, checkpoint.context_tokens, checkpoint.vocab_size, _folder_id(checkpoint)
        )
    name, _, revision = name.partition("@")
    folder = _download(name, not on_cluster, revision or None)
    checkpoint = _inspect(name, folder, weights=not on_cluster)
    sizes = checkpoint.context_tokens, checkpoint.vocab_size
    return Model(folder, *sizes, Path(folder).name, name if on_cluster else None)


def _inspect(name: str, folder: str, weights: bool) -> Checkpoint:
    try:
        return inspect_checkpoint(folder, weights)
    except UnsupportedModelError as error:
        raise SetupError(f"model: {name} cannot be served: {error}") from None


def _folder_id(checkpoint: Checkpoint) -> str:
    """Reads samples of the weights: all of them could take minutes."""
    folder, digest = checkpoint.tokenizer_file.parent, hashlib.sha256()
    for path in (folder / "config.json", checkpoint.tokenizer_file):
        digest.update(path.read_bytes())
    for path in filter(Path.is_file, checkpoint.weight_files):
        with path.open("rb") as file:
            for n in range(_SAMPLES):
                digest.update(
                    os.pread(file.fileno(), _SAMPLE_BYTES, n * path.stat().st_size // _SAMPLES)
                )
    return digest.hexdigest()


def _download(name: str, weights: bool, revision: str | None = None) -> str:
    wanted = _WANTED + _WEIGHTS * weights
    try:
        return str(
            snapshot_download(
                name, revision=revision, allow_patterns=wanted, ignore_patterns=_UNWANTED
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
