"""What a request to embed asks of the model's pooling."""

from typing import NamedTuple


class Pooling(NamedTuple):
    skipped_tokens: int = 0  # at the start of each input: a prompt that the pooling leaves out
    dimensions: int | None = None  # each vector is cut to this many. None keeps them all
