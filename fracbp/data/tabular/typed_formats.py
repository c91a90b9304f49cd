"""Reads the formats that store their own column names and types: Parquet, ARFF, MATLAB and NumPy files."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import numpy as np
import pandas as pd

from fracbp.config.data import MATLAB, Dialect, check_size
from fracbp.data.dataset import CHECK
from fracbp.data.tabular.cells import Table, join_names, normalize_name
from fracbp.data.tabular.compression import check_decompressed_size, open_text
from fracbp.errors import UserError, require, summarize_error

# The classes whose size a MATLAB file declares. The others, such as cell arrays, nest without a bound.
_MATLAB_CLASSES = ("double", "single", "logical", "char", "int", "uint")


def read_parquet(path: Path, dialect: Dialect) -> Table:
    import pyarrow  # not at the top: Python 3.12 would need it for every job
    from pyarrow import parquet

    try:
        metadata = parquet.read_metadata(path)
        check_size(str(path), metadata.num_rows, metadata.num_columns)
        frame = pd.read_parquet(path)
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        if isinstance(error, OSError) and error.errno:  # Arrow reports damage as an OSError with no number
            raise UserError(f"cannot read {path} ({error.strerror}): check its permissions") from None
        raise UserError(f"{path} is not a readable Parquet file ({error}): save it again") from None
    pyarrow.default_memory_pool().release_unused()
    return _create_table(path, frame.reset_index(drop=not any(frame.index.names)), dialect, has_header=True)


def read_arff(path: Path, dialect: Dialect) -> Table:
    """Read an ARFF file. A nominal attribute is categorical, even if its labels are numbers."""
    from scipy.io import arff

    with open_text(path, "latin-1") as file:  # SciPy accepts only ASCII labels, but a comment may be any text
        try:
            records, metadata = arff.loadarff(file)
        except Exception as error:  # SciPy raises many types, StopIteration included
            raise UserError(
                f"{path} is not a readable ARFF file ({summarize_error(error)}): it needs dense rows of "
                "numeric, date or ASCII nominal attributes; otherwise save it as CSV"
            ) from None
    frame = _convert_records(records)
    for name, kind in zip(metadata.names(), metadata.types(), strict=True):
        if kind == "nominal":
            frame[name] = frame[name].mask(frame[name] == "?").astype("category")
    return _create_table(path, frame, dialect, has_header=dialect.header is not False)


def read_arrays(path: Path, dialect: Dialect, expected_names: Collection[str]) -> Table:
    """Read a MATLAB or NumPy file. A vector `y` gives the column `y`, and a matrix `X` gives `X_1`, `X_2`, …

    The largest array determines the row count. A file with one plain array is a table without a header.
    """
    arrays, skipped = _load_arrays(path)
    has_header = dialect.header
    if has_header is None:
        has_header = len(arrays) > 1 or any(array.dtype.names for array in arrays.values())
    expected_keys = set(map(normalize_name, expected_names))
    frames = {}
    for name, array in arrays.items():
        if array.ndim not in (1, 2) or not array.size or (array.dtype.names and array.ndim == 2):
            skipped.append(name)
            continue
        is_matrix = not has_header or normalize_name(f"{name}_1") in expected_keys
        is_row_vector = array.ndim == 2 and len(array) == 1 and not is_matrix  # MATLAB has no 1-D arrays
        frames[name] = _convert_array(name, array[0] if is_row_vector else array)
    require(frames, f"{path} holds no vector or matrix of numbers or text: save the table as one")
    row_count = len(max(frames.values(), key=lambda frame: frame.size))
    skipped += [name for name, frame in frames.items() if len(frame) != row_count]
    frame = pd.concat([frame for frame in frames.values() if len(frame) == row_count], axis=1)
    remark = f"{CHECK}skipped {join_names(skipped)}: only plain arrays of {row_count:,} rows give columns"
    return _create_table(path, frame, dialect, has_header, [remark] * bool(skipped))


def _load_arrays(path: Path) -> tuple[Mapping[str, np.ndarray], list[str]]:
    """Return the file's arrays by name, and the names of the variables that were not loaded."""
    is_matlab = path.suffix.lower() in MATLAB
    try:
        return _load_matlab(path) if is_matlab else (_load_numpy(path), [])
    except UserError:
        raise
    except Exception as error:  # both libraries raise many types for a damaged file
        remedy = "with save -v7" if is_matlab else "with numpy.savez, and with no array of dtype object"
        raise UserError(
            f"{path} is not a readable {path.suffix} file ({summarize_error(error)}): save it again {remedy}"
        ) from None


def _load_matlab(path: Path) -> tuple[dict[str, np.ndarray], list[str]]:
    from scipy.io import loadmat, whosmat

    variables = whosmat(path, chars_as_strings=False)
    sizes = {name: math.prod(shape) for name, shape, kind in variables if kind.startswith(_MATLAB_CLASSES)}
    check_decompressed_size(path, sum(sizes.values()) * np.dtype(np.float64).itemsize)
    contents = loadmat(path, variable_names=list(sizes))
    return {name: contents[name] for name in sizes}, [name for name, _, _ in variables if name not in sizes]


def _load_numpy(path: Path) -> dict[str, np.ndarray]:
    if path.suffix.lower() == ".npy":
        with path.open("rb") as file:
            return {"X": np.lib.format.read_array(file, allow_pickle=False)}
    with ZipFile(path) as archive:
        check_decompressed_size(path, sum(member.file_size for member in archive.infolist()))
    with np.load(path, allow_pickle=False) as contents:
        return {name: np.asarray(contents[name]) for name in contents.files}


def _convert_array(name: str, array: np.ndarray) -> pd.DataFrame:
    if array.dtype.names:
        return _convert_records(array)
    matrix = _convert_dtype(array).reshape(len(array), -1)
    names = [f"{name}_{position + 1}" for position in range(matrix.shape[1])]
    return pd.DataFrame(matrix, columns=names if len(names) > 1 else [name])


def _convert_records(records: Any) -> pd.DataFrame:
    return pd.concat([_convert_array(name, records[name]) for name in records.dtype.names], axis=1)


def _convert_dtype(array: np.ndarray) -> np.ndarray:
    """Return `array` in a dtype that pandas supports: text for bytes, and the native byte order."""
    if array.dtype.kind == "S":
        return np.strings.decode(array, errors="replace")
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def _create_table(
    path: Path, frame: pd.DataFrame, dialect: Dialect, has_header: bool, remarks: Sequence[str] = ()
) -> Table:
    frame.index += 1
    if not has_header:
        frame.columns = [str(position + 1) for position in range(frame.shape[1])]
    return Table(frame, str(path), replace(dialect, header=has_header), tuple(remarks))
