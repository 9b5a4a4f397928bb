"""Puts the standard `OTEL_*` variables into the form that the SDK takes.

They are often set for a whole machine or namespace, and written for other languages' SDKs. The
specification says to ignore case, to take an empty value as unset, and to warn of a bad value and
go on without it. Python's SDK raises for many of these.
"""

import re
from collections.abc import Callable, MutableMapping

_EXPORTERS = {
    "otlp": "otlp",
    "otlp_proto_grpc": "otlp_proto_grpc",
    "otlp_proto_http": "otlp_proto_http",
    "console": "console",
    "logging": "console",
    "stdout": "console",
    "none": "none",
}
# A collector takes protobuf on the port where it takes JSON.
_PROTOCOLS = {"grpc": "grpc"} | dict.fromkeys(
    ("http/protobuf", "http/json", "http", "http/proto"), "http/protobuf"
)
_SAMPLERS = [
    prefix + name
    for prefix in ("", "parentbased_")
    for name in ("always_on", "always_off", "traceidratio")
]


def _exporters(value: str) -> str | None:
    names = (_EXPORTERS.get(name.strip()) for name in value.split(","))
    return ",".join(dict.fromkeys(filter(None, names))) or None


def _whole_number(least: int) -> Callable[[str], str | None]:
    return lambda value: value if value.isdecimal() and int(value) >= least else None


# For the variables that match each pattern: from a value in lower case to a usable one, or None.
# An empty one means the same as the variable's absence.
_READERS: dict[str, Callable[[str], str | None]] = {
    "OTEL_TRACES_EXPORTER": _exporters,
    "OTEL_EXPORTER_OTLP_(TRACES_)?PROTOCOL": _PROTOCOLS.get,
    "OTEL_EXPORTER_OTLP_(TRACES_)?COMPRESSION": {
        "gzip": "gzip",
        "deflate": "deflate",
        "none": "",
    }.get,
    # Only `traceparent` is read, and one that is not installed would break Ray Serve's import.
    "OTEL_PROPAGATORS": lambda value: "" if "tracecontext" in value else None,
    "OTEL_TRACES_SAMPLER": {name: name for name in _SAMPLERS}.get,
    "OTEL_BSP_(MAX_QUEUE_SIZE|MAX_EXPORT_BATCH_SIZE|EXPORT_TIMEOUT|SCHEDULE_DELAY)": _whole_number(
        1
    ),
    r"OTEL_\w+_(COUNT|LENGTH)_LIMIT": _whole_number(0),
}


def tidy_otel_variables(environ: MutableMapping[str, str]) -> list[str]:
    """Rewrite or remove the variables in place, and return a warning for each that was ignored."""
    warnings = []
    for name in [each for each in environ if each.startswith("OTEL_")]:
        # Docker's --env-file leaves a value's quotes in it.
        value = re.sub(r"""^(["'])(.*)\1$""", r"\2", environ[name].strip())
        read = next((each for known, each in _READERS.items() if re.fullmatch(known, name)), None)
        usable = read(value.lower()) if read and value else value
        if usable is None:
            warnings.append(f"{name}={value} is not supported, and is ignored.")
        if usable:
            environ[name] = usable
        elif usable is None and name == "OTEL_TRACES_EXPORTER":
            environ[name] = "none"  # or traces meant for another would go to the OTLP endpoint
        else:
            del environ[name]
    return warnings
