"""The error for a model that the engine cannot serve, and a check that both config readers use."""

_STATIC_ROPE_KINDS = ("default", "linear", "llama3", "yarn", "proportional")


class UnsupportedModelError(Exception):
    """The folder holds no model that the engine can serve. The message says why."""


def check_rope_kind(kind: object) -> None:
    if kind not in _STATIC_ROPE_KINDS:
        raise UnsupportedModelError(
            f"RoPE scaling {kind!r} is not supported; the engine serves the kinds that do not "
            f"change with a sequence's length: {', '.join(_STATIC_ROPE_KINDS)}"
        )
