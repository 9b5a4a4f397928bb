"""`sordino init`: a config that works, and its keys."""

import json
import re
import secrets
import shlex
from enum import StrEnum
from importlib.resources import files
from pathlib import Path
from typing import Annotated

import typer
from jinja2 import Environment, StrictUndefined, Template

from sordino.app.config.loading import parse_config
from sordino.app.launch.console import out
from sordino.app.protocol.errors import SetupError
from sordino.metering.directory.keys import hash_key
from sordino.metering.files import write_atomically

_SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SMALL_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
_CONFIG, _KEYS = "sordino.yaml", "keys.env"


class Target(StrEnum):
    LAPTOP = "laptop"
    VLLM = "vllm"
    CLUSTER = "cluster"


_NEEDS = {Target.LAPTOP: (), Target.VLLM: ("model", "url"), Target.CLUSTER: ("model", "redis")}


def init(
    target: Annotated[
        Target, typer.Argument(help="This machine, in front of your own vLLM, or a Ray cluster.")
    ] = Target.LAPTOP,
    model: Annotated[
        str | None, typer.Option(help="A hub name or a folder. For vllm, it gives the tokenizer.")
    ] = None,
    url: Annotated[
        list[str] | None, typer.Option(help="For vllm: http://HOST:PORT/v1. Repeat it for each.")
    ] = None,
    served_name: Annotated[
        str | None, typer.Option(help="For vllm: its --served-model-name, if it has one.")
    ] = None,
    api_key_env: Annotated[
        str | None, typer.Option(help="For vllm: the variable that holds its --api-key.")
    ] = None,
    exclusive: Annotated[
        bool, typer.Option("--exclusive", help="For vllm: nothing but Sordino will reach it.")
    ] = False,
    embed: Annotated[
        bool, typer.Option("--embed", help="The model makes embeddings, and not text.")
    ] = False,
    redis: Annotated[str | None, typer.Option(help="For cluster: the ledger's URL.")] = None,
    folder: Annotated[Path, typer.Option(help="Where to write.")] = Path(),
) -> None:
    """Write sordino.yaml and keys.env, and print the next command. It overwrites nothing."""
    upstream = {"url": url, "served_name": served_name, "api_key_env": api_key_env}
    upstream_only = [name for name, value in (upstream | {"exclusive": exclusive}).items() if value]
    if upstream_only and target != Target.VLLM:
        raise SetupError(f"--{upstream_only[0].replace('_', '-')} is for `sordino init vllm`.")
    given = upstream | {"model": model, "redis": redis}
    if missing := [f"--{name}" for name in _NEEDS[target] if not given[name]]:
        raise SetupError(f"`sordino init {target}` needs {' and '.join(missing)}.")
    if model and Path(model).is_dir():  # else it would be counted from the config's folder
        given["model"] = str(Path(model).absolute())
    keys = {name: f"sk-{secrets.token_hex(32)}" for name in ("acme", "backend", "admin")}
    text = _template().render(
        given | {"model": given["model"] or (_SMALL_EMBEDDER if embed else _SMALL_MODEL)},
        embed=embed,
        target=target,
        exclusive=exclusive,
        hashes={name: hash_key(key) for name, key in keys.items()},
    )
    parse_config(text.encode(), path := folder / _CONFIG)
    variables = "".join(f"export {key_variable(name)}={key}\n" for name, key in keys.items())
    if target == Target.CLUSTER:
        variables += f"export METRICS_TOKEN={secrets.token_hex(32)}\n"
    _write({path: (text, 0o644), folder / _KEYS: (variables, 0o600)})
    out.print(
        f"Wrote {path}, which holds only the keys' hashes, and {folder / _KEYS}, which is secret."
    )
    config, keys_file = shlex.quote(str(path)), shlex.quote(str(folder / _KEYS))
    if target == Target.CLUSTER:
        out.print(
            f"Next: sordino log key --config {config} > log-key.pem\n"
            "Copy the secrets_file that this makes to the same path on each front node, and put "
            f"your certificate there as {folder / 'tls.crt'} and {folder / 'tls.key'}.\n"
            f"Then, on a node of the cluster: source {keys_file} && sordino deploy {config}"
        )
    else:
        out.print(f"Next: sordino serve {config}")
        out.print(f"To call it, `source {keys_file}` and use $ACME_KEY.")


def key_variable(name: str) -> str:
    """Name the variable for a holder's key in keys.env, in a form that any shell takes."""
    return re.sub(r"^(?=[0-9])|[^A-Z0-9]", "_", name.upper()) + "_KEY"


def _template() -> Template:
    environment = Environment(
        undefined=StrictUndefined, trim_blocks=True, keep_trailing_newline=True
    )
    environment.filters["quoted"] = lambda value: json.dumps(value, ensure_ascii=False)
    return environment.from_string((files(__package__) / "init.yaml.jinja").read_text("utf-8"))


def _write(contents: dict[Path, tuple[str, int]]) -> None:
    if taken := [path for path in contents if path.exists()]:
        raise SetupError(f"{taken[0]} exists already. Move it, or give another --folder.")
    for path, (text, mode) in contents.items():
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, text, mode, overwrite=False)
        except OSError as error:
            raise SetupError(f"Cannot write {path}: {error.strerror}.") from None
