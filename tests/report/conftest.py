import sys

import pytest
from hydra.core.hydra_config import HydraConfig

from fracbp.cli.main import main


@pytest.fixture(scope="session")
def fracbp(tmp_path_factory):
    """Return a function that runs the command in this process and returns its output directory."""

    def run(*overrides):
        directory = tmp_path_factory.mktemp("run") / "out"
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("HYDRA_FULL_ERROR", "1")
            patch.setattr(sys, "argv", ["fracbp", *overrides, "device=cpu", f"hydra.run.dir={directory}"])
            try:
                main()
            finally:
                HydraConfig.instance().cfg = None
        return directory

    return run
