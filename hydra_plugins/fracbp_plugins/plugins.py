"""Every Hydra application in this environment imports this file, so it imports nothing of fracbp's.

Each class is a proxy, which imports the real class only when a sweep instantiates it.
"""

from typing import Any

from hydra.plugins.plugin import Plugin


class PackingLauncher(Plugin):
    def __new__(cls) -> Any:
        from fracbp.cli import launchers

        return launchers.PackingLauncher()


class SlurmLauncher(Plugin):
    def __new__(cls, **settings: Any) -> Any:
        from fracbp.cli import slurm

        return slurm.SlurmLauncher(**settings)


class LauncherAdapter(Plugin):
    def __new__(cls, **settings: Any) -> Any:
        from fracbp.cli import launchers

        return launchers.LauncherAdapter(**settings)


class GridSweeper(Plugin):
    def __new__(cls, **settings: Any) -> Any:
        from fracbp.cli import launchers

        return launchers.CrossProductSweeper(**settings)
