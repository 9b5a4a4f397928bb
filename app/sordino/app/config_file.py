"""Reads a config file, or says in the operator's terms what is wrong with it."""

import difflib
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from sordino.app.config import Config, Section
from sordino.app.errors import SetupError

_UNSUPPORTED = {"service_keys", "templates"}


class _Loader(yaml.SafeLoader):
    """Leaves scalars as text for the schema to read, so `007` and `no` can name tenants."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, rule) for tag, rule in rules if tag.endswith((":null", ":merge"))]
        for first, rules in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f"{key.value!r} is set twice", problem_mark=key.start_mark
                    )
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def load_config(path: Path) -> Config:
    """`state_dir` is anchored at the file: starting from another folder must not refill budgets."""
    try:
        fields = yaml.load(path.read_bytes(), _Loader)
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        raise SetupError(f"{path}, line {line}: not valid YAML: {error.problem}.") from None
    except yaml.YAMLError:
        raise SetupError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    try:
        config = Config.model_validate(fields)
    except ValidationError as invalid:
        problems = "".join(f"\n  {_describe(error)}" for error in invalid.errors())
        raise SetupError(f"{path} is not a valid config:{problems}") from None
    return config.model_copy(
        update={"state_dir": path.absolute().parent / config.state_dir.expanduser()}
    )


def _describe(error: ErrorDetails) -> str:
    """Never quotes the value, which may be a key pasted in the wrong place."""
    where = ".".join(str(part) for part in error["loc"])
    match error["type"]:
        case "extra_forbidden":
            problem = _unknown_setting(str(error["loc"][-1]))
        case "missing":
            problem = "is required"
        case "model_type" | "dict_type":
            problem = "must be a mapping of `name: value` lines"
        case "string_pattern_mismatch" if where.endswith("key_env"):
            problem = "must be the name of an environment variable, not the key itself"
        case "string_pattern_mismatch":
            problem = "must be 64 hexadecimal digits"
        case _:
            problem = error["msg"].removeprefix("Value error, ")
    return f"{where}: {problem}" if where else problem


def _unknown_setting(name: str) -> str:
    if name in _UNSUPPORTED:
        return "is not supported by this version"
    known = {field for section in Section.__subclasses__() for field in section.model_fields}
    if name in known:
        return "does not belong at this level; check its indentation"
    close = difflib.get_close_matches(name.lower(), known, n=1)
    return f"is not a setting; did you mean {close[0]}?" if close else "is not a setting"
