"""The `fracbp` command."""

__lazy_modules__ = ["fracbp.jobs.recording", "fracbp.report.html"]

import argparse
import atexit
import gc
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from fracbp.cli.errors import exit_on_error, format_resume_command, handle_command_errors, suggest_resume
from fracbp.cli.hydra_config import (
    convert_to_container,
    convert_to_spec,
    format_yaml,
    quote_param_groups,
    register_job_name_resolver,
    register_schemas,
)
from fracbp.cli.output import format_run_summary, print_dataset_notes
from fracbp.cli.report import print_report_summary
from fracbp.config.builder import Builder
from fracbp.config.loader import CONF
from fracbp.config.user_code import restore_import_path
from fracbp.errors import require
from fracbp.jobs import execution
from fracbp.jobs.recording import get_sweep_objective
from fracbp.report.diagnostics import suggest_remedy
from fracbp.report.html import write_report
from fracbp.report.reading import parse_run
from fracbp.storage.directory import HYDRA_FILES, Job
from fracbp.storage.formats import read_protocol
from fracbp.storage.manifest import FileManifest
from fracbp.storage.result import read_result


def main() -> None:
    atexit.register(_skip_final_garbage_collection)
    gc.set_threshold(10_000)  # otherwise garbage collection takes a third of a second during the imports
    arguments = [quote_param_groups(_quote_non_ascii(each)) for each in sys.argv[1:]]
    command = Command(arguments, register_schemas())
    register_job_name_resolver()
    sys.argv[1:] = command.arguments  # Hydra parses them from there
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then re-raises errors without printing them
    with handle_command_errors("fracbp", command.arguments), restore_import_path(), _patch_argparse_help():
        hydra.main(str(CONF), "config", version_base="1.3")(command)()


def _skip_final_garbage_collection() -> None:
    """Save half a second at exit, unless Triton is loaded: it reports its uncollected objects as leaks."""
    if "triton" not in sys.modules:
        gc.freeze()


@dataclass
class Command:
    """The state of one invocation. It is Hydra's task function, so every launcher receives it."""

    arguments: list[str]
    builder: Builder

    def __call__(self, config: DictConfig) -> float | None:
        """Run one job. A sweep calls this only if its primary config omits fracbp's Hydra settings."""
        hydra_settings = HydraConfig.get()
        directory = Path(hydra_settings.runtime.output_dir)
        if hydra_settings.mode == RunMode.MULTIRUN:
            root = Path(hydra_settings.sweep.dir)
            with suggest_resume(format_resume_command(self.arguments, "hydra.sweep.dir", root)):
                return _run_job(config, self.builder, directory, is_single_run=False)
        resume_command = format_resume_command(self.arguments, "hydra.run.dir", directory)
        with exit_on_error("fracbp", self.arguments), suggest_resume(resume_command):  # or Hydra adds a line
            try:
                _reject_sweep_settings()
                return _run_job(config, self.builder, directory, is_single_run=True)
            finally:
                with suppress(OSError):
                    directory.rmdir()  # Hydra created it, and it is empty if the run was rejected


@contextmanager
def _patch_argparse_help() -> Iterator[None]:
    """Convert help values to str: Hydra 1.3 passes a lazy object, which Python 3.14's argparse rejects."""
    add_argument = argparse.ArgumentParser.add_argument

    def add_with_text(parser: argparse.ArgumentParser, *names: str, **options: Any) -> argparse.Action:
        if options.get("help") is not None:
            options["help"] = str(options["help"])
        return add_argument(parser, *names, **options)

    argparse.ArgumentParser.add_argument = add_with_text  # type: ignore[assignment, method-assign]
    try:
        yield
    finally:
        argparse.ArgumentParser.add_argument = add_argument  # type: ignore[method-assign]


def _quote_non_ascii(argument: str) -> str:
    """Quote values like données.csv: Hydra accepts them only in quotes, which a shell would strip."""
    key, equals, value = argument.partition("=")
    if key.startswith("-") or re.search(r"""['"{\\]""", value):
        return argument
    items = re.split(r"([][,])", value)
    return key + equals + "".join(item if item.isascii() else f"'{item.strip()}'" for item in items)


def _reject_sweep_settings() -> None:
    """Reject sweep settings without -m: Hydra would ignore them, and train locally in another directory."""
    hydra_settings = HydraConfig.get()
    launcher = hydra_settings.runtime.choices["hydra/launcher"]
    require(
        launcher in ("packing", "basic"),
        f"hydra/launcher={launcher} runs only sweeps: add -m, even for a single job",
    )
    keys = {line.partition("=")[0] for line in hydra_settings.overrides.hydra}
    require(
        "hydra.sweep.dir" not in keys or "hydra.run.dir" in keys,
        "hydra.sweep.dir would be ignored, as this is one run: use hydra.run.dir, or add -m",
    )


def _run_job(config: DictConfig, builder: Builder, directory: Path, is_single_run: bool) -> float | None:
    hydra_settings = HydraConfig.get()
    builder.stored_protocol = read_protocol(directory)
    job = Job(directory, spec=convert_to_spec(config, builder, hydra_settings.overrides.task))

    def format_hydra_files() -> dict[str, str]:
        nodes = {
            "config": convert_to_container(config),
            "hydra": {"hydra": convert_to_container(hydra_settings)},
            "overrides": convert_to_container(hydra_settings.overrides.task),
        }
        return {f"{name}.yaml": format_yaml(node) for name, node in nodes.items()}

    with execution.open_job(job):
        if is_single_run:
            print_dataset_notes([job.spec])
        if hydra_settings.output_subdir == ".hydra":  # the user has asked Hydra to write them
            FileManifest(directory).register_files(HYDRA_FILES)
        execution.initialize_and_train_job(job, format_hydra_files, is_single_run)
        result = read_result(directory)
        if not is_single_run:
            return get_sweep_objective(result)
        print(format_run_summary(result, directory), flush=True)
        if job.spec.report:
            print_report_summary(write_report(directory))
    remedy = suggest_remedy(parse_run(result, directory))
    require(result["status"] in ("ok", "partial"), f"every final network {result['status']}: {remedy}")
    return get_sweep_objective(result)
