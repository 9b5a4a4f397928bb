"""Reads a config file, or says in the operator's terms what is wrong with it."""

import difflib
import os
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from sordino.app.config.schema import Config, Credential, Pool
from sordino.app.config.section import Section
from sordino.app.protocol.errors import SetupError


class _Loader(yaml.SafeLoader):
    """Leaves scalars as text for the schema to read, so `007` and `no` can name tenants."""

    yaml_implicit_resolvers = {
        first: [(tag, rule) for tag, rule in rules if tag.endswith((":null", ":merge"))]
        for first, rules in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    yaml_constructors = {
        tag: construct
        for tag, construct in yaml.SafeLoader.yaml_constructors.items()
        if tag is None or tag.endswith((":null", ":str", ":seq", ":map"))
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
    try:
        return parse_config(path.read_bytes(), path)
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}.") from None


def parse_config(text: bytes, path: Path) -> Config:
    try:
        fields = yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        problem = " ".join(filter(None, (error.context, error.problem)))
        raise SetupError(f"{path}, line {line}: not valid YAML: {problem}.") from None
    except yaml.YAMLError:
        problem = "is not UTF-8 text, or holds a control character"
        raise SetupError(f"{path} {problem}. Save it as plain UTF-8.") from None
    except RecursionError:
        raise SetupError(f"{path} is nested too deeply to be a config.") from None
    return read_config(fields, path.absolute().parent, str(path))


def read_config(fields: object, base: Path, source: str) -> Config:
    """Validate a config, and anchor its paths at `base`.

    Starting from another folder must not find another ledger, which would refill budgets.
    """

    def anchored(section: Section, *names: str) -> dict[str, Any]:
        paths = {name: path for name in names if (path := getattr(section, name))}
        # Path's own method raises for `~unknown/`.
        return {name: base / os.path.expanduser(path) for name, path in paths.items()}  # noqa: PTH111

    try:
        config = Config.model_validate(fields)
    except ValidationError as invalid:
        problems = "".join(f"\n  {_describe(error)}" for error in invalid.errors())
        raise SetupError(f"{source} is not a valid config:{problems}") from None
    changes = anchored(config, "state_dir", "secrets_file")
    if tls := config.listen.tls:
        tls = tls.model_copy(update=anchored(tls, "cert_file", "key_file", "client_ca_file"))
        changes["listen"] = config.listen.model_copy(update={"tls": tls})
    changes["pools"] = {name: _anchored(pool, base) for name, pool in config.pools.items()}
    changes["tenants"] = dict(config.tenants)
    for name, tenant in config.tenants.items():
        own = {n: a.model_copy(update=anchored(a, "path")) for n, a in tenant.adapters.items()}
        changes["tenants"][name] = tenant.model_copy(update={"adapters": own})
    return config.model_copy(update=changes)


def _anchored(pool: Pool, base: Path) -> Pool:
    program, *rest = pool.engine.command
    if "/" not in program:
        return pool
    command = [str(base / os.path.expanduser(program)), *rest]  # noqa: PTH111
    return pool.model_copy(update={"engine": pool.engine.model_copy(update={"command": command})})


def _describe(error: ErrorDetails) -> str:
    """Describe one error. Never quote the value, which may be a key pasted in the wrong place."""
    where = ".".join(str(part) for part in error["loc"])
    match error["type"]:
        case "extra_forbidden":
            problem = _unknown_setting(str(error["loc"][-1]))
        case "missing":
            problem = "is required"
        case "model_type" | "dict_type":
            problem = "must be a mapping of `name: value` lines"
        case "string_pattern_mismatch" if where.endswith("_env"):
            problem = "must be the name of an environment variable, with no $, and not the key"
        case "string_pattern_mismatch" if where.endswith("nodes"):
            problem = "must be a label's value: up to 63 letters, digits, dots and dashes"
        case "string_pattern_mismatch":
            problem = "must be 64 hexadecimal digits"
        case _:
            problem = error["msg"].removeprefix("Value error, ")
    return f"{where}: {problem}" if where else problem


def _unknown_setting(name: str) -> str:
    if name.isdigit():
        return "is not a setting; write numbers without commas"
    if name.startswith("\xa0"):
        return "is indented with no-break spaces; type them again as plain ones"
    sections = [*Section.__subclasses__(), *Credential.__subclasses__()]
    known = {field for section in sections for field in section.model_fields}
    if name in known:
        return "does not belong at this level; check its indentation"
    close = difflib.get_close_matches(name.lower(), known, n=1)
    return f"is not a setting; did you mean {close[0]}?" if close else "is not a setting"
