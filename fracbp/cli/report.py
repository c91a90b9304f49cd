"""The `fracbp-report` command."""

__lazy_modules__ = ["fracbp.report.glossary", "fracbp.report.html"]

import argparse
import sys
from pathlib import Path

from fracbp.cli.errors import handle_command_errors
from fracbp.report.glossary import define_terms
from fracbp.report.html import Report, write_report


def print_report_summary(report: "Report | None") -> None:
    """Print the finding and the path of `report`, after a run or a sweep."""
    if report is not None:
        print(f"\n{_format_report_summary(report)}", flush=True)


def _format_report_summary(report: "Report") -> str:
    details = [*report.task_findings, ""] if report.task_findings else []
    lines = [*details, report.finding, *report.remarks]
    return "\n".join([*lines, *define_terms(" ".join(lines)), f"Report: {report.path}"])


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="fracbp-report", description="Build report.html for a run or a sweep, finished or not."
    )
    parser.add_argument("directory", type=Path, help="the directory of a run, of a sweep, or of several")
    parser.add_argument("--pdf", action="store_true", help="write the figures as PDF too")
    parser.add_argument(
        "--margin",
        type=float,
        help="the equivalence margin (default: 0.3 percentage points, 0.01 of R², or a task's own)",
    )
    arguments = parser.parse_args()
    with handle_command_errors("fracbp-report"):
        report = write_report(arguments.directory, pdf=arguments.pdf, margin=arguments.margin)
        for problem in report.problems:
            print(f"fracbp-report: {problem}", file=sys.stderr)
        print(_format_report_summary(report))


if __name__ == "__main__":
    main()
