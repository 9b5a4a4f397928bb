"""Reads an operator's arguments as vLLM's parser would, and refuses those that are not theirs."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

SIZES = {"--max-num-seqs": "max_rows", "--max-num-batched-tokens": "max_step_tokens"}
CONTEXT = "--max-model-len"
# Sordino looks for these by name.
_READ = *SIZES, CONTEXT, "--pipeline-parallel-size"
# By how they begin. One that ends in "=" is a whole name.
_REFUSED = {
    "vLLM listens on a private socket alone": (
        "--host --port --uds --api-key --ssl --grpc --root-path --headless --data-parallel -dp "
        "--nnodes -n --distributed-executor --kv-transfer --kv-events --ec-transfer"
    ),
    "the config names the model": "--model= --served-model --tokenizer= --skip-tok --tokens-only",
    "it would log or trace tenants' text": "--enable-log-requests --enable-log-out --otlp",
    "Sordino sets its own": "--scheduler-cls",
    "write its settings as arguments, so that they can be checked": "--config=",
}
# With a flag that begins in one of these ways, vLLM must keep its own scheduler.
_OWN_SCHEDULER = "--async-scheduling", "--spec", "-sc", "--pipeline-parallel-size", "-pp"


class _Flag(NamedTuple):
    name: str
    value: str
    is_dotted: bool  # as in `--a.b c`, which vLLM reads as `--a '{"b": "c"}'`


def values_of(args: Sequence[object]) -> dict[str, str]:
    """Map each flag to its last value."""
    return {flag.name: flag.value for flag in _flags(args)}


def own_scheduler_flag(args: Sequence[str]) -> str:
    """Return the first flag that rules out Sordino's scheduler class, or nothing."""
    return next((flag.name for flag in _flags(args) if flag.name.startswith(_OWN_SCHEDULER)), "")


def check_args(args: Sequence[str]) -> None:
    """Raise ValueError for an argument that is refused, or that Sordino would misread.

    vLLM takes any beginning of a flag's name that no other flag shares. No flag that is allowed is
    the beginning of one that is listed here, so every such beginning can be refused.
    """
    for name, value, is_dotted in _flags(args):
        if " " in name:
            raise ValueError(f"give {name.split()[0]} and its value as two items of the list")
        for reason, starts in _REFUSED.items():
            for start in starts.split():
                if f"{name}=".startswith(start) or start.startswith(name):
                    raise ValueError(f"{name} cannot be given: {reason}")
        if meant := [whole for whole in _READ if whole != name and whole.startswith(name)]:
            raise ValueError(f"write {name} in full, as {' or '.join(meant)}")
        is_number = value.isdecimal() and int(value) and not is_dotted
        if name in (*SIZES, CONTEXT) and not is_number:
            raise ValueError(f"{name} needs a plain number, such as 8192")


def _flags(args: Sequence[object]) -> Iterator[_Flag]:
    """List the flags. As in vLLM, `--a=b`, `--a.b c` and underscores for dashes work too."""
    words = [str(each) for each in args]
    for word, following in zip(words, [*words[1:], ""], strict=False):
        if word.startswith("-") and word != "-":
            key, has_value, value = word.partition("=")
            name, dot, _ = key.partition(".")
            yield _Flag(name.replace("_", "-"), value if has_value else following, bool(dot))
