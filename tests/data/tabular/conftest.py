import io
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from hydra.core.hydra_config import HydraConfig

from fracbp.cli import main, predict
from fracbp.config.data import TableSpec
from fracbp.data.loading import fit_spec_to_seed, load_dataset


@pytest.fixture
def houses():
    random, rows = np.random.default_rng(0), 80
    frame = pd.DataFrame(
        {
            "id": [f"H{index:03}" for index in range(rows)],
            "sold": pd.Timestamp("2023-01-01") + pd.to_timedelta(random.integers(0, 600, rows), "D"),
            "area": random.uniform(30, 200, rows).round(1),
            "change": random.normal(0, 1, rows).round(2),
            "town": random.choice(["Lyon", "Orléans", "北京", "New York"], rows),
        }
    )
    price = 1500 * frame.area + 40_000 * (frame.town == "Lyon") + random.normal(0, 3000, rows)
    return frame.assign(price=price.round(2), grade=np.where(frame.area > 110, "large", "small"))


@pytest.fixture
def load_table(tmp_path):
    """Saves a frame, text or bytes, and loads the file."""

    def read(contents, name="table.csv", target="price", seed=0, **settings):
        path = tmp_path / name
        if isinstance(contents, pd.DataFrame):
            contents = contents.to_csv(index=False)
        if contents is not None:
            path.write_bytes(contents.encode() if isinstance(contents, str) else contents)
        targets = (target,) if isinstance(target, str) else target
        read.spec = fit_spec_to_seed(TableSpec(path=str(path), target=targets, **settings), seed)
        dataset = load_dataset(read.spec)
        return replace(dataset, inputs=dataset.inputs[:])

    return read


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    """Runs `fracbp` or `fracbp-predict` in this process, which has torch loaded already."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HYDRA_FULL_ERROR", "1")

    def run(line, *more):
        name, *arguments = line.split()
        monkeypatch.setattr(sys, "argv", [name, *arguments, *map(str, more)])
        error = ""
        try:
            {"fracbp": main, "fracbp-predict": predict}[name].main()
        except SystemExit as stop:
            error = str(stop.code)
        HydraConfig.instance().cfg = None
        out, err = capsys.readouterr()
        assert "\n" not in error
        return SimpleNamespace(error=error, out=out, err=err, table=lambda: pd.read_csv(io.StringIO(out)))

    return run
