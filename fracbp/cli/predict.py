"""The `fracbp-predict` command."""

__lazy_modules__ = ["fracbp.data.tabular.columns", "fracbp.prediction"]

import argparse
import os
import sys
from pathlib import Path
from typing import Any

from fracbp.cli.errors import handle_command_errors
from fracbp.config.data import COMPRESSED, NOT_DELIMITED, SEPARATORS, check_file
from fracbp.data.tabular.columns import (
    create_output_frame,
    decode_predictions,
    encode_inputs,
    read_new_rows,
    resolve_dialect,
)
from fracbp.errors import require
from fracbp.file_io import open_output
from fracbp.prediction import check_predictable, predict
from fracbp.storage.directory import find_owner_directory
from fracbp.storage.models import MODEL_FILE, load_model

_DIALECT_OPTIONS = ("encoding", "separator", "decimal", "dates", "sheet")


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="fracbp-predict", description="Predict for each row of a table, with a run's saved model."
    )
    add = parser.add_argument
    add("directory", type=Path, help="the directory of a finished run")
    add("file", type=Path, help="a table with the model's features, in any format that dataset.path takes")
    add("-o", "--output", type=Path, help="the CSV file to write (default: standard output)")
    add("--keep", action="append", default=[], metavar="COLUMN", help="copy this column too; repeatable")
    add("--encoding", help="the encoding of a text file (default: that of the training file)")
    add("--separator", choices=list(SEPARATORS), help="the delimiter of a text file")
    add("--decimal", choices=("point", "comma"), help="the decimal mark")
    add("--dates", choices=("dmy", "mdy"), help="the order of day and month")
    add("--sheet", help="the sheet of an Excel workbook")
    add(
        "--header",
        choices=("true", "false"),
        help="whether the file has a header row (default: as in training)",
    )
    add("--missing", action="append", default=[], metavar="MARK", help="another missing-value marker")
    arguments = parser.parse_args()
    with handle_command_errors("fracbp-predict"):
        _write_predictions(arguments)


def _write_predictions(arguments: argparse.Namespace) -> None:
    file, output = arguments.file, arguments.output
    check_file(file)
    if output:
        require(output.parent.is_dir(), f"{output.parent} is not a directory: create it, or change --output")
        for source in (file, arguments.directory):
            is_input = output.exists() and source.is_file() and output.samefile(source)
            require(not is_input, "--output is the input file: name another")
        for name in (output, Path(os.path.realpath(output))):
            require(
                name.suffix.lower() not in (*NOT_DELIMITED, *COMPRESSED, ".pt"),
                "--output is CSV: end it in .csv",
            )
        owner = find_owner_directory(output)
        require(owner is None, f"--output={output} belongs to the results in {owner}: name another file")
    model = read_model(arguments.directory)
    dialect_options = {name: getattr(arguments, name) for name in _DIALECT_OPTIONS}
    if arguments.header:
        dialect_options["header"] = arguments.header == "true"
    table, kept_columns = read_new_rows(
        file, model, resolve_dialect(model, dialect_options, arguments.missing), arguments.keep
    )
    inputs, checks, notes = encode_inputs(table, model)
    frame = create_output_frame([*kept_columns, *decode_predictions(model, *predict(model, inputs))])
    if blank_count := table.frame.index[-1] - table.frame.index[0] + 1 - len(frame):
        notes.append(
            f"Skipped {blank_count:,} blank row(s): use --keep ID to align the output with the input"
        )
    for note in [*table.remarks, *checks, *notes]:
        print(note, file=sys.stderr)
    if output:
        with open_output(output) as target:
            frame.to_csv(target, index=False, lineterminator="\n")
        print(f"Predicted {len(frame):,} rows: {output}", file=sys.stderr)
    else:
        frame.to_csv(sys.stdout.buffer, index=False, lineterminator="\n")


def read_model(directory: Path) -> dict[str, Any]:
    path = directory if directory.is_file() else directory / MODEL_FILE
    require(
        not (directory / "sweep.json").exists(),
        f"{directory} holds a sweep: give one of its jobs' directories",
    )
    require(
        path.is_file(),
        f"{directory} has no model.pt: give the directory of a successful run, with save_model=true",
    )
    model = load_model(path)
    check_predictable(model)
    return model


if __name__ == "__main__":
    main()
