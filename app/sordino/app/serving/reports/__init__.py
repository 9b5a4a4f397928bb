"""What a tenant is told about itself. Neither report reads anything from a replica."""

from sordino.app.serving.reports.budget import budget_report
from sordino.app.serving.reports.isolation import isolation_report, level_terms, recorded_isolation

__all__ = ["budget_report", "isolation_report", "level_terms", "recorded_isolation"]
