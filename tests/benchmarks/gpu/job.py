"""What a step is given, and how it reports."""

import json
from dataclasses import dataclass, field
from pathlib import Path

FIGURES = "figures.jsonl"


@dataclass
class Job:
    step: str
    is_rehearsal: bool  # on the CPU, with a tiny model and small loads
    model: str  # its folder
    work: Path  # for what is large, or not worth taking home
    out: Path
    traces: Path | None
    capacity: float | None  # unpaced, in tokens a second
    vllm: list[str] | None
    failures: list[str] = field(default_factory=list)

    @property
    def device(self):
        return "cpu" if self.is_rehearsal else "cuda"

    def size(self, real, rehearsed):
        return rehearsed if self.is_rehearsal else real

    def report(self, name, **figures):
        """Print figures, and add them to the file at once, so that a step cut short leaves some."""
        figures = {key: _short(value) for key, value in figures.items()}
        print(f"{name}:", ", ".join(f"{key} {value}" for key, value in figures.items()), flush=True)
        record = {"step": self.step, "name": name, "rehearsal": self.is_rehearsal} | figures
        with (self.out / FIGURES).open("a") as file:
            file.write(json.dumps(record) + "\n")

    def check(self, claim, holds):
        """Report whether it holds. If not, the step goes on, and fails at its end."""
        self.report(claim, holds=bool(holds))
        if not holds:
            self.failures.append(claim)


def reported(out):
    path = out / FIGURES
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def _short(value):
    if isinstance(value, float):
        return float(f"{value:.4g}")
    return [*map(_short, value)] if isinstance(value, list | tuple) else value
