"""An operator's record of requests, and the engine's costs that it is played against."""

from collections.abc import Sequence
from pathlib import Path

from pydantic import PositiveInt, ValidationError

from sordino.app.config.engines import Engine
from sordino.app.config.section import Section
from sordino.app.planning.prompts import still_cached
from sordino.app.planning.runs import Arrival
from sordino.app.planning.trace_file import read_trace
from sordino.app.protocol.errors import SetupError
from sordino.replicas.protocol.settings import EngineSettings
from sordino.replicas.scheduler.costs import StepCosts

__all__ = ["CostSheet", "busiest", "busy_replicas", "fitted", "read_trace", "repeated", "retimed"]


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
        """Return the time that a request takes of a replica whose steps are always full.

        All its cached tokens count as found. `as_served` leaves only those that would be.
        """
        cached = arrival.cached_tokens
        costs, prompt, output = self.costs, arrival.prompt_tokens, arrival.output_tokens
        steps = max((prompt - cached) / self.engine.max_step_tokens, output / self.engine.max_rows)
        decode_s = output * costs.chunk_s(prompt + output // 2, 1)
        return costs.chunk_s(cached, prompt - cached) + decode_s + steps * costs.step_s

    def as_served(self, trace: Sequence[Arrival], replicas: int = 1) -> list[Arrival]:
        """Lower a trace's cached tokens to about what this many replicas would find."""
        return still_cached(trace, replicas * self.engine.kv_cache_tokens)


def busiest(trace: Sequence[Arrival], requests: int) -> Sequence[Arrival]:
    """Return the run of that many requests that came in the shortest time, but not all at once."""
    starts = [n for n in range(len(trace) - requests + 1) if _span_s(trace, n, requests)]
    if not starts:
        return trace
    start = min(starts, key=lambda n: _span_s(trace, n, requests))
    return trace[start : start + requests]


def fitted(trace: Sequence[Arrival], most_tokens: int) -> list[Arrival]:
    """Cut short the requests that no replica could hold."""

    def cut(arrival: Arrival) -> Arrival:
        output = min(arrival.output_tokens, most_tokens // 2)
        prompt = min(arrival.prompt_tokens, most_tokens - output)
        cached = min(arrival.cached_tokens, prompt - 1)
        return arrival._replace(prompt_tokens=prompt, output_tokens=output, cached_tokens=cached)

    return list(map(cut, trace))


def retimed(trace: Sequence[Arrival], factor: float = 1) -> list[Arrival]:
    """Make a trace start at zero, and take `factor` times as long."""
    return [each._replace(at_s=(each.at_s - trace[0].at_s) * factor) for each in trace]


def repeated(trace: Sequence[Arrival], times: int) -> list[Arrival]:
    """Play a trace over again at the same rate, with new sessions.

    Its flex requests come only once, since they are a batch that may outlast it.
    """
    period_s = (trace[-1].at_s - trace[0].at_s) * len(trace) / (len(trace) - 1)
    return [*trace] + [
        each._replace(
            at_s=each.at_s + n * period_s, session=each.session and f"{each.session}\0{n}"
        )
        for n in range(1, times)
        for each in trace
        if each.tier != "flex"
    ]


def busy_replicas(trace: Sequence[Arrival], sheet: CostSheet, replicas: int = 1) -> float:
    """Return how many replicas a trace keeps busy on average, with the caches of `replicas`."""
    return sum(map(sheet.work_s, sheet.as_served(trace, replicas))) / (
        trace[-1].at_s - trace[0].at_s
    )


def _span_s(trace: Sequence[Arrival], start: int, requests: int) -> float:
    return trace[start + requests - 1].at_s - trace[start].at_s
