"""Writes `report.html`, and each figure and table as a file."""

import base64
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock
from jinja2 import Environment, PackageLoader, StrictUndefined

from fracbp import __version__
from fracbp.report import exports, labels, sections
from fracbp.report.blocks import Block, Claims, Highlights, Paragraph, Plot, ResultTable, Section
from fracbp.report.diagnostics import describe_poor_test_scores
from fracbp.report.formatting import format_count
from fracbp.report.glossary import define_terms, describe_setting
from fracbp.report.headline import Headline, build_headline
from fracbp.report.plots.style import render_plot
from fracbp.report.protocol import format_model_values
from fracbp.report.reading import read_records
from fracbp.report.records import Archive, Records, remove_control_characters
from fracbp.report.sections.common import MAX_PLOTTED_DATASETS, get_file_prefix
from fracbp.report.sections.summary import build_summary_sections
from fracbp.report.statistics import check_margin
from fracbp.storage.directory import check_report_directory
from fracbp.storage.manifest import FileManifest
from fracbp.storage.result import REPORT_FILE, REPORT_LOCK

_MIME_TYPES = {"svg": "image/svg+xml", "pdf": "application/pdf", "csv": "text/csv", "tex": "text/plain"}
_PRINT_WIDTH = 125  # characters across an A4 page, in the tables' font

Context = dict[str, Any]  # the values that page.html reads


class AssetWriter:
    """Writes figures and tables under `report/`, and returns copies for the page to embed.

    Without `manifest`, nothing is written. PDF figures that already exist are kept up to date.
    """

    def __init__(self, manifest: FileManifest | None = None, pdf: bool = False) -> None:
        self.manifest = manifest
        self.stale = set(manifest.list_files("report") if manifest else ())
        self.formats = ["svg", "pdf"] if pdf or any(name.endswith(".pdf") for name in self.stale) else ["svg"]
        self.problems: list[str] = []

    def add_block(self, block: Block, prefix: str = "") -> Context:
        if isinstance(block, str):
            return {"kind": "text", "block": block}
        if isinstance(block, Highlights):
            return {"kind": "highlights", "block": block}
        name = re.sub(r"\W", "_", prefix + block.name)
        if isinstance(block, Paragraph):
            files = self._write_files(name, {"tex": exports.format_latex_paragraph(block.text).encode()})
            return {"kind": "paragraph", "block": block, "files": files}
        if isinstance(block, Plot):
            return {"kind": "plot", "block": block, **self._write_plot(block, name)}
        table = _convert_claims_to_table(block) if isinstance(block, Claims) else block
        contents = {"csv": exports.format_csv(table).encode(), "tex": exports.format_latex(table).encode()}
        files = self._write_files(name, contents)
        rows = exports.format_rows(table)
        kind = "claims" if isinstance(block, Claims) else "table"
        parts = _split_for_print(table, rows)
        layout = {"headings": exports.format_headings(table), "rows": rows, "parts": parts}
        return {"kind": kind, "block": block, "files": files, **layout}

    def delete_stale_files(self) -> None:
        """Delete the files of an earlier report that this report did not write."""
        assert self.manifest
        for name in self.stale:
            self.manifest.delete(name)

    def _write_plot(self, plot: Plot, name: str) -> Context:
        rendered = render_plot(plot.draw, self.formats)
        panels = [
            self._write_files(name + f"_panel_{number}" * (number > 1), contents)
            for number, contents in enumerate(rendered.panels, 1)
        ]
        warning = ""
        if rendered.missing_glyphs:
            warning = (
                f"No font that was installed has {rendered.missing_glyphs[:20]}, which may show as boxes: "
                "install one that does, such as Noto Sans CJK for Chinese, Japanese and Korean, and run "
                "fracbp-report again."
            )
            if "pdf" in self.formats:  # a browser can supply the font, but a PDF must embed it
                self.problems.append(f"report/{name}.pdf: {warning}")
        return {"panels": panels, "warning": warning}

    def _write_files(self, stem: str, contents: dict[str, bytes]) -> Context:
        files = {}
        for kind, content in contents.items():
            name = f"report/{stem}.{kind}"
            self.stale.discard(name)
            if self.manifest and self.manifest.is_replaceable(name):
                self.manifest.write(name, content)
            elif self.manifest:
                self.problems.append(
                    f"{name} differs from what fracbp wrote, and was kept: the page has the new one"
                )
            data_uri = f"data:{_MIME_TYPES[kind]};base64,{base64.b64encode(content).decode()}"
            files[kind] = {"name": f"{stem}.{kind}", "address": data_uri}
        return files


def _convert_claims_to_table(block: Claims) -> ResultTable:
    rows = [[claim.text, str(claim.status), "; ".join(claim.evidence)] for claim in block.claims]
    return ResultTable(block.name, block.caption, {"claim": "", "verdict": "", "evidence": ""}, rows)


def _split_for_print(table: ResultTable, rows: list[list[str]]) -> list[list[int]]:
    """Return the column indices of each printed part of `table`. Text can wrap, but numbers cannot."""
    widths = []
    for index, (heading, format_spec) in enumerate(table.columns.items()):
        longest = max(map(len, [*heading.split(), *(row[index] for row in rows)]), default=0)
        widths.append(2.0 + (longest if format_spec else min(longest, 20)))
    return exports.split_columns(widths, _PRINT_WIDTH)


@dataclass(frozen=True)
class Page:
    html: str
    headline: Headline
    problems: list[str]


@dataclass(frozen=True)
class Report:
    path: Path
    finding: str
    problems: list[str]  # what is missing from the page
    remarks: list[str]  # the best configuration, unless `finding` names it, and those that failed
    task_findings: list[str]  # a line for each task, if `finding` does not state them


def write_report(directory: Path, pdf: bool = False, margin: float | None = None) -> Report:
    check_margin(margin)
    records = read_records(directory)
    return write_page(directory, records, Archive(records.problems), pdf, margin)


def write_page(
    directory: Path, records: Records, archive: Archive, pdf: bool = False, margin: float | None = None
) -> Report:
    check_report_directory(directory)
    (directory / "report").mkdir(exist_ok=True)
    with FileLock(directory / REPORT_LOCK):  # a finishing sweep and fracbp-report may write at once
        manifest = FileManifest(directory)
        files = AssetWriter(manifest, pdf)
        page = compose_page(records, archive, margin, files)
        files.delete_stale_files()
        manifest.write(REPORT_FILE, page.html)
    unfinished = records.unfinished
    if len(unfinished) > 1:
        unfinished = [f"{len(unfinished)} jobs have no result: the page lists them"]
    problems = [remove_control_characters(line) for line in page.problems + unfinished]
    headline = page.headline
    remarks = headline.notes + headline.best_configs
    remarks += [headline.failures] * bool(headline.failures and len(records.runs) > 1)
    return Report(directory / REPORT_FILE, headline.finding, problems, remarks, headline.task_findings)


def compose_page(
    records: Records, archive: Archive, margin: float | None = None, files: AssetWriter | None = None
) -> Page:
    files = files or AssetWriter()
    by_dataset = sections.build_sections(records.runs, archive, margin)
    headline = build_headline(records, by_dataset, margin)
    noun = labels.get_dataset_noun(records.runs)
    summary = build_summary_sections(records.runs, by_dataset, archive, margin)
    problems = list(records.problems)  # includes those of the curves that were just read
    if len(by_dataset) > MAX_PLOTTED_DATASETS:
        problems.append(
            f"only {MAX_PLOTTED_DATASETS} {noun}s get figures: report on the others' own directories"
        )
    header = [headline.finding, *headline.notes, *headline.best_configs, headline.failures]
    definitions = define_terms(" ".join(header))
    known = set(definitions)
    opening = [_add_section(section, files, known) for section in summary]
    datasets = []
    for number, (data, dataset_sections) in enumerate(by_dataset.items(), 1):
        prefix = get_file_prefix(number, len(by_dataset))
        has_plots = number <= MAX_PLOTTED_DATASETS
        known_here = set(known)  # a reader may unfold any one data set
        parts = [_add_section(each, files, known_here, prefix, has_plots) for each in dataset_sections]
        datasets.append({"name": data, "parts": parts})
    problems += files.problems
    environment = Environment(
        loader=PackageLoader("fracbp.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.tests["bold"] = lambda text: isinstance(text, exports.BoldText)
    omissions = problems + records.unfinished + records.superseded
    missing = [line.replace(f"{records.root}{os.sep}", "") for line in omissions]
    html = environment.get_template("page.html").render(
        headline=headline,
        definitions=definitions,
        opening=opening,
        datasets=datasets,
        noun=noun,
        problems=list(map(remove_control_characters, missing)),
        checks=list(dict.fromkeys(check for run in records.runs for check in run.checks)),
        test_warning=describe_poor_test_scores(records.runs),
        has_tasks=any(run.is_task for run in records.runs),
        has_datasets=not all(run.is_task for run in records.runs),
        has_functions=any(not run.has_data for run in records.runs),
        facts=_summarize_records(records),
        settings=_get_shared_settings(records),
        version=__version__,
    )
    return Page(html, headline, problems)


def _add_section(
    section: Section, files: AssetWriter, known: set[str], prefix: str = "", has_plots: bool = True
) -> Context:
    """Define each term at its first use in `section`, and add its definition to `known`."""

    def define_new_terms(text: str) -> Context:
        definitions = define_terms(text, known)
        known.update(definitions)
        return {"definitions": definitions}

    context = {"section": section, **define_new_terms(section.finding)}
    blocks = [block for block in section.blocks if has_plots or not isinstance(block, Plot)]
    items = [files.add_block(block, prefix) | define_new_terms(_get_block_text(block)) for block in blocks]
    return context | {"blocks": items}


def _get_block_text(block: Block) -> str:
    """Return the prose of `block`, and the headings of a table's columns and rows."""
    match block:
        case str():
            return block
        case Paragraph():
            return block.text
        case Highlights():
            return ""
        case ResultTable():
            return ", ".join([block.caption, *block.columns, *(str(row[0]) for row in block.rows)])
    return block.caption


def _summarize_records(records: Records) -> list[str]:
    seeds = [seed for run in records.runs for seed in run.seeds.values()]
    failed = sum(seed.failed_tuning_count for seed in seeds)
    tuning_count = sum(seed.training_count - 1 for seed in seeds)
    failures = f" ({failed:,} diverged or failed to learn)" * bool(failed)
    return [
        format_count(len(records.results), "job"),
        format_count(len({number for run in records.runs for number in run.seeds}), "seed"),
        *[format_count(tuning_count, "tuning trial") + failures] * bool(tuning_count),
        format_count(len(seeds), "final network"),
        *dict.fromkeys(platform for run in records.runs for platform in run.platforms),
    ]


def _get_shared_settings(records: Records) -> list[tuple[str, str, str]]:
    """Return the key, the value and the description of each effective setting that all runs share."""
    varied = labels.find_varying_keys(records.runs)
    first_run = records.runs[0]
    shared = [key for key in first_run.settings if key not in varied]
    effective = [key for key in shared if all(labels.is_effective_setting(run, key) for run in records.runs)]
    values = {key: labels.format_setting_value(first_run, key) for key in effective}
    for name in ("bins", "depth"):  # the settings hold the initial values of an architecture search
        if f"model.{name}" in values:
            values[f"model.{name}"] = format_model_values(records.runs, name)
    return [(key, value, describe_setting(key, first_run.settings)) for key, value in values.items()]
