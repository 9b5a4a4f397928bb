"""An operator's record of requests, and the engine's costs that it is played against."""

import random
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import cast, get_args

from pydantic import PositiveInt, ValidationError

from sordino.app.config.engines import Engine
from sordino.app.config.section import Section
from sordino.app.planning.runs import Arrival
from sordino.app.protocol.csv_input import Row, read_table
from sordino.app.protocol.errors import SetupError
from sordino.metering.bound.schedule import Tier
from sordino.replicas.protocol.settings import EngineSettings
from sordino.replicas.scheduler.costs import StepCosts

_COLUMNS = ("arrival_s", "prompt_tokens", "output_tokens")


class CostSheet(Section):
    """What `sordino calibrate --costs` writes."""

    about: str = ""
    costs: StepCosts
    engine: Engine = Engine()
    is_invariant: bool = True  # or else each reserved party needs passes of its own
    context_tokens: PositiveInt | None = None  # the longest request that the model takes

    @classmethod
    def read(cls, path: Path) -> "CostSheet":
        try:
            sheet = cls.model_validate_json(path.read_text(encoding="utf-8-sig"))
        except OSError as error:
            raise SetupError(f"Cannot read {path}: {error.strerror}.") from None
        except UnicodeDecodeError:
            raise SetupError(f"{path} is not UTF-8 text.") from None
        except ValidationError as error:
            first = error.errors()[0]
            where = "".join(f"{each}: " for each in first["loc"])
            raise SetupError(f"{path}: {where}{first['msg']}.") from None
        costs = sheet.costs
        if min(costs.step_s, costs.token_s) <= 0 or not all(0 <= s < 60 for s in costs.prices()):
            raise SetupError(f"{path}: costs are in seconds, and step_s and token_s are above 0.")
        return sheet

    @property
    def settings(self) -> EngineSettings:
        sizes = self.engine.model_dump(include={"kv_cache_tokens", "max_rows", "max_step_tokens"})
        return EngineSettings("", **sizes)

    @property
    def on_gpu(self) -> bool:
        return self.engine.device == "cuda"

    def work_s(self, arrival: Arrival) -> float:
        """Return the time that a request takes of a replica whose steps are always full."""
        costs, prompt, output = self.costs, arrival.prompt_tokens, arrival.output_tokens
        steps = max(prompt / self.engine.max_step_tokens, output / self.engine.max_rows)
        decode_s = output * costs.chunk_s(prompt + output // 2, 1)
        return costs.chunk_s(0, prompt) + decode_s + steps * costs.step_s


def read_trace(path: Path, tenants: int) -> list[Arrival]:
    """Read a trace in order of time. Rows that name no tenant are dealt among `tenants`."""

    def arrival(row: Row) -> Arrival:
        tenant = row.cells.get("tenant") or f"tenant-{deal.randrange(tenants) + 1}"
        at_s = row.number("arrival_s", below=1e11)  # Unix times will do, in seconds
        tier = row.choice("service_tier", ("", "auto", *get_args(Tier)))
        return Arrival(
            at_s=at_s,
            prompt_tokens=max(1, row.count("prompt_tokens")),
            output_tokens=max(1, row.count("output_tokens")),
            tenant=unicodedata.normalize("NFC", tenant),
            tier="default" if tier in ("", "auto") else cast(Tier, tier),
        )

    deal = random.Random(0)
    trace = sorted(read_table(path, _COLUMNS, arrival), key=lambda each: each.at_s)
    if not trace or trace[0].at_s == trace[-1].at_s:
        raise SetupError(f"{path}: needs requests at two different times, at least.")
    return trace


def busiest(trace: Sequence[Arrival], requests: int) -> Sequence[Arrival]:
    """Return the run of that many requests that came in the shortest time, but not all at once."""
    starts = [n for n in range(len(trace) - requests + 1) if _span_s(trace, n, requests)]
    if not starts:
        return trace
    start = min(starts, key=lambda n: _span_s(trace, n, requests))
    return trace[start : start + requests]


def fitted(trace: Sequence[Arrival], most_tokens: int) -> list[Arrival]:
    """Cut short the requests that no replica could hold."""
    outputs = [min(each.output_tokens, most_tokens // 2) for each in trace]
    return [
        each._replace(prompt_tokens=min(each.prompt_tokens, most_tokens - n), output_tokens=n)
        for each, n in zip(trace, outputs, strict=True)
    ]


def retimed(trace: Sequence[Arrival], factor: float = 1) -> list[Arrival]:
    """Make a trace start at zero, and take `factor` times as long."""
    return [each._replace(at_s=(each.at_s - trace[0].at_s) * factor) for each in trace]


def busy_replicas(trace: Sequence[Arrival], sheet: CostSheet) -> float:
    """Return how many replicas a trace would keep busy, on average."""
    return sum(map(sheet.work_s, trace)) / (trace[-1].at_s - trace[0].at_s)


def _span_s(trace: Sequence[Arrival], start: int, requests: int) -> float:
    return trace[start + requests - 1].at_s - trace[start].at_s
