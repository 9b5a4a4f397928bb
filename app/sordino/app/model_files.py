"""Finds or downloads the model that a config names."""

from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import errors, snapshot_download

from sordino.app.errors import SetupError
from sordino.replicas.checkpoint import UnsupportedModelError, inspect_checkpoint

# No pickles, no code, and none of the other formats that repositories keep in subfolders.
_WANTED = ["*.json", "model*.safetensors", "*.txt", "*.jinja"]
_UNWANTED = ["*/*"]


@dataclass(frozen=True)
class Model:
    folder: str
    context_tokens: int
    vocab_size: int


def local_folder(name: str, base: Path) -> Path | None:
    """The folder that `name` means, or None if it names a model on the hub."""
    folder = base / Path(name).expanduser()
    if folder.is_dir():
        return folder.resolve()
    if name.startswith(("/", ".", "~")):
        raise SetupError(f"model: there is no folder {folder}.")
    return None


def find_model(name: str, base: Path) -> Model:
    folder = str(local_folder(name, base) or _download(name))
    try:
        checkpoint = inspect_checkpoint(folder)
    except UnsupportedModelError as error:
        raise SetupError(f"model: {name} cannot be served: {error}") from None
    return Model(folder, checkpoint.context_tokens, checkpoint.vocab_size)


def _download(name: str) -> str:
    try:
        return str(snapshot_download(name, allow_patterns=_WANTED, ignore_patterns=_UNWANTED))
    except errors.GatedRepoError:
        cause = "it is gated on the hub; accept its terms there and set HF_TOKEN"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        cause = "it is neither a folder nor a model on the hub (a private one needs HF_TOKEN)"
    except errors.LocalEntryNotFoundError:
        cause = "it is neither a folder nor in the local cache, and the hub did not supply it"
    except OSError as error:
        cause = str(error).strip().splitlines()[0]
    raise SetupError(f"model: cannot get {name}: {cause}.")
