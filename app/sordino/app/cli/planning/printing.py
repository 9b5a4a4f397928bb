"""What both kinds of plan print: cells of their tables, and lines for a config."""

from dataclasses import asdict
from typing import Any

import yaml

from sordino.app.launch.console import out
from sordino.app.planning.figures import Figures
from sordino.app.planning.scenario import Scenario


def time_cells(figures: Figures) -> dict[str, object]:
    return {
        "first_token": f"{figures.median_first_token_s:.2f} / {figures.p99_first_token_s:.2f}",
        "request": f"{figures.median_request_s:.2f} / {figures.p99_request_s:.2f}",
    }


def rate_cells(figures: Figures) -> dict[str, object]:
    return {
        "slipped": f"{figures.slipped / figures.requests:.2%}",
        "refused": f"{figures.refused / figures.requests:.2%}",
    }


def pool_settings(scenario: Scenario, replicas: int) -> dict[str, Any]:
    """Return the settings of the pool that was simulated, as a config would have them."""
    settings: dict[str, Any] = {"pace": "none"}
    if tariff := scenario.tariff:
        settings = {"pace": asdict(tariff.pace), "adapt_bits": scenario.pool.adapt_bits}
    settings["replicas"] = {"min": replicas}
    if scenario.clock:  # a reserved tenant's longest request follows from the stated size
        settings["engine"] = {"kv_cache_tokens": scenario.cache_tokens}
    return settings


def print_settings(settings: object) -> None:
    out.print(
        yaml.safe_dump(
            settings, sort_keys=False, allow_unicode=True, default_flow_style=None, width=200
        )
    )
