"""The sections that say what makes a pool's tokens."""

import re
import shlex
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from sordino.app.config.section import Name, Section
from sordino.app.config.vllm_args import CONTEXT, SIZES, check_args, own_scheduler_flag, values_of
from sordino.replicas.protocol.request import BLOCK_TOKENS, LEAST_UPSTREAM_CONTEXT

_GPU_DEFAULTS = {"max_rows": 256, "max_step_tokens": 2048, "low_priority": False}


def _words(given: object) -> object:
    """Split a line into words as a shell would, though no shell reads it."""
    if isinstance(given, list):
        return [str(each) if isinstance(each, int | float) else each for each in given]
    return shlex.split(given) if isinstance(given, str) else given


Words = Annotated[list[str], BeforeValidator(_words)]


class Engine(Section):
    backend: Literal["builtin", "vllm"] = "builtin"
    command: Words = Field(default=["vllm"], min_length=1)
    args: Words = []
    device: Literal["auto", "cpu", "cuda"] = "auto"
    quantization: Literal["none", "int8"] = "none"
    kv_cache_tokens: int = Field(default=32_768, ge=8 * BLOCK_TOKENS)
    max_rows: int = Field(default=64, ge=1)
    max_step_tokens: int = Field(default=256, ge=BLOCK_TOKENS)
    gpus: float | None = Field(default=None, ge=0.01, le=64)  # for each replica
    threads: int | None = Field(default=None, ge=1)
    low_priority: bool = True

    @model_validator(mode="before")
    @classmethod
    def _take_sizes_from_args(cls, fields: Any) -> Any:
        """Read vLLM's size arguments as our settings, since the queue and the front need them."""
        if not isinstance(fields, dict) or not isinstance(args := _words(fields.get("args")), list):
            return fields
        fields, flags = dict(fields), values_of(args)
        for flag, name in SIZES.items():
            if flag in flags and str(fields.setdefault(name, flags[flag])) != flags[flag]:
                raise ValueError(f"args: {flag} is {name} by another name, and the two differ")
        if flags.get(CONTEXT, "").isdecimal():
            least = cls.model_fields["kv_cache_tokens"].default
            fields.setdefault("kv_cache_tokens", max(least, int(flags[CONTEXT])))
        return fields

    @field_validator("args")
    @classmethod
    def _keep_vllm_private(cls, args: list[str]) -> list[str]:
        check_args(args)
        return args

    @model_validator(mode="after")
    def _suits_its_backend(self) -> Self:
        gpus, is_vllm = self.gpus or 0, self.backend == "vllm"
        if not is_vllm and (self.command != ["vllm"] or self.args):
            raise ValueError("command and args are for `backend: vllm`")
        if gpus > 1 and not (is_vllm and gpus == int(gpus)):
            raise ValueError("gpus: above 1, needs a whole number and `backend: vllm`")
        if self.quantization != "none" and (is_vllm or gpus or self.device == "cuda"):
            raise ValueError("quantization: is for the built-in engine on the CPU")
        return self

    @property
    def is_on_cpu(self) -> bool:
        return self.device == "cpu" or self.quantization != "none"

    @property
    def context_tokens(self) -> int | None:
        return int(stated) if (stated := values_of(self.args).get(CONTEXT)) else None

    @property
    def queue_flag(self) -> str:
        """The argument, if any, that makes its vLLM keep its own scheduler behind a queue."""
        return own_scheduler_flag(self.args)

    def on_gpus(self) -> Self:
        """Return a copy with a GPU's defaults for what is not stated."""
        unstated = _GPU_DEFAULTS.keys() - self.model_fields_set
        return self.model_copy(update={name: _GPU_DEFAULTS[name] for name in unstated})


class Upstream(Section):
    urls: list[str] = Field(min_length=1)
    api_key_env: str | None = Field(default=None, pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")
    model: Name | None = None
    exclusive: bool = False
    prefix_cache: bool = True
    context_tokens: int | None = Field(default=None, ge=LEAST_UPSTREAM_CONTEXT)
    stall_s: float = Field(default=30, gt=0, le=3600)

    @field_validator("urls")
    @classmethod
    def _are_plain_urls(cls, urls: list[str]) -> list[str]:
        if not all(re.fullmatch(r"https?://[^\s/@?#]+(/[^\s?#]*)?", url) for url in urls):
            raise ValueError("must look like http://HOST:PORT/v1, with no password or query")
        trimmed = [url.rstrip("/") for url in urls]
        return [f"{url}/v1" if url.count("/") == 2 else url for url in trimmed]
