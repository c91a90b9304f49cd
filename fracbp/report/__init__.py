"""Builds the report of a run or a sweep: statistics, claims, figures and the page. Imports no torch."""

from pathlib import Path

__all__ = ["build_report"]


def build_report(folder: Path | str, margin: float | None = None) -> Path:
    """Write `report.html`, and its figures and tables under `report/`. Return the page's path.

    `folder` is the output directory of a run or a sweep. `margin` is the equivalence margin: `None`
    means 0.3 percentage points of accuracy, 0.01 of R², or the margin of a task's metric.
    Example: `build_report("outputs/wine")`.
    """
    from fracbp.report.html import write_report  # circular, and loads Matplotlib

    return write_report(Path(folder), margin=margin).path
